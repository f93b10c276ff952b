"""What can be read off a traced function: its operations, its cost, and a classic mistake."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxgd._staging.traced import Program


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def shape(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


class Profile(NamedTuple):
    operations: frozenset[str]
    flops: int
    widest: int  # elements in the largest intermediate value


@functools.lru_cache(128)
def profile(program: Program) -> Profile:
    eqns = list(equations(program.jaxpr))
    widest = max((math.prod(shape(var)) for eqn in eqns for var in eqn.outvars), default=1)
    return Profile(frozenset(eqn.primitive.name for eqn in eqns), _flops(program.jaxpr), widest)


def _flops(jaxpr: Jaxpr) -> int:
    count = 0
    for eqn in jaxpr.eqns:
        produced = sum(math.prod(shape(var)) for var in eqn.outvars)
        if inner := list(jaxprs_in_params(eqn.params)):
            count += eqn.params.get("length", 1) * sum(map(_flops, inner))
        elif eqn.primitive.name == "dot_general":
            (contracted, _), _ = eqn.params["dimension_numbers"]
            count += 2 * produced * math.prod(shape(eqn.invars[0])[axis] for axis in contracted)
        elif eqn.primitive.name == "conv_general_dilated":
            kernel = shape(eqn.invars[1])
            channels = kernel[eqn.params["dimension_numbers"].rhs_spec[0]]
            count += 2 * produced * math.prod(kernel) // channels
        else:
            count += produced
    return count


@functools.lru_cache(128)
def crosses_rows(program: Program, rows: int, parameters: int, after: int) -> bool:
    """Whether a prediction meets data as (n,) against (n, 1), which makes an (n, n) table.

    The parameters are the `parameters` inputs that come before the last `after`.
    """
    inputs = len(program.jaxpr.invars)
    first = inputs - after - parameters
    return _crosses(program.jaxpr, rows, [first <= at < inputs - after for at in range(inputs)])


def _crosses(jaxpr: Jaxpr, rows: int, is_predicted: Sequence[bool]) -> bool:
    predicted = {var for var, flag in zip(jaxpr.invars, is_predicted) if flag}
    for eqn in jaxpr.eqns:
        flags = [not isinstance(var, Literal) and var in predicted for var in eqn.invars]
        if any(flags):
            predicted.update(eqn.outvars)
        if eqn.primitive.name == "jit" and _crosses(eqn.params["jaxpr"].jaxpr, rows, flags):
            return True
        # Deliberate pairwise terms set predictions against predictions, or data against data.
        if (
            sorted(map(shape, eqn.invars)) == [(1, rows), (rows, 1)]
            and shape(eqn.outvars[0]) == (rows, rows)
            and flags[0] != flags[1]
        ):
            return True
    return False

"""What can be read off a traced function: its traits, its cost, and a classic mistake."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxgd._staging import primitives
from jaxgd._staging.cholesky import is_large_cholesky
from jaxgd._staging.cpu_rewrites import is_rewritten
from jaxgd._staging.primitives import shape
from jaxgd._staging.traced import Program


class Profile(NamedTuple):
    flops: int
    widest: int  # elements in the largest intermediate value
    equations: int  # nested ones included
    has_callback: bool  # code outside XLA, which can raise in the middle of a program
    has_custom_vjp: bool  # a rule for reverse mode only
    has_while: bool  # a loop of unknown length
    has_bare_while: bool  # one that reverse mode would have to go through
    has_stop_gradient: bool
    has_matrix_product: bool  # or a convolution, factorisation or loop
    has_slow_cpu_kernel: bool
    has_large_cholesky: bool


@functools.lru_cache(128)
def profile(program: Program) -> Profile:
    eqns = list(primitives.equations(program.jaxpr))
    return Profile(
        flops=_flops(program.jaxpr),
        widest=max((math.prod(shape(var)) for eqn in eqns for var in eqn.outvars), default=1),
        equations=len(eqns),
        has_callback=any(map(primitives.is_callback, eqns)),
        has_custom_vjp=any(map(primitives.is_custom_vjp, eqns)),
        has_while=any(map(primitives.is_while, eqns)),
        has_bare_while=primitives.has_bare_while(program.jaxpr),
        has_stop_gradient=any(map(primitives.is_stop_gradient, eqns)),
        has_matrix_product=any(map(_shares_work, eqns)),
        has_slow_cpu_kernel=any(map(is_rewritten, eqns)),
        has_large_cholesky=any(map(is_large_cholesky, eqns)),
    )


def _shares_work(eqn: JaxprEqn) -> bool:
    return primitives.flops_per_element(eqn) > 1 or primitives.repeats(eqn) > 1


def _flops(jaxpr: Jaxpr) -> int:
    count = 0
    for eqn in jaxpr.eqns:
        if inner := list(primitives.inner_jaxprs(eqn)):
            count += primitives.repeats(eqn) * sum(map(_flops, inner))
        else:
            produced = sum(math.prod(shape(var)) for var in eqn.outvars)
            count += produced * primitives.flops_per_element(eqn)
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
        body = primitives.jit_body(eqn)
        if body is not None and _crosses(body.jaxpr, rows, flags):
            return True
        # Deliberate pairwise terms set predictions against predictions, or data against data.
        if (
            sorted(map(shape, eqn.invars)) == [(1, rows), (rows, 1)]
            and shape(eqn.outvars[0]) == (rows, rows)
            and flags[0] != flags[1]
        ):
            return True
    return False

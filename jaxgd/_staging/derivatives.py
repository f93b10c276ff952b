"""Traces the derivatives that a run takes, which shows what its custom rules do.

A rule is Python that has not run yet, so the only way to know a user's rule is to run it.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxgd._staging import primitives
from jaxgd._trees import Leaves

Flat = Callable[..., Leaves]


class Derivative(enum.Enum):
    """What a run takes of a function, with respect to its first argument."""

    NONE = enum.auto()
    JVP = enum.auto()
    # Pulls back every output. Unless the function has a callback or a reverse-only rule, the
    # result is differentiated again, for Hessian products.
    VJP = enum.auto()
    # The same for the first output alone: a loss, followed by its state and auxiliary values.
    GRAD = enum.auto()


def run_derivative(
    call: Flat, jaxpr: Jaxpr, first: Sequence[int], kind: Derivative
) -> ClosedJaxpr | None:
    """The derivatives of `call`, which evaluates `jaxpr`; None if they cannot be traced.

    `first` has the positions of the first argument's leaves among the inputs.
    """
    # The derivative of a fit differentiates its gradient with respect to everything.
    is_nested = primitives.may_be_differentiated()
    everything = range(len(jaxpr.invars))
    eqns = list(primitives.equations(jaxpr))
    reverse_only = any(map(primitives.is_custom_vjp, eqns))
    has_while = any(map(primitives.is_while, eqns))
    has_second = not reverse_only and not any(map(primitives.is_callback, eqns))
    if is_nested and reverse_only and has_while:
        return None  # a solver's backward loop cannot be reversed, and finding that out is slow
    if kind is Derivative.JVP:
        derivative = _vjp(call, everything) if is_nested else _jvp(call, first)
    else:
        outputs = 1 if kind is Derivative.GRAD else None
        derivative = gradient = _vjp(call, first, outputs)
        if is_nested:
            second, whole = _vjp(gradient, everything), _vjp(call, everything, outputs)
            derivative = lambda *inputs: [*second(*inputs), *whole(*inputs)]
        elif has_second:
            derivative = _jvp(gradient, first)
    # Strongly typed, as a run's values are, so that it finds this work in JAX's caches.
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in _avals(jaxpr.invars)]
    traced = _traced(derivative, shapes)
    if traced is None and has_while and not is_nested:  # the run then goes forwards too
        forwards = _jvp(call, first)
        return _traced(_jvp(forwards, first) if has_second else forwards, shapes)
    return traced


def inner_derivative(jaxpr: Jaxpr) -> ClosedJaxpr | None:
    """The derivative of an inner jaxpr with respect to every input; None if there is none."""
    inputs, count = _avals([*jaxpr.constvars, *jaxpr.invars]), len(jaxpr.constvars)
    call = lambda *inputs: jax.core.eval_jaxpr(jaxpr, inputs[:count], *inputs[count:])
    return _traced(_vjp(call, range(len(inputs))), inputs)


def _avals(variables: Sequence[Any]) -> list[Any]:
    return [var.aval for var in variables]


def _traced(function: Flat, inputs: Sequence[Any]) -> ClosedJaxpr | None:
    try:
        return jax.make_jaxpr(function)(*inputs)
    except Exception:  # the run raises it again, if it needs this derivative
        return None


# In both of these, values stand in for tangents: all that matters is that they are not constants.
def _jvp(function: Flat, positions: Sequence[int]) -> Flat:
    def derivative(*inputs: Any) -> Leaves:
        restricted, free = _restrict(function, inputs, positions)
        return jax.tree.leaves(jax.jvp(restricted, free, free, has_aux=True)[:2])

    return derivative


def _vjp(function: Flat, positions: Sequence[int], outputs: int | None = None) -> Flat:
    def derivative(*inputs: Any) -> Leaves:
        restricted, free = _restrict(function, inputs, positions, outputs)
        values, pull_back, _ = jax.vjp(restricted, *free, has_aux=True)
        return [*values, *pull_back(values)]

    return derivative


def _restrict(
    function: Flat, inputs: Sequence[Any], positions: Sequence[int], outputs: int | None = None
) -> tuple[Callable[..., tuple[Leaves, Leaves]], Leaves]:
    """A function from the inexact inputs at `positions` to the inexact outputs, and the rest."""
    free = [at for at in positions if _is_inexact(inputs[at])]

    def restricted(*values: Any) -> tuple[Leaves, Leaves]:
        changed = dict(zip(free, values))
        results = function(*(changed.get(at, value) for at, value in enumerate(inputs)))
        return list(filter(_is_inexact, results[:outputs])), results

    return restricted, [inputs[at] for at in free]


def _is_inexact(value: Any) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)

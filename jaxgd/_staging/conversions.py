"""Follows integers through a function, up to where it turns them into float32."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxgd._staging import primitives
from jaxgd._staging.primitives import shape

Known = Sequence[jax.Array | None]  # None for a value that is not followed


def converted_integers(jaxpr: Jaxpr, inputs: Known) -> list[jax.Array]:
    """Each array that integer operations make of the known inputs, and that becomes float32."""
    return _follow(jaxpr, inputs)[0]


def _follow(jaxpr: Jaxpr, inputs: Known) -> tuple[list[jax.Array], Known]:
    """Also the outputs."""
    values = dict(zip(jaxpr.invars, inputs))
    read = lambda atom: atom.val if isinstance(atom, Literal) else values.get(atom)
    found: list[jax.Array] = []
    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if (body := primitives.called_body(eqn)) is not None:
            inside, outputs = _follow(body, operands)
            found += inside
            values.update(zip(eqn.outvars, outputs))
            continue
        if primitives.rounds_integers(eqn):
            found += [x for x in operands if isinstance(x, jax.Array) and x.dtype.kind in "iu"]
        for body, positions in primitives.bodies_and_operands(eqn):
            found += _within(eqn, body, positions, operands)
        if any(operand is None for operand in operands) or not _is_safe_to_run(eqn):
            continue
        if not any(jnp.issubdtype(primitives.dtype(var), jnp.inexact) for var in eqn.outvars):
            made = eqn.primitive.bind(*operands, **eqn.params)
            values.update(zip(eqn.outvars, made if eqn.primitive.multiple_results else [made]))
    return found, list(map(read, jaxpr.outvars))


def _is_safe_to_run(eqn: JaxprEqn) -> bool:
    """A `while` might never end on rows that the loss keeps away from it."""
    inner = [each for body in primitives.inner_jaxprs(eqn) for each in primitives.equations(body)]
    if eqn.effects or any(map(primitives.is_while, [eqn, *inner])):
        return False
    return not inner or bool(primitives.bodies_and_operands(eqn))


def _within(eqn: JaxprEqn, body: Jaxpr, positions: list[int], operands: Known) -> list[jax.Array]:
    """A body takes each operand whole or a row at a time. A carry is followed as it starts."""
    outer, known = [eqn.invars[at] for at in positions], [operands[at] for at in positions]
    if all(operand is None for operand in known):
        return []
    axes = [None if shape(a) == shape(b) else 0 for a, b in zip(outer, body.invars)]
    follow = lambda *inputs: converted_integers(body, inputs)
    return jax.vmap(follow, tuple(axes), axis_size=primitives.repeats(eqn))(*known)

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
        operands, bodies = list(map(read, eqn.invars)), list(primitives.inner_jaxprs(eqn))
        if (body := primitives.called_body(eqn)) is not None:
            inside, outputs = _follow(body, operands)
            found += inside
            values.update(zip(eqn.outvars, outputs))
        elif bodies:
            found += [x for body in bodies for x in _within(eqn, body, operands)]
        elif primitives.rounds_integers(eqn):
            found += [x for x in operands if isinstance(x, jax.Array) and x.dtype.kind in "iu"]
        elif eqn.effects or any(operand is None for operand in operands):
            continue
        elif not any(jnp.issubdtype(primitives.dtype(var), jnp.inexact) for var in eqn.outvars):
            made = eqn.primitive.bind(*operands, **eqn.params)
            values.update(zip(eqn.outvars, made if eqn.primitive.multiple_results else [made]))
    return found, list(map(read, jaxpr.outvars))


def _within(eqn: JaxprEqn, body: Jaxpr, operands: Known) -> list[jax.Array]:
    """For a scan or a branch. Its body takes the last operands, whole or a row at a time."""
    skipped = len(operands) - len(body.invars)
    if skipped < 0 or not primitives.is_scan_or_branch(eqn):
        return []
    outer, known = eqn.invars[skipped:], operands[skipped:]
    axes = [None if shape(a) == shape(b) else 0 for a, b in zip(outer, body.invars)]
    follow = lambda *inputs: converted_integers(body, inputs)
    return jax.vmap(follow, tuple(axes), axis_size=primitives.repeats(eqn))(*known)

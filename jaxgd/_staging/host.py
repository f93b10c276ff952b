"""Evaluates a trivial function with NumPy, which is far quicker than compiling it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxgd._staging import primitives
from jaxgd._staging.traced import Traced
from jaxgd._trees import Leaves, Tree, is_traced


class _NotTrivial(Exception):
    pass


def evaluate_on_host(traced: Traced, *args: Tree) -> Tree | None:
    """`traced(*args)` as fresh NumPy arrays, if it only copies, repeats and converts; else None."""
    if is_traced((traced, args)):
        return None
    inputs = [*traced.arrays, *traced.scalars, *jax.tree.leaves(args)]
    try:
        with np.errstate(over="ignore"):  # XLA rounds to infinity without a warning
            outputs = _evaluate(traced.program.jaxpr, inputs)
    except _NotTrivial:
        return None
    return jax.tree.unflatten(jax.tree.structure(traced.outputs), map(_fresh, outputs))


def _evaluate(jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[np.ndarray]:
    variables: Leaves = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    dtypes = {getattr(var.aval, "dtype", None) for var in variables}
    if any(dtype is None or jnp.issubdtype(dtype, jax.dtypes.extended) for dtype in dtypes):
        raise _NotTrivial
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> np.ndarray:
        # Only now, because most inputs lend nothing but their shape, and may be on a device.
        return np.asarray(atom.val if isinstance(atom, Literal) else values[atom], atom.aval.dtype)

    for eqn in _needed(jaxpr):
        if (body := primitives.jit_body(eqn)) is not None:
            operands = [read(x) if isinstance(x, Literal) else values[x] for x in eqn.invars]
            outputs = _evaluate(body.jaxpr, operands)
        elif (function := primitives.numpy_equivalent(eqn)) is not None:
            outputs = [function(*map(read, eqn.invars))]
        else:
            raise _NotTrivial
        values.update(zip(eqn.outvars, outputs))
    return list(map(read, jaxpr.outvars))


def _needed(jaxpr: Jaxpr) -> list[JaxprEqn]:
    live, needed = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not live.isdisjoint(map(id, eqn.outvars)):
            live.update(map(id, eqn.invars))
            needed.append(eqn)
    return needed[::-1]


def _fresh(view: np.ndarray) -> np.ndarray:
    repeats_one_value = all(stride == 0 or n == 1 for stride, n in zip(view.strides, view.shape))
    if repeats_one_value and not any(view.flat[:1].tobytes()):
        return np.zeros(view.shape, view.dtype)  # which touches no memory
    return np.array(view, order="C")

"""Lets one piece of source run on NumPy arrays at once, or trace on JAX's.

XLA takes several milliseconds to compile each kernel, and small algebra is hundreds of kernels
that each run for a microsecond. So such code takes its array functions from `namespace` and its
control flow from here, and the arrays that it is given decide where it runs.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type Array = jax.Array | np.ndarray
type Scalar = Any  # an array with no axes, a NumPy scalar or a Python number

_ON_HOST = (np.ndarray, np.generic, int, float)


def namespace(*trees: object) -> ModuleType:
    """`jax.numpy` if any leaf is a JAX array, traced or not, and otherwise `numpy`."""
    for tree in trees:
        if not isinstance(tree, _ON_HOST):
            for leaf in jax.tree.leaves(tree):
                if not isinstance(leaf, _ON_HOST) and _is_plain_array(leaf):
                    return jnp
    return np


def _is_plain_array(leaf: object) -> bool:
    # NumPy has no form for a PRNG key, so one rides along on the host.
    return isinstance(leaf, jax.core.Tracer) or (isinstance(leaf, jax.Array) and not is_key(leaf))


def is_key(leaf: object) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return not isinstance(dtype, np.dtype | None) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def is_staging() -> bool:
    """Whether JAX operations are being recorded, as inside `jit`, even on constants."""
    return isinstance(jax.device_put(np.int32(0)), jax.core.Tracer)


def to_host[T](tree: T) -> T:
    """NumPy arrays for JAX's. On a CPU they are read-only views."""
    return jax.tree.map(lambda leaf: leaf if is_key(leaf) else _leaf_on_host(leaf), tree)


def is_split_among_processes(leaf: object) -> bool:
    """If so, it reaches a host only when all of them ask for it."""
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return is_concrete and not (leaf.is_fully_addressable or leaf.is_fully_replicated)  # type: ignore[attr-defined]


def _leaf_on_host(leaf: Any) -> Any:
    if isinstance(leaf, _ON_HOST) or not is_split_among_processes(leaf):
        return np.asarray(leaf)
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(leaf, tiled=True)


def into[T](xp: ModuleType, tree: T) -> T:
    """What a compiled function returned, in its caller's namespace."""
    return to_host(tree) if xp is np and tree is not None else tree


def like_xla() -> np.errstate:
    """Overflow and NaN pass in silence: the callers test for them."""
    return np.errstate(all="ignore")


def finite[A: Array](array: A) -> A:
    """With zero for whatever is not."""
    xp = namespace(array)
    return xp.where(xp.isfinite(array), array, 0)


def select[T](condition: Scalar, if_true: T, if_false: T) -> T:
    if isinstance(condition, _ON_HOST):
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def cond[T](condition: Scalar, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if isinstance(condition, jax.core.Tracer):
        return jax.lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def while_loop[T](unfinished: Callable[[T], Scalar], body: Callable[[T], T], carry: T) -> T:
    if namespace(carry) is jnp:
        return jax.lax.while_loop(unfinished, body, carry)
    while unfinished(carry):
        carry = body(carry)
    return carry


def fori_loop[T](start: Scalar, stop: Scalar, body: Callable[[Scalar, T], T], carry: T) -> T:
    step = lambda counted: (counted[0] + 1, body(*counted))
    return while_loop(lambda counted: counted[0] < stop, step, (np.int32(start), carry))[1]


def map_rows(function: Callable[[Array], Array], rows: Array) -> Array:
    """One row after another, for a function that keeps a row's shape."""
    fill = lambda number, done: with_row(done, number, function(row_of(rows, number)))
    return fori_loop(0, len(rows), fill, namespace(rows).zeros_like(rows))


def with_row(buffer: Array, index: Scalar, row: Scalar) -> Array:
    """`buffer` with one row replaced. A NumPy buffer is changed in place."""
    if isinstance(buffer, np.ndarray):
        buffer[index] = row
        return buffer
    return jax.lax.dynamic_update_index_in_dim(
        buffer, jnp.asarray(row, buffer.dtype), index, 0, allow_negative_indices=False
    )


def row_of(buffer: Array, index: Scalar) -> Array:
    if isinstance(buffer, np.ndarray):
        return buffer[index]
    return jax.lax.dynamic_index_in_dim(buffer, index, 0, False, allow_negative_indices=False)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Of the lower triangle, in rising order. NaN for a matrix that is not finite."""
    if namespace(matrix) is jnp:
        return jnp.linalg.eigh(matrix, symmetrize_input=False)
    if not np.isfinite(np.asarray(matrix)).all():  # NumPy would raise
        return np.full_like(matrix[0], np.nan), np.full_like(matrix, np.nan)
    return np.linalg.eigh(matrix)

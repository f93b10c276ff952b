"""Reads scattered rows of an array that is larger than the cache.

The time goes in waiting for memory, and a CPU overlaps only the waits of nearby instructions. LLVM
unrolls the copy of a short row into one instruction for each element, so that few rows are in
flight. Such rows are prefetched first, by reading one element from each of their cache lines.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Array, is_key

# Elements in a row. Longer ones are copied as vectors, if compiled with `Effort.LIGHT`.
_UNROLLED = range(6, 33)
_CACHE_LINE, _UNCACHED_FROM = 64, 2**23  # bytes
# Older XLA spreads a block's gather over the cores to more effect, and a prefetch only slows it.
_PREFETCH_PAYS = jax.__version_info__ >= (0, 12)


def is_prefetched(array: Array | jax.ShapeDtypeStruct) -> bool:
    if not _PREFETCH_PAYS or is_key(array) or array.size * array.dtype.itemsize < _UNCACHED_FROM:
        return False
    return math.prod(array.shape[1:]) in _UNROLLED and array.size < 2**31  # to index it flat


def rows_at(array: Array, ids: Array) -> jax.Array:
    """`array[ids]`, for ids that are in range and not negative."""
    table, chosen = jnp.asarray(array), jnp.asarray(ids)
    if is_prefetched(table) and chosen.size > 1:
        at_once = lambda *_: jnp.int32(0)
        chosen += jax.lax.platform_dependent(
            table, chosen, cpu=zero_after_prefetch, default=at_once
        )
    return take(table, chosen)


def take(table: Array, indices: Array) -> jax.Array:
    """For indices known to be in range, which spares XLA their checks."""
    return jnp.asarray(table).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def zero_after_prefetch(table: jax.Array, ids: jax.Array) -> jax.Array:
    """XLA does not see that it is zero, so what uses it waits until these rows are in the cache."""
    width, stride = math.prod(table.shape[1:]), _CACHE_LINE // table.dtype.itemsize
    columns = np.union1d(np.arange(0, width, stride), width - 1).astype(np.int32)
    places = ids.reshape(-1, 1) * width + columns[None]
    read = jax.lax.optimization_barrier(take(table.ravel(), places))
    return (read[0, 0] == jnp.zeros((), read.dtype)).astype(jnp.int32) >> 1

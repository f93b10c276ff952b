"""A record of one entry per epoch in a buffer of fixed size.

Epoch `e` goes to slot `e % capacity`. Once the buffer is full only every second epoch is kept,
then every fourth. The capacity is odd, so each new entry lands on one that is no longer wanted
and nothing is ever moved. One spare slot holds the latest epoch when that is not a kept one.
"""

import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Scalar, namespace, row_of, with_row
from jaxgd._trees import Tree, is_traced

_MOST_ENTRIES = 2**14 + 1
_MOST_BYTES = 2**28
_SWEEP_BYTES, _FEWEST_IN_SWEEP = 2**26, 64  # for all its runs; and entries for each
# A buffer this small costs nothing, and one size for all budgets spares each its own compile.
FREE_BYTES = 2**20


def capacity_for(entry: Tree, epochs: int | None, free_bytes: int = 0) -> int:
    """Room for `epochs` entries, or with None for any number, within the limits."""
    size = _bytes(entry)
    most = min(_MOST_ENTRIES, max(3, _MOST_BYTES // size) | 1)
    if epochs is None:
        return most
    return min(most, 2 ** (max(epochs, free_bytes // size // 2, 3) - 1).bit_length() + 1)


def for_runs(entry: Tree, epochs: int, runs: int) -> Tree:
    """Empty NumPy buffers with a leading axis of runs, which share the room for them."""
    share = max(_FEWEST_IN_SWEEP, _SWEEP_BYTES // (runs * _bytes(entry)))
    capacity = capacity_for(entry, max(epochs, 2 * _FEWEST_IN_SWEEP))
    if capacity > share + 2:
        capacity = 2 ** share.bit_length() // 2 - 1  # which `enlarged` will leave alone
    # Stored epoch by epoch, so that memory for epochs that no run reaches is never touched.
    zeros = lambda leaf: np.zeros((capacity + 1, runs, *leaf.shape), leaf.dtype).swapaxes(0, 1)
    return jax.tree.map(zeros, entry)


def _bytes(entry: Tree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(entry))


def capacity_of(buffers: Tree, runs_axes: int = 0) -> int:
    return jax.tree.leaves(buffers)[0].shape[runs_axes] - 1


def empty(entry: Tree, capacity: int, xp: ModuleType) -> Tree:
    return jax.tree.map(lambda leaf: xp.zeros((capacity + 1, *leaf.shape), leaf.dtype), entry)


def enlarged(buffers: Tree, capacity: int) -> Tree:
    """Only a buffer sized for its run's budget is ever enlarged, and that one has not wrapped.

    Its capacity is one more than a power of two.
    """
    old = capacity_of(buffers)
    if (extra := capacity - old) <= 0 or (old - 1).bit_count() != 1:
        return buffers
    pad = namespace(buffers).pad
    return jax.tree.map(lambda b: pad(b, [(0, extra)] + [(0, 0)] * (b.ndim - 1)), buffers)


def slot_of(epoch: Scalar, capacity: int) -> Scalar:
    if namespace(epoch) is np:
        kept = epoch % (1 << np.frexp(epoch // capacity)[1]) == 0
        return np.where(kept, epoch % capacity, capacity)[()]
    stride = 1 << (32 - jax.lax.clz(jax.lax.div(epoch, np.int32(capacity))))
    return jnp.where(epoch & (stride - 1) == 0, jax.lax.rem(epoch, np.int32(capacity)), capacity)


def entry_at(buffers: Tree, slot: Scalar) -> Tree:
    return jax.tree.map(lambda buffer: row_of(buffer, slot), buffers)


def written(buffers: Tree, slot: Scalar, entry: Tree) -> Tree:
    return jax.tree.map(lambda buffer, leaf: with_row(buffer, slot, leaf), buffers, entry)


def in_order(buffers: Tree, count: Any) -> tuple[Any, Tree]:
    """The kept epochs and their entries. Padding (-1 and NaN) is trimmed as far as shapes allow."""
    traced = is_traced((buffers, count))
    xp: Any = jnp if traced else np
    axis, last = xp.ndim(count), xp.asarray(count)[..., None] - 1
    capacity = capacity_of(buffers, axis)
    stride = 1 << xp.frexp((xp.maximum(last, 0) // capacity).astype("float32"))[1]
    entries = xp.where(last < 0, 0, -(-last // stride) + 1)
    position = xp.arange(capacity + 1 if traced else entries.max())
    epochs = xp.where(position == entries - 1, last, position * stride)
    slots = xp.where(epochs % stride == 0, epochs % capacity, capacity)

    def read(buffer: Any) -> Any:
        shape = slots.shape + (1,) * (buffer.ndim - axis - 1)
        values = xp.take_along_axis(xp.asarray(buffer), slots.reshape(shape), axis)
        return xp.where((position < entries).reshape(shape), values, xp.nan)

    return xp.where(position < entries, epochs, -1), jax.tree.map(read, buffers)

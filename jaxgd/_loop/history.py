"""A record of one entry per epoch in a buffer of fixed size.

Epoch `e` goes to slot `e % capacity`. Once the buffer is full only every second epoch is kept,
then every fourth. The capacity is odd, so each new entry lands on one that is no longer wanted
and nothing is ever moved. One spare slot holds the latest epoch when that is not a kept one.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._trees import Tree, is_traced

_MOST_ENTRIES = 2**14 + 1
_MOST_BYTES = 2**28


def capacity_for(entry: Tree, epochs: int | None) -> int:
    size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(entry))
    most = min(_MOST_ENTRIES, max(3, _MOST_BYTES // size) | 1)
    return most if epochs is None else min(most, 2 ** max(epochs, 64).bit_length() + 1)


def capacity_of(buffers: Tree, runs_axes: int = 0) -> int:
    return jax.tree.leaves(buffers)[0].shape[runs_axes] - 1


def empty(entry: Tree, capacity: int) -> Tree:
    return jax.tree.map(lambda leaf: jnp.zeros((capacity + 1, *leaf.shape), leaf.dtype), entry)


def enlarged(buffers: Tree, capacity: int) -> Tree:
    """Only a buffer sized for its run's budget is ever enlarged, and that one has not wrapped."""
    extra = max(0, capacity - capacity_of(buffers))
    return jax.tree.map(lambda b: jnp.pad(b, [(0, extra)] + [(0, 0)] * (b.ndim - 1)), buffers)


def slot_of(epoch: jax.Array, capacity: int) -> jax.Array:
    stride = 1 << (32 - jax.lax.clz(jax.lax.div(epoch, np.int32(capacity))))
    return jnp.where(epoch & (stride - 1) == 0, jax.lax.rem(epoch, np.int32(capacity)), capacity)


def entry_at(buffers: Tree, slot: jax.Array) -> Tree:
    read = lambda b: jax.lax.dynamic_index_in_dim(b, slot, 0, False, allow_negative_indices=False)
    return jax.tree.map(read, buffers)


def written(buffers: Tree, slot: jax.Array, entry: Tree) -> Tree:
    def write(buffer: jax.Array, leaf: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(
            buffer, leaf.astype(buffer.dtype), slot, 0, allow_negative_indices=False
        )

    return jax.tree.map(write, buffers, entry)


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

"""Rows that stay on disk. The compiled loop asks for a block while the next is being read."""

import itertools
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Array
from jaxgd._data.rows import Resident
from jaxgd._trees import Leaves, pytree, static

IN_STORED_ORDER = -1  # the epoch of a pass that is not training

_feeds: weakref.WeakValueDictionary[int, "Feed"] = weakref.WeakValueDictionary()
_handles = itertools.count()


class Request(NamedTuple):
    seed: tuple[int, ...]  # empty: do not shuffle
    epoch: int
    start: int
    size: int


class Block(NamedTuple):
    leaves: Leaves
    order: np.ndarray | None  # applied while copying, where it costs nothing

    def copy_to(self, arrays: Leaves) -> None:
        for values, array in zip(self.leaves, arrays):
            if self.order is None:
                array[: len(values)] = values
            else:
                values.take(self.order, 0, array[: len(values)], mode="clip")
            array[len(values) :] = array[0]  # past the end, any real row will do


class Feed:
    """Serves blocks of `read`, always one ahead."""

    def __init__(self, read: Callable[[Request], Block], rows: int) -> None:
        self.handle = next(_handles)
        self.error: BaseException | None = None
        # 64-bit mode may be on for the caller's thread alone, and the reader's checks depend on it.
        self._read, self._rows = jax.enable_x64(jax.config.jax_enable_x64)(read), rows
        self._worker = ThreadPoolExecutor(1, "jaxgd-reader")
        self._blocks: dict[Request, Future[Block]] = {}
        _feeds[self.handle] = self

    def fill(self, request: Request, arrays: Leaves) -> None:
        start = request.start + request.size
        if start < self._rows:
            following = request._replace(start=start)
            if request.epoch == IN_STORED_ORDER:
                following = following._replace(size=min(request.size, self._rows - start))
        else:
            following = request._replace(start=0, epoch=request.epoch + (request.epoch >= 0))
        self._blocks = blocks = {
            wanted: self._blocks.get(wanted) or self._worker.submit(self._read, wanted)
            for wanted in dict.fromkeys((request, following))
        }
        self.error = blocks[request].exception()
        blocks[request].result().copy_to(arrays)

    def wait(self) -> None:
        """Returns once nothing is reading, so that the user may close the source."""
        self._worker.submit(int).result()


@pytree
class Streamed:
    handle: Any  # a leaf, so that another source of the same shape needs no compile
    count: int = static()
    row: tuple[jax.ShapeDtypeStruct, ...] = static()
    on_host: bool = static()  # if so, rows go straight into the program's own memory

    def slice(self, start: jax.Array | int, size: int) -> Leaves:
        return self._fetch(None, IN_STORED_ORDER, start, size)

    def batches(
        self, seed: Array | None, epoch: jax.Array, start: jax.Array, number: int, size: int
    ) -> Leaves:
        block = self._fetch(seed, epoch, start, number * size)
        return [leaf.reshape(number, size, *leaf.shape[1:]) for leaf in block]

    def as_batch(self, leaves: Leaves) -> Resident:
        return Resident(leaves)

    def _fetch(self, seed: Any, epoch: Any, start: Any, size: int) -> Leaves:
        numbers = [self.handle, epoch, start, *(() if seed is None else seed)]
        packed = jnp.stack([jnp.asarray(n).astype(jnp.int32) for n in numbers])
        shapes = [jax.ShapeDtypeStruct((size, *like.shape), like.dtype) for like in self.row]
        if self.on_host:
            # Imported late: no other feature should depend on an experimental module.
            from jax.experimental.buffer_callback import buffer_callback

            return buffer_callback(_fill_buffers, shapes)(packed)
        return _fetch_copy(shapes, packed)


def _fill(arrays: Leaves, numbers: Any) -> None:
    handle, epoch, start, *seed = np.asarray(numbers).tolist()
    request = Request(tuple(word % 2**32 for word in seed), epoch, start, len(arrays[0]))
    _feeds[handle].fill(request, arrays)


def _fill_buffers(context: Any, buffers: Leaves, numbers: Any) -> None:
    _fill(list(map(np.asarray, buffers)), numbers)


def _fetch_copy(shapes: list[jax.ShapeDtypeStruct], numbers: jax.Array) -> Leaves:
    # 64-bit values cross as pairs of words: the callback's thread may not be in 64-bit mode.
    wide = [like.dtype.itemsize == 8 and like.dtype.kind != "c" for like in shapes]

    def serve(numbers: Any) -> Leaves:
        _fill(arrays := [np.empty(like.shape, like.dtype) for like in shapes], numbers)
        return [x[..., None].view(np.uint32) if w else x for x, w in zip(arrays, wide)]

    crossing = [
        jax.ShapeDtypeStruct((*like.shape, 2), np.uint32) if w else like
        for like, w in zip(shapes, wide)
    ]
    return [
        jax.lax.bitcast_convert_type(leaf, like.dtype) if w else leaf
        for leaf, like, w in zip(jax.pure_callback(serve, crossing, numbers), shapes, wide)
    ]

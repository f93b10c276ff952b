"""Rows that stay on the host. The compiled loop asks for a block while the next is being read."""

import itertools
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._parts.rows import Resident
from jaxgd._trees import Leaves, pytree, static

IN_STORED_ORDER = -1  # the epoch of a pass that is not training

_feeds: weakref.WeakValueDictionary[int, "Feed"] = weakref.WeakValueDictionary()
_handles = itertools.count()


class Request(NamedTuple):
    seed: tuple[int, ...]  # empty: do not shuffle
    epoch: int
    start: int
    size: int


class Feed:
    """Serves blocks of `read`, always one ahead."""

    def __init__(self, read: Callable[[Request], Leaves], rows: int) -> None:
        self.handle, self.error = next(_handles), None
        self._read, self._rows = read, rows
        self._worker = ThreadPoolExecutor(1, "jaxgd-reader")
        self._blocks: dict[Request, Future[Leaves]] = {}
        _feeds[self.handle] = self

    def block(self, request: Request) -> Leaves:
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
        self.error = blocks[request].exception()  # type: ignore[assignment]
        return blocks[request].result()

    def wait(self) -> None:
        """Returns once nothing is reading, so that the user may close the source."""
        self._worker.submit(int).result()


@pytree
class Streamed:
    handle: Any  # a leaf, so that another source of the same shape needs no compile
    count: int = static()
    row: tuple[jax.ShapeDtypeStruct, ...] = static()

    def slice(self, start: jax.Array | int, size: int) -> Leaves:
        return self._fetch(None, IN_STORED_ORDER, start, size)

    def batches(
        self, seed: jax.Array | None, epoch: jax.Array, start: jax.Array, number: int, size: int
    ) -> Leaves:
        block = self._fetch(seed, epoch, start, number * size)
        return [leaf.reshape(number, size, *leaf.shape[1:]) for leaf in block]

    def as_batch(self, leaves: Leaves) -> Resident:
        return Resident(leaves)

    def _fetch(self, seed: Any, epoch: Any, start: Any, size: int) -> Leaves:
        # 64-bit values cross as pairs of words: the callback's thread may not be in 64-bit mode.
        wide = [like.dtype.itemsize == 8 and like.dtype.kind != "c" for like in self.row]

        def serve(numbers: Any) -> Leaves:
            handle, epoch, start, *seed = np.asarray(numbers).tolist()
            request = Request(tuple(word % 2**32 for word in seed), epoch, start, size)
            block = _feeds[handle].block(request)
            return [x[..., None].view(np.uint32) if w else x for x, w in zip(block, wide)]

        shapes = [
            jax.ShapeDtypeStruct((size, *like.shape, *[2] * w), np.uint32 if w else like.dtype)
            for like, w in zip(self.row, wide)
        ]
        numbers = [self.handle, epoch, start, *(() if seed is None else seed)]
        block = jax.pure_callback(
            serve, shapes, jnp.stack([jnp.asarray(n).astype(jnp.int32) for n in numbers])
        )
        return [
            jax.lax.bitcast_convert_type(leaf, like.dtype) if w else leaf
            for leaf, like, w in zip(block, self.row, wide)
        ]

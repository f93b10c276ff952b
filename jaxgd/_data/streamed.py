"""Rows that stay on disk. The compiled loop asks for a block while the next is being read.

On several devices each reads an equal share of the block as it is stored. For a shuffled block
they then exchange their shares, so that its batches are those of one device.
"""

import itertools
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgd._backend import Array, Scalar
from jaxgd._data import processes
from jaxgd._data.rows import Resident
from jaxgd._trees import Leaves, pytree, static

IN_STORED_ORDER = -1  # the epoch of a pass that is not training
_POSITION = jax.ShapeDtypeStruct((), np.int32)  # of a row in its block
_Row = tuple[jax.ShapeDtypeStruct, ...]

_feeds: weakref.WeakValueDictionary[int, "Feed"] = weakref.WeakValueDictionary()
_handles = itertools.count()


class Request(NamedTuple):
    seed: tuple[int, ...]  # empty: do not shuffle
    epoch: int
    start: int
    size: int
    # With several parts, only one share of the rows is wanted, and for training its order too.
    part: int = 0
    parts: int = 1

    @property
    def share(self) -> int:
        return -(-self.size // self.parts)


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

    def __init__(
        self, read: Callable[[Request], Block], rows: int, mesh: Mesh | None = None
    ) -> None:
        self.handle, self._mesh = next(_handles), mesh
        self.error: BaseException | None = None
        # 64-bit mode may be on for the caller's thread alone, and the reader's checks depend on it.
        self._read, self._rows = jax.enable_x64(jax.config.jax_enable_x64)(read), rows
        self._worker = ThreadPoolExecutor(1, "jaxgd-reader")
        self._blocks: dict[int, dict[Request, Future[Block]]] = {}  # for each part
        _feeds[self.handle] = self

    def fill(self, request: Request, arrays: Leaves) -> None:
        if self._mesh is None:
            block = self._block(request)
            self.error = block.exception()
            block.result().copy_to(arrays)
            return
        # A device that raised would leave the others waiting for it, so `check` raises instead.
        if self.error is None:
            block = self._block(request)
            if (error := block.exception()) is None:
                block.result().copy_to(arrays)
                return
            self.error = error
        for array in arrays:
            array[...] = np.nan if jnp.issubdtype(array.dtype, jnp.inexact) else 0

    def check(self) -> None:
        """On several devices, raises in every process if a read has failed in any."""
        if self._mesh is None:
            return
        error, self.error = self.error, None
        failed = processes.gathered(self._mesh, np.bool_(error is not None))
        if failed.any():
            raise error or OSError(f"Process {failed.argmax()} could not read its share of data.")

    def _block(self, request: Request) -> Future[Block]:
        start = request.start + request.size
        if start < self._rows:
            following = request._replace(start=start)
            if request.epoch == IN_STORED_ORDER:
                following = following._replace(size=min(request.size, self._rows - start))
        else:
            following = request._replace(start=0, epoch=request.epoch + (request.epoch >= 0))
        earlier = self._blocks.get(request.part, {})
        self._blocks[request.part] = blocks = {
            wanted: earlier.get(wanted) or self._worker.submit(self._read, wanted)
            for wanted in dict.fromkeys((request, following))
        }
        return blocks[request]

    def wait(self) -> None:
        """Returns once nothing is reading, so that the user may close the source."""
        self._worker.submit(int).result()


@pytree
class Streamed:
    handle: Any  # a leaf, so that another source of the same shape needs no compile
    count: int = static()
    row: _Row = static()
    on_host: bool = static()  # if so, rows go straight into the program's own memory
    mesh: Mesh | None = static(default=None)

    def slice(self, start: jax.Array | int, size: int) -> Leaves:
        packed = _packed(self, None, IN_STORED_ORDER, start)
        if self.mesh is None:
            return self._fetch(packed, size, self.row)
        shares = [leaf[:size] for leaf in self._fetch_shares(packed, size, self.row)]
        return Resident(shares, self.mesh).slice(0, size)

    def batches(
        self, seed: Array | None, epoch: jax.Array, start: jax.Array, number: int, size: int
    ) -> Leaves:
        packed = _packed(self, seed, epoch, start)
        if (mesh := self.mesh) is None:
            block = self._fetch(packed, number * size, self.row)
            return [leaf.reshape(number, size, *leaf.shape[1:]) for leaf in block]

        def laid_out(array: jax.Array, *spec: Any) -> jax.Array:
            sharding = NamedSharding(mesh, PartitionSpec(*spec))
            return jax.lax.with_sharding_constraint(array, sharding)

        shares = self._fetch_shares(packed, number * size, (*self.row, _POSITION))
        *block, order = map(laid_out, shares)
        # Each device takes its own rows of each batch, unless they are not equally many.
        spec = () if size % mesh.size else (None, mesh.axis_names)
        order = laid_out(order[: number * size].reshape(number, size), *spec)
        return [laid_out(leaf, *spec) for leaf in Resident(block)._take(order)]

    def as_batch(self, leaves: Leaves) -> Resident:
        return Resident(leaves, self.mesh)

    def _fetch_shares(self, packed: jax.Array, size: int, row: _Row) -> Leaves:
        """Each device's own share of `size` rows. The last ones are padded."""
        assert self.mesh is not None
        axes, parts = self.mesh.axis_names, self.mesh.size

        def on_device(packed: jax.Array) -> Leaves:
            return self._fetch(packed, size, row, jax.lax.axis_index(axes), parts)

        whole, divided = PartitionSpec(), PartitionSpec(axes)
        return jax.shard_map(
            on_device, mesh=self.mesh, in_specs=whole, out_specs=divided, check_vma=False
        )(packed)

    def _fetch(
        self, packed: jax.Array, size: int, row: _Row, part: Scalar = 0, parts: int = 1
    ) -> Leaves:
        packed = jnp.concat([jnp.asarray([size, part, parts], jnp.int32), packed])
        shapes = [jax.ShapeDtypeStruct((-(-size // parts), *x.shape), x.dtype) for x in row]
        if self.on_host:
            # Imported late: no other feature should depend on an experimental module.
            from jax.experimental.buffer_callback import buffer_callback

            return buffer_callback(_fill_buffers, shapes)(packed)
        return _fetch_copy(shapes, packed)


def _packed(rows: Streamed, seed: Array | None, epoch: Scalar, start: Scalar) -> jax.Array:
    numbers = [rows.handle, epoch, start, *(() if seed is None else seed)]
    return jnp.stack([jnp.asarray(n).astype(jnp.int32) for n in numbers])


def _fill(arrays: Leaves, numbers: Any) -> None:
    size, part, parts, handle, epoch, start, *seed = np.asarray(numbers).tolist()
    request = Request(tuple(word % 2**32 for word in seed), epoch, start, size, part, parts)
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

"""Reads blocks of rows from arrays on disk."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxgd._data import processes
from jaxgd._data.arrays import check_cast
from jaxgd._data.buffers import Recycler
from jaxgd._data.dataset import Dataset
from jaxgd._data.streamed import IN_STORED_ORDER, Block, Request
from jaxgd._trees import Leaves

_PIECES_IN_A_BLOCK = 64  # each about 128 KB; shorter reads are half as fast
_BLOCK_BYTES = 2**23

Runs = list[tuple[int, int]]  # stretches of a file, each from a row up to another


class ArrayReader:
    """Shuffles twice: short runs of rows across the file, then rows within each block.

    Reads stay sequential enough for a disk, and a block still mixes every part of a sorted file.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._row = dataset, dataset.shapes(None)
        self._stored, self._buffers = list(map(_Stored, dataset.leaves)), Recycler()
        self._order: tuple[Any, np.ndarray, np.ndarray] | None = None
        self._latest: tuple[Request, Runs, np.ndarray | None] | None = None
        for name, leaf in zip(dataset.names, dataset.leaves):
            check_cast(name, np.asarray(leaf[:4096]))

    def __call__(self, request: Request) -> Block:
        runs, order = self._layout(request._replace(part=0))
        if request.parts == 1:
            return Block(self._read(runs), order)
        # Past the end of the block, any real row will do.
        rows = sum(end - start for start, end in runs)
        first = min(request.part * request.share, rows - 1)
        last = min(first + request.share, rows)
        leaves = self._read(_between(runs, first, last))
        if request.epoch != IN_STORED_ORDER:
            leaves.append(np.arange(first, last) if order is None else order[first:last])
        return Block(leaves, None)

    def _layout(self, request: Request) -> tuple[Runs, np.ndarray | None]:
        """Where a block's rows are, and their order. It is kept for the other devices' shares."""
        if self._latest is None or self._latest[0] != request:
            rows = min(request.size, self._dataset.rows - request.start)
            runs, order = [(request.start, request.start + rows)], None
            if request.seed:
                generator = np.random.default_rng([*request.seed, request.epoch, request.start, 1])
                runs, order = self._runs(request, rows), generator.permutation(rows)
            self._latest = request, runs, order
        return self._latest[1:]

    def _read(self, runs: Runs) -> Leaves:
        block, rows = [], sum(end - start for start, end in runs)
        for name, leaf, like in zip(self._dataset.names, self._stored, self._row):
            values = leaf.read(runs, self._buffers.empty((rows, *like.shape), leaf.array.dtype))
            if values.dtype.kind in "iu":
                check_cast(name, values)
            if values.dtype != like.dtype:
                uncast, values = values, self._buffers.empty(values.shape, like.dtype)
                values[...] = uncast
            block.append(values)
        return block

    def _runs(self, request: Request, rows: int) -> Runs:
        """The stretches of the file that make up this part of the epoch."""
        total, piece = self._dataset.rows, max(1, request.size // _PIECES_IN_A_BLOCK)
        if self._order is None or self._order[0] != (request.seed, request.epoch):
            generator = np.random.default_rng([*request.seed, request.epoch])
            # One piece from each of so many equal parts, so that every block resembles the whole.
            parts = np.array_split(np.arange(0, total, piece), _PIECES_IN_A_BLOCK)
            turns = [generator.permutation(len(part)) for part in parts]
            starts = np.concatenate(turns).argsort(kind="stable") * piece
            lengths = np.minimum(piece, total - starts)
            self._order = (request.seed, request.epoch), starts, np.r_[0, np.cumsum(lengths)]
        _, starts, positions = self._order
        begin, end = request.start, request.start + rows
        first, last = positions.searchsorted(begin, "right") - 1, positions.searchsorted(end)
        edges = positions[first : last + 1].clip(begin, end)
        offsets = starts[first:last] - positions[first:last]
        return sorted(zip((edges[:-1] + offsets).tolist(), (edges[1:] + offsets).tolist()))


def _between(runs: Runs, first: int, last: int) -> Runs:
    """The stretches that hold rows `first` to `last` of all those in `runs`."""
    starts, ends = np.transpose(runs)
    edges = np.r_[0, np.cumsum(ends - starts)]
    offsets, kept = starts - edges[:-1], edges.clip(first, last)
    cut = zip((kept[:-1] + offsets).tolist(), (kept[1:] + offsets).tolist())
    return [(start, end) for start, end in cut if start < end]


def blocks_in_order(dataset: Dataset, mesh: Mesh | None = None) -> Iterator[tuple[int, Leaves]]:
    """One pass, as blocks with the row that each starts at. A mesh's processes take turns."""
    read, size = ArrayReader(dataset), _block_rows(dataset)
    process, count = processes.share_of(mesh)
    for start in range(process * size, dataset.rows, count * size):
        yield start, read(Request((), IN_STORED_ORDER, start, size)).leaves


def first_block_where(
    matches: Callable[[Leaves], bool], dataset: Dataset, mesh: Mesh | None
) -> tuple[int, Leaves] | None:
    own = next((at for at, block in blocks_in_order(dataset, mesh) if matches(block)), dataset.rows)
    if (start := processes.least(mesh, own)) == dataset.rows:
        return None
    request = Request((), IN_STORED_ORDER, start, _block_rows(dataset))
    return start, ArrayReader(dataset)(request).leaves


def _block_rows(dataset: Dataset) -> int:
    return max(1, _BLOCK_BYTES // dataset.row_bytes)


class _Stored:
    """One array. A memmap is read through its file: twice as fast, and nothing stays resident."""

    def __init__(self, array: Any) -> None:
        self.array, self._file = array, None
        whole = array
        while isinstance(getattr(whole, "base", None), np.ndarray):
            whole = whole.base
        # A copy of a memmap has its class, but no mode and no file.
        if not isinstance(whole, np.memmap) or whole.mode in ("c", None):
            return
        if not array.flags.c_contiguous:
            return
        self._offset = whole.offset + array.ctypes.data - whole.ctypes.data
        with contextlib.suppress(OSError):
            self._file = open(whole.filename or "", "rb", buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        if self._file is not None and not self._file_matches():
            self._file = None

    def _file_matches(self) -> bool:
        """The name may have passed to another file since it was mapped."""
        rows = np.linspace(0, len(self.array) - 1, 8).astype(int)
        try:
            found = self.read([(row, row + 1) for row in rows], np.array(self.array[rows]))
        except EOFError:
            return False
        return found.tobytes() == self.array[rows].tobytes()

    def read(self, runs: Runs, values: np.ndarray) -> np.ndarray:
        filled, row_bytes = 0, values[0].nbytes
        for start, end in runs:
            part, filled = values[filled : filled + end - start], filled + end - start
            if self._file is None:
                part[...] = self.array[start:end]
                continue
            self._file.seek(self._offset + start * row_bytes)
            if self._file.readinto(part.view(np.uint8).data) != part.nbytes:
                raise EOFError(f"{self._file.name} has been cut short before row {end}.")
        return values

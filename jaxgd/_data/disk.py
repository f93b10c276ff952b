"""Reads blocks of rows from arrays on disk."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgd._data.arrays import check_cast
from jaxgd._data.buffers import Recycler
from jaxgd._data.dataset import Dataset
from jaxgd._data.streamed import IN_STORED_ORDER, Block, Request
from jaxgd._trees import Leaves

_PIECES_IN_A_BLOCK = 64  # each about 128 KB; shorter reads are half as fast
_BLOCK_BYTES = 2**23


class ArrayReader:
    """Shuffles twice: short runs of rows across the file, then rows within each block.

    Reads stay sequential enough for a disk, and a block still mixes every part of a sorted file.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._row = dataset, dataset.shapes(None)
        self._stored, self._buffers = list(map(_Stored, dataset.leaves)), Recycler()
        self._order: tuple[Any, np.ndarray, np.ndarray] | None = None
        for name, leaf in zip(dataset.names, dataset.leaves):
            check_cast(name, np.asarray(leaf[:4096]))

    def __call__(self, request: Request) -> Block:
        rows = min(request.size, self._dataset.rows - request.start)
        runs, order = [(request.start, request.start + rows)], None
        if request.seed:
            generator = np.random.default_rng([*request.seed, request.epoch, request.start, 1])
            runs, order = self._runs(request, rows), generator.permutation(rows)
        block = []
        for name, leaf, like in zip(self._dataset.names, self._stored, self._row):
            values = leaf.read(runs, self._buffers.empty((rows, *like.shape), leaf.array.dtype))
            if values.dtype.kind in "iu":
                check_cast(name, values)
            if values.dtype != like.dtype:
                uncast, values = values, self._buffers.empty(values.shape, like.dtype)
                values[...] = uncast
            block.append(values)
        return Block(block, order)

    def _runs(self, request: Request, rows: int) -> list[tuple[int, int]]:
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


def blocks_in_order(dataset: Dataset) -> Iterator[tuple[int, Leaves]]:
    """One pass, as blocks with the row that each starts at."""
    read, size = ArrayReader(dataset), max(1, _BLOCK_BYTES // dataset.row_bytes)
    for start in range(0, dataset.rows, size):
        yield start, read(Request((), IN_STORED_ORDER, start, size)).leaves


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

    def read(self, runs: list[tuple[int, int]], values: np.ndarray) -> np.ndarray:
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

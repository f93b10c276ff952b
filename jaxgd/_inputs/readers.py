"""Reads blocks of rows on the host, from arrays on disk or from a loader."""

import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgd._inputs.arrays import check_cast
from jaxgd._inputs.data import Dataset
from jaxgd._inputs.loader import Loader
from jaxgd._parts.streamed import Request
from jaxgd._trees import Leaves

_PIECES_IN_A_BLOCK = 256


class ArrayReader:
    """Shuffles twice: short runs of rows across the file, then rows within each block.

    Reads stay sequential enough for a disk, and a block still mixes every part of a sorted file.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._row = dataset, dataset.shapes(None)
        self._order: tuple[Any, np.ndarray, np.ndarray] | None = None
        for name, leaf in zip(dataset.names, dataset.leaves):
            check_cast(name, np.asarray(leaf[:4096]))

    def __call__(self, request: Request) -> Leaves:
        rows = min(request.size, self._dataset.rows - request.start)
        runs = (
            self._runs(request, rows) if request.seed else [(request.start, request.start + rows)]
        )
        within = np.arange(rows)
        if request.seed:
            np.random.default_rng([*request.seed, request.epoch, request.start, 1]).shuffle(within)
        within = np.resize(within, request.size)

        block = []
        for name, leaf, like in zip(self._dataset.names, self._dataset.leaves, self._row):
            values = _read(leaf, runs)
            if values.dtype.kind in "iu":
                check_cast(name, values)
            values = values.astype(like.dtype, copy=False)
            in_place = not request.seed and rows == request.size
            block.append(values if in_place else values.take(within, 0))
        return block

    def _runs(self, request: Request, rows: int) -> list[tuple[int, int]]:
        """The stretches of the file that make up this part of the epoch."""
        total, piece = self._dataset.rows, max(1, request.size // _PIECES_IN_A_BLOCK)
        if self._order is None or self._order[0] != (request.seed, request.epoch):
            generator = np.random.default_rng([*request.seed, request.epoch])
            starts = generator.permutation(-(-total // piece)) * piece
            lengths = np.minimum(piece, total - starts)
            self._order = (request.seed, request.epoch), starts, np.r_[0, np.cumsum(lengths)]
        _, starts, positions = self._order
        begin, end = request.start, request.start + rows
        first, last = positions.searchsorted(begin, "right") - 1, positions.searchsorted(end)
        edges, offsets = (
            positions[first : last + 1].clip(begin, end),
            (starts[first:last] - positions[first:last]),
        )
        return sorted(zip((edges[:-1] + offsets).tolist(), (edges[1:] + offsets).tolist()))


def _read(leaf: Any, runs: list[tuple[int, int]]) -> np.ndarray:
    mapping = leaf if isinstance(leaf, np.memmap) and leaf.mode != "c" else None
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base  # type: ignore[assignment]
    source = leaf.view(np.ndarray) if isinstance(leaf, np.memmap) else leaf
    values = np.empty((sum(end - start for start, end in runs), *leaf.shape[1:]), leaf.dtype)
    filled = 0
    for number, (start, end) in enumerate(runs, 1):
        values[filled : filled + end - start] = source[start:end]
        filled += end - start
        # Pages stay in the system's cache, but no longer count as this process's memory.
        due = number % 16 == 0 or number == len(runs)
        if due and isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)
    return values


class LoaderReader:
    """Joins a loader's batches into blocks, starting a new pass for each epoch."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._batches: Iterator[Leaves] = iter(())
        self._left_over: list[Leaves] = []
        self._position = (0, -1)

    def __call__(self, request: Request) -> Leaves:
        if self._position != (request.epoch, request.start):
            self._batches, self._left_over = self._loader.batches(), []
            for skipped in range(0, request.start, request.size):
                self._take(min(request.size, request.start - skipped))
        rows = min(request.size, self._loader.dataset.rows - request.start)
        block, self._position = self._take(rows), (request.epoch, request.start + rows)
        return [
            np.resize(leaf.astype(like.dtype, copy=False), (request.size, *like.shape))
            for leaf, like in zip(block, self._loader.dataset.shapes(None))
        ]

    def _take(self, rows: int) -> Leaves:
        parts, held = self._left_over, sum(len(part[0]) for part in self._left_over)
        while held < rows:
            if (batch := next(self._batches, None)) is None:
                raise ValueError(
                    f"data gave {self._loader.dataset.rows} rows on its first pass and fewer on a"
                    " later one. It must give the same number each time that it is iterated."
                )
            parts.append([leaf.copy() for leaf in batch])  # a loader may reuse its buffers
            held += len(batch[0])
        joined = [np.concatenate(column) for column in zip(*parts)]
        self._left_over = [[leaf[rows:] for leaf in joined]]
        return [leaf[:rows] for leaf in joined]

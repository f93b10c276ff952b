"""Batches kept in temporary files, for when their source cannot give them again."""

import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from jaxgd._trees import Leaves


class Spool:
    """One file for each leaf. The batches may differ in shape, but not in dtype."""

    def __init__(self, batches: Iterable[Leaves]) -> None:
        self._files: list[IO[bytes]] = []
        self._shapes: list[list[tuple[int, ...]]] = []
        self._dtypes: list[np.dtype] = []
        for batch in batches:
            if not self._files:
                self._files = [tempfile.TemporaryFile() for _ in batch]  # noqa: SIM115
                self._dtypes = [leaf.dtype for leaf in batch]
                for file in self._files:
                    weakref.finalize(self, file.close)
            for leaf, file in zip(batch, self._files):
                file.write(leaf.tobytes())
            self._shapes.append([leaf.shape for leaf in batch])

    def __iter__(self) -> Iterator[Leaves]:
        starts = [0] * len(self._files)
        for shapes in self._shapes:
            batch = list(map(self._read, self._files, starts, shapes, self._dtypes))
            starts = [start + leaf.nbytes for start, leaf in zip(starts, batch)]
            yield batch

    @staticmethod
    def _read(file: IO[bytes], start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        file.seek(start)
        return np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    def joined(self) -> Leaves | None:
        """Arrays of all the rows, if cutting them evenly gives these very batches."""
        first, last = self._shapes[0], self._shapes[-1]
        is_even = all(shapes == first for shapes in self._shapes[:-1])
        if not is_even or any(a[0] < b[0] or a[1:] != b[1:] for a, b in zip(first, last)):
            return None
        rows = sum(shapes[0][0] for shapes in self._shapes)
        for file in self._files:
            file.flush()
        return [
            np.memmap(file, dtype, "r", shape=(rows, *shape[1:]))
            for file, dtype, shape in zip(self._files, self._dtypes, first)
        ]

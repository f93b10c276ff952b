"""Host memory that is quick to fill."""

import math
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

_ALIGNMENT = 64


def empty_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def aligned(array: np.ndarray) -> np.ndarray:
    """A buffer that JAX can adopt. NumPy fills one several times faster, using huge pages."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
    if dtype == array.dtype and array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0:
        return array
    return converted(array, dtype, lambda copy, rows: np.copyto(copy, rows, "unsafe"))


def converted(
    array: np.ndarray, dtype: Any, write: Callable[[np.ndarray, np.ndarray], Any]
) -> np.ndarray:
    """A buffer that JAX can adopt, filled by `write(copy, rows)` on cache-sized runs of rows."""
    copy = empty_aligned(array.shape, dtype)
    rows = max(1, 2**16 * len(array) // max(array.size, 1))

    def fill(starts: np.ndarray) -> None:
        for start in starts.tolist():
            write(copy[start : start + rows], array[start : start + rows])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, np.array_split(np.arange(0, len(array), rows), 4)))
    return copy


class Recycler:
    """Reuses the memory of arrays that are gone. Fresh pages cost more than reading into them."""

    def __init__(self) -> None:
        self._free: dict[int, list[bytearray]] = {}

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        free = self._free.setdefault(size.bit_length(), [])
        memory = free.pop() if free else None
        memory = memory if memory is not None and len(memory) >= size else bytearray(size)
        array = np.ndarray(shape, dtype, memory)
        weakref.finalize(array, free.append, memory)
        return array

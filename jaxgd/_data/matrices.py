"""From a SciPy sparse matrix to the rows that a loss receives: padded to one length, or ragged."""

from typing import Any

import numpy as np

from jaxgd._data.arrays import check_cast, has_missing_values
from jaxgd._data.ragged import RaggedRows, ragged_rows
from jaxgd._data.sparse import SparseRows

# Padded places for each entry, and in all. Padded rows need no loops, so they compile sooner.
_LITTLE_PADDING = 1.5, 2**16
_BEARABLE_PADDING = 10, 2**26
_MOST_ENTRIES = 2**31 - 2**27  # so that, with spare room, int32 can index them


def as_sparse_rows(name: str, matrix: Any, always_pad: bool) -> SparseRows | np.ndarray:
    if matrix.ndim == 1:  # one value for each row, so no larger when dense
        return matrix.toarray()
    if matrix.ndim > 2:
        raise ValueError(f"{name} is sparse with {matrix.ndim} axes, but can have two at most.")
    matrix = matrix.tocsr()
    lengths = np.diff(matrix.indptr)
    parts = matrix.data[: matrix.nnz], matrix.indices[: matrix.nnz], lengths, matrix.shape[1]
    if always_pad or _pads_within(lengths, *_LITTLE_PADDING):
        return _padded_rows(*parts)
    if matrix.nnz >= _MOST_ENTRIES:
        raise ValueError(
            f"{name} has {matrix.nnz} entries, but needs fewer than {_MOST_ENTRIES}. Give it in"
            " batches, from a loader."
        )
    check_cast(name, matrix.data)
    rows = ragged_rows(*parts)
    if not has_missing_values(rows.storage.values):
        return rows
    # A loss can mask them only in padded rows, which is also where a diagnosis looks for them.
    if _pads_within(lengths, *_BEARABLE_PADDING):
        return _padded_rows(*parts)
    row = matrix.indptr.searchsorted(np.isfinite(np.asarray(rows.storage.values)).argmin(), "right")
    raise ValueError(f"Row {row - 1} of {name} holds NaN or infinity. Drop that row or fill it in.")


def padded_if_bearable(rows: SparseRows) -> SparseRows:
    """For rows that are a whole matrix."""
    if not isinstance(rows, RaggedRows):
        return rows
    lengths = np.asarray(rows.lengths)
    if not _pads_within(lengths, *_BEARABLE_PADDING):
        return rows
    values, columns = (
        np.asarray(array)[: lengths.sum()] for array in (rows.storage.values, rows.storage.columns)
    )
    return _padded_rows(values, columns, lengths, rows.width)


def _pads_within(lengths: np.ndarray, ratio: float, allowance: int) -> bool:
    places = len(lengths) * int(lengths.max(initial=1))
    return places <= max(ratio * int(lengths.sum()), allowance) or not lengths.any()


def _padded_rows(
    values: np.ndarray, columns: np.ndarray, lengths: np.ndarray, width: int
) -> SparseRows:
    is_stored = np.arange(lengths.max(initial=1)) < lengths[:, None]
    padded = np.zeros(is_stored.shape, values.dtype), np.zeros(is_stored.shape, np.int32)
    padded[0][is_stored], padded[1][is_stored] = values, columns
    return SparseRows(*padded, width)  # type: ignore[arg-type]

"""Reads `datasets`: many data sets of one form, stacked on a leading axis or in a list."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxgd._backend import Array, namespace
from jaxgd._data.dataset import Dataset, read_data, with_weights
from jaxgd._data.ragged import is_sparse
from jaxgd._trees import Leaves, is_traced, nodes_where

_STACKED = (
    "every array needs the data sets on axis 0 and the same number of rows on axis 1. For an array"
    " that they all share, use np.broadcast_to; for data sets of different lengths, a list."
)


@dataclasses.dataclass(frozen=True)
class Datasets:
    first: Dataset  # whose structure, names and row shapes they all have; without its weights
    lengths: np.ndarray
    # With any weights last, each data set's scaled to a mean of one. If the lengths are equal the
    # leading axes are (data set, row). If not there is one: each data set's rows in turn.
    leaves: Leaves
    weighted: bool = False

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def is_ragged(self) -> bool:
        return bool(self.lengths.min() < self.lengths.max())

    def stacked(self, which: np.ndarray) -> Leaves:
        """The leaves of those data sets, with axes (data set, row), as long as their longest.

        A shorter one starts again from its first row, since a loss may not be finite on zeros.
        """
        if not self.is_ragged:
            is_all = np.array_equal(which, np.arange(len(self)))
            return [leaf if is_all else leaf[which] for leaf in self.leaves]
        lengths, firsts = self.lengths[which, None], np.cumsum(self.lengths) - self.lengths
        rows = firsts[which, None] + np.arange(lengths.max()) % lengths
        return [leaf[rows] for leaf in self.leaves]

    def padding_weights(self, which: np.ndarray) -> np.ndarray:
        """Weights that make a mean over the `stacked` rows equal the mean over the true ones."""
        lengths = self.lengths[which, None]
        longest = lengths.max()
        copies = longest // lengths + (np.arange(longest) % lengths < longest % lengths)
        return longest / (lengths * copies)


def read_datasets(
    datasets: Any, weights: Any = None, label: str = "datasets", like: Dataset | None = None
) -> Datasets:
    """`weights` has a vector for each data set. Frames get the order of columns in `like`."""
    read = _from_list if isinstance(datasets, list) else _from_stack
    found = read(datasets, label, like)
    return found if weights is None else _with_weights(found, weights)


def _in_memory(data: Any, label: str) -> Dataset:
    dataset = read_data(data, label)
    if not dataset.leaves:
        raise ValueError(f"{label} holds no arrays.")
    if dataset.on_disk or nodes_where(dataset.arguments, is_sparse):
        raise ValueError(f"{label} must be dense and in memory. Use np.array(...) or .toarray().")
    return dataset


def _from_stack(datasets: Any, label: str, like: Dataset | None) -> Datasets:
    if hasattr(datasets, "__next__") or hasattr(datasets, "ngroups"):
        raise TypeError(f"{label} must be arrays or a list, but is a {type(datasets).__name__}.")
    shapes = [leaf.shape for leaf in jax.tree.leaves(datasets) if getattr(leaf, "ndim", 0)]
    if len({shape[0] for shape in shapes}) > 1:
        raise ValueError(f"{label} has shapes {shapes}, but {_STACKED}")
    whole = _in_memory(datasets, label)
    for name, leaf in zip(whole.names, whole.leaves):
        if leaf.ndim < 2 or not leaf.shape[1] or leaf.shape[1] != whole.leaves[0].shape[1]:
            raise ValueError(f"{name} has shape {leaf.shape}, but {_STACKED}")
    rows = whole.leaves[0].shape[1]
    first = Dataset([leaf[0] for leaf in whole.leaves], whole.structure, whole.names, rows)
    return Datasets(first, np.full(whole.rows, rows), whole.leaves)


def _from_list(datasets: list[Any], label: str, like: Dataset | None) -> Datasets:
    if not datasets:
        raise ValueError(f"{label} is an empty list.")
    each = [_in_memory(data, f"{label}[{number}]") for number, data in enumerate(datasets)]
    each = [dataset.with_columns_of(like or each[0]) for dataset in each]
    form = lambda dataset: (dataset.structure, [leaf.shape[1:] for leaf in dataset.leaves])
    for number, dataset in enumerate(each):
        if form(dataset) != form(each[0]):
            raise ValueError(
                f"{label}[{number}] differs from {label}[0] in its structure or the shapes of its"
                f" rows: {dataset.row_shapes()} against {each[0].row_shapes()}."
            )
    lengths = np.array([dataset.rows for dataset in each])
    leaves = [_joined(parts, lengths) for parts in zip(*(dataset.leaves for dataset in each))]
    # One may hold integers where another holds floats.
    typed = [part.astype(leaf.dtype) for part, leaf in zip(each[0].leaves, leaves)]
    return Datasets(dataclasses.replace(each[0], leaves=typed), lengths, leaves)


def _joined(parts: Any, lengths: np.ndarray) -> Array:
    xp = namespace(parts) if is_traced(parts) else np
    return xp.concatenate(parts) if lengths.min() < lengths.max() else xp.stack(parts)


def _with_weights(datasets: Datasets, weights: Any) -> Datasets:
    is_sequence = isinstance(weights, list | tuple) or np.ndim(weights) > 1
    if not is_sequence or len(weights) != len(datasets) or not np.ndim(weights[0]):
        raise ValueError(
            f"With datasets, weights needs a vector for each of the {len(datasets)} data sets: a"
            " list, or an array with a leading axis."
        )
    vectors = []
    for number, (rows, vector) in enumerate(zip(datasets.lengths.tolist(), weights)):
        outline = dataclasses.replace(datasets.first, rows=rows, indexes={})
        try:
            vectors.append(with_weights(outline, vector).leaves[-1])
        except ValueError as error:
            raise ValueError(f"In data set {number}, {error}") from None
    leaves = [*datasets.leaves, _joined(vectors, datasets.lengths)]
    return dataclasses.replace(datasets, leaves=leaves, weighted=True)

"""Turns `data` into flat leaves with rows on axis 0, and the way back to the loss's arguments."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import numpy as np

from jaxgd._data.arrays import as_numeric, check_cast, in_native_order
from jaxgd._data.labels import Columns, column_order, index_of, refuse_reordered_rows
from jaxgd._data.matrices import as_sparse_rows
from jaxgd._data.ragged import is_sparse
from jaxgd._trees import Leaves, Tree, is_traced

LOADED_UP_TO = 2**26  # bytes; a smaller array on disk is simply read


@dataclasses.dataclass(frozen=True)
class Dataset:
    leaves: Leaves
    structure: Any  # of the tuple of arguments
    names: tuple[str, ...]
    rows: int
    weighted: bool = False  # if so the last leaf holds the weights
    # Of the leaves that were data frames: column labels by place, and row labels by name.
    columns: dict[str, Columns] = dataclasses.field(default_factory=dict)
    indexes: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def arguments(self) -> tuple[Tree, ...]:
        """All the rows, as the loss takes them."""
        return self.structure.unflatten(self.leaves[: self.structure.num_leaves])

    @property
    def on_disk(self) -> bool:
        return any(map(is_on_disk, self.leaves))

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(s.shape) * s.dtype.itemsize for s in self.shapes(None))

    def shapes(self, rows: int | None) -> list[jax.ShapeDtypeStruct]:
        """Of a batch, or with None of one row."""
        axis = () if rows is None else (rows,)
        return [
            jax.ShapeDtypeStruct(
                (*axis, *leaf.shape[1:]),
                jax.dtypes.canonicalize_dtype(
                    in_native_order(leaf.dtype), allow_extended_dtype=True
                ),
            )
            for leaf in self.leaves
        ]

    def row_shapes(self) -> list[tuple[int, ...]]:
        """As the loss sees them: without weights, and with a sparse row as wide as its matrix."""
        row = self.structure.unflatten(self.shapes(None)[: self.structure.num_leaves])
        return [x.shape for x in jax.tree.leaves(row, is_sparse)]

    def with_columns_of(self, training: "Dataset") -> "Dataset":
        """With the columns of its frames in the order that they have in `training`."""
        if not self.columns or not training.columns:
            return self
        located = jax.tree.leaves_with_path(self.structure.unflatten(self.leaves))
        leaves = []
        for name, (path, leaf) in zip(self.names, located):
            found, expected = (d.columns.get(jax.tree_util.keystr(path)) for d in (self, training))
            if found and expected and found != expected:
                leaf = leaf[:, column_order(name, found, expected)]
            leaves.append(leaf)
        return dataclasses.replace(self, leaves=leaves, columns=training.columns)


def read_data(data: Any, label: str = "data", always_pad: bool = False) -> Dataset:
    """With `always_pad`, the leaves hold all of a sparse matrix, however unequal its rows."""
    arguments = () if data is None else tuple(data) if isinstance(data, tuple) else (data,)
    skip = 0 if isinstance(data, tuple) else 1
    name_of = lambda path: label + jax.tree_util.keystr(path[skip:])

    columns: dict[str, Columns] = {}
    indexes: dict[str, Any] = {}

    def convert(path: Any, leaf: Any) -> Any:
        if hasattr(leaf, "columns") and hasattr(leaf, "to_numpy"):
            columns[jax.tree_util.keystr(path)] = tuple(leaf.columns)
        if (index := index_of(leaf)) is not None:
            indexes[name_of(path)] = index
        if hasattr(leaf, "tocsr"):
            return as_sparse_rows(name_of(path), leaf, always_pad)
        return leaf if is_on_disk(leaf) else as_numeric(name_of(path), leaf)

    is_array = lambda node: node is not arguments and _is_list_of_numbers(node)
    converted = jax.tree.map_with_path(convert, arguments, is_leaf=is_array)
    located, structure = jax.tree.flatten_with_path(converted)
    names, leaves = tuple(name_of(path) for path, _ in located), [leaf for _, leaf in located]
    for name, leaf in zip(names, leaves):
        if not leaf.shape:
            raise ValueError(
                f"{name} is a single value, but data needs rows on axis 0. Pass arguments that are"
                " not batched as extras=jaxgd.Extras(args=(...,))."
            )
        if leaf.shape[0] != leaves[0].shape[0]:
            raise ValueError(
                f"{names[0]} has {leaves[0].shape[0]} rows but {name} has {leaf.shape[0]}. Every"
                " array needs the same number of rows on axis 0."
            )
        if isinstance(leaf, np.ndarray) and not is_on_disk(leaf):
            check_cast(name, leaf)
    rows = leaves[0].shape[0] if leaves else 1
    if not 0 < rows < 2**31:
        raise ValueError(f"{label} has {rows or 'no'} rows, but needs from 1 to 2**31 - 1.")
    refuse_reordered_rows(indexes)
    return Dataset(leaves, structure, names, rows, columns=columns, indexes=indexes)


def with_weights(dataset: Dataset, weights: Any) -> Dataset:
    if (index := index_of(weights)) is not None:
        refuse_reordered_rows(dataset.indexes | {"weights": index})
    weights = as_numeric("weights", weights)
    if not dataset.leaves or weights.shape not in ((dataset.rows,), (dataset.rows, 1)):
        raise ValueError(
            f"weights needs one value for each of {dataset.rows if dataset.leaves else 0}"
            f" rows, but has shape {weights.shape}."
        )
    if not is_traced(weights):
        weights = np.asarray(weights, float)
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
            raise ValueError("weights must be finite and not negative, and must not all be zero.")
    leaves, names = [*dataset.leaves, weights.ravel() / weights.mean()], (*dataset.names, "weights")
    return dataclasses.replace(dataset, leaves=leaves, names=names, weighted=True)


def is_on_disk(leaf: Any) -> bool:
    """Whether `leaf` is a large memmap, or reads like one, as HDF5 and zarr arrays do."""
    is_mapped = isinstance(leaf, np.memmap) and leaf.mode is not None  # a copy keeps the class
    in_memory = isinstance(leaf, jax.Array | np.ndarray) and not is_mapped
    if (
        in_memory
        or hasattr(leaf, "to_numpy")
        or not isinstance(getattr(leaf, "dtype", 0), np.dtype)
    ):
        return False
    large = math.prod(leaf.shape) * leaf.dtype.itemsize > LOADED_UP_TO
    return large or not hasattr(leaf, "__array__")


def _is_list_of_numbers(node: Any) -> bool:
    first = node
    while isinstance(first, list | tuple) and first:
        first = first[0]
    scalar = isinstance(first, numbers.Number | str | list) or getattr(first, "shape", None) == ()
    return type(node) in (list, tuple) and (scalar or (first is None and isinstance(node, list)))

"""Sparse rows of very unequal length, kept in SciPy's CSR form."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxgd._data.buffers import empty_aligned
from jaxgd._data.sparse import SparseRows
from jaxgd._staging.sparse_kernels import PIECE, Operands, RowLengths
from jaxgd._staging.sparse_product import product
from jaxgd._trees import Tree, nodes_where

_DOUBLED_UP_TO = 2**20  # entries; below this, spare room costs less than a compile


@dataclasses.dataclass(frozen=True, eq=False)
class Storage:
    """The entries of a whole matrix, row after row, and then zeros."""

    values: jax.Array
    columns: jax.Array
    width: int
    longest: int
    typical: RowLengths


@jax.tree_util.register_pytree_with_keys_class
class RaggedRows(SparseRows):
    """Only a start and a length are leaves, so rows are cut, shuffled and mapped as any others.

    A loss captures the storage, which tracing turns into arguments like any captured array.
    """

    starts: jax.Array
    lengths: jax.Array
    storage: Storage

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        """So that `dataclasses.replace(x, values=...)` gives padded rows."""
        return SparseRows(*args, **keywords)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, jax.Array]], Storage]:
        names = ("starts", "lengths")
        return [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in names], self.storage

    @classmethod
    def tree_unflatten(cls, storage: Storage, leaves: Any) -> "RaggedRows":
        rows, (starts, lengths) = object.__new__(cls), leaves
        vars(rows).update(starts=starts, lengths=lengths, storage=storage, width=storage.width)
        return rows

    def __repr__(self) -> str:
        return f"SparseRows(shape={self.shape})"

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.starts.shape, self.width)

    @property
    def values(self) -> jax.Array:  # type: ignore[override]
        return self._padded(self.storage.values)

    @property
    def columns(self) -> jax.Array:  # type: ignore[override]
        return self._padded(self.storage.columns)

    @property
    def operands(self) -> Operands:
        stored = self.storage
        return Operands(stored.values, stored.columns, self.starts, self.lengths, stored.typical)

    def _times(self, dense: jax.Array) -> jax.Array:
        return product(dense, self.operands)

    def _padded(self, stored: jax.Array) -> jax.Array:
        places = jnp.arange(self.storage.longest, dtype=jnp.int32)
        starts, lengths = (jnp.expand_dims(x, -1) for x in (self.starts, self.lengths))
        places = jnp.broadcast_to(places, (*self.starts.shape, len(places)))
        return stored[jnp.where(places < lengths, starts + places, len(stored) - 1)]


def ragged_rows(
    values: np.ndarray, columns: np.ndarray, lengths: np.ndarray, width: int
) -> RaggedRows:
    """From the entries of each row in turn, which are copied once."""
    lengths = lengths.astype(np.int32, copy=False)
    ends, longest = lengths.cumsum(dtype=np.int32), int(lengths.max())
    count = int(ends[-1])
    size = _rounded_up(count + PIECE, 1 if count < _DOUBLED_UP_TO else 4)

    def stored(array: np.ndarray, dtype: Any) -> jax.Array:
        copy = empty_aligned((size,), jax.dtypes.canonicalize_dtype(dtype))
        with np.errstate(over="ignore"):  # the caller looks for infinities
            copy[:count], copy[count:] = array[:count], 0
        with jax.ensure_compile_time_eval():
            return jax.device_put(copy)

    typical = RowLengths(
        _rounded_up(lengths.mean(), 3), _rounded_up(lengths.std(), 1), _rounded_up(longest, 1)
    )
    arrays = stored(values, values.dtype), stored(columns, np.int32)
    return RaggedRows.tree_unflatten(
        Storage(*arrays, width, longest, typical), (ends - lengths, lengths)
    )


def is_sparse(node: Tree) -> bool:
    return isinstance(node, SparseRows)


def stored_entries(tree: Tree) -> list[jax.Array]:
    """What the leaves of `tree` leave out: the values and columns of each ragged matrix."""
    matrices = nodes_where(tree, lambda node: isinstance(node, RaggedRows))
    return [array for x in matrices for array in (x.storage.values, x.storage.columns)]


def with_traced_storage(tree: Tree) -> Tree:
    """A `jit` in the loss remembers its arguments' structure, and must not keep a matrix alive."""

    def traced(node: Tree) -> Tree:
        if not isinstance(node, RaggedRows):
            return node
        values, columns = (checkpoint_name(array, "entries") for array in stored_entries(node))
        storage = dataclasses.replace(node.storage, values=values, columns=columns)
        return RaggedRows.tree_unflatten(storage, (node.starts, node.lengths))

    return jax.tree.map(traced, tree, is_leaf=is_sparse)


def _rounded_up(number: float, digits: int) -> int:
    """To so many leading binary digits, so that like matrices share a compiled program."""
    whole = max(1, math.ceil(number))
    unit = 2 ** max(0, whole.bit_length() - digits)
    return -(-whole // unit) * unit

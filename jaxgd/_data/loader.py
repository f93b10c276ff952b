"""Data that comes as an iterable of batches, such as a Grain or PyTorch loader."""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgd._data.arrays import has_missing_values
from jaxgd._data.dataset import Dataset, read_data
from jaxgd._data.sparse import SparseRows
from jaxgd._data.spool import Spool
from jaxgd._trees import Leaves, nodes_where

MOST_SHAPES = 32  # of batches, each of which is compiled on its own

Shapes = tuple[tuple[int, ...], ...]  # of a batch's leaves


def is_loader(data: Any, loss: Callable[..., Any]) -> bool:
    if isinstance(data, list) and data and isinstance(data[0], tuple):
        # A list is one argument, unless the loss plainly wants its tuples spread.
        required = [p for p in inspect.signature(loss).parameters.values() if p.default is p.empty]
        return sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in required) == 1 + len(data[0]) > 2
    is_array = any(hasattr(data, name) for name in ("shape", "__array__"))
    is_leaf = jax.tree_util.all_leaves([data]) and not isinstance(data, range | str | bytes)
    return is_leaf and not is_array and isinstance(data, Iterable)


class Loader:
    """Checked batches as NumPy leaves. A first pass learns their number and their shapes.

    With `max_steps` it reads only as far as the run can go, which starts `done` batches in. Frames
    get the order of columns that `like` has, or else the first batch.
    """

    def __init__(
        self,
        batches: Iterable[Any],
        label: str,
        epochs: int | None,
        max_steps: int | None,
        done: int,
        like: Dataset | None = None,
    ) -> None:
        self.one_shot = isinstance(batches, Iterator)
        if self.one_shot and (epochs or 1) > 1:
            raise _used_up(f"epochs={epochs}")
        # One batch to spare leaves the epoch open, so that a resumed run goes on within it.
        most = max_steps if self.one_shot or max_steps is None else done + max_steps + 1
        self._batches, self._label, self._most = batches, label, most
        self._first: Dataset | None = None
        self._like = like
        self._plain: set[tuple[object, ...]] = set()  # forms of batch that need no converting
        self._sparse_lengths: dict[int, int] = {}
        self.shapes: dict[Shapes, str] = {}  # with the name of the first batch that had each
        self._spool = Spool(self._read()) if self.one_shot else None
        self.opening: Leaves = []  # the first batch
        # Of held-out data, the first batch with a missing value, and the row that it starts at.
        self.first_flawed: tuple[int, Leaves] | None = None
        rows = count = last = 0
        for leaves in self._spool or self._read():
            self.opening = self.opening or [leaf.copy() for leaf in leaves]
            if like and not self.first_flawed and any(map(has_missing_values, leaves)):
                self.first_flawed = rows, [leaf.copy() for leaf in leaves]
            last = len(leaves[0])
            rows, count = rows + last, count + 1
        if (first := self._first) is None:
            raise ValueError(f"{label} yielded no batches. A generator can be read only once.")
        if self.one_shot and epochs is None and count < (max_steps or 0):
            raise _used_up(f"max_steps={max_steps}, after its {count} batches,")
        self.count: int = count
        self.may_go_on: bool = count == most  # then no verdict could cover all the data
        self.dtypes: list[np.dtype] = [leaf.dtype for leaf in self.opening]
        # Unlike the first batch's shape, this does not depend on the order.
        self.largest: Shapes = max(self.shapes, key=lambda s: (s[0][0], sum(map(math.prod, s)), s))
        self.batch_size: int = self.largest[0][0]
        self.ends_short: bool = last < self.batch_size and not self.may_go_on
        if count * self.batch_size >= 2**31:
            raise ValueError(f"{label} has too many batches for one epoch. Give max_steps.")
        joined = self._spool and self._spool.joined()
        self.is_joined: bool = bool(joined)  # then its dataset holds the rows themselves
        names = tuple(label + name.removeprefix(self._first_name) for name in first.names)
        self.dataset: Dataset = dataclasses.replace(
            first, leaves=joined or self.outline(self.largest, rows), names=names, rows=rows
        )

    def outline(self, shapes: Shapes, rows: int) -> list[jax.ShapeDtypeStruct]:
        """Of so many rows like those of a batch."""
        return [jax.ShapeDtypeStruct((rows, *s[1:]), d) for s, d in zip(shapes, self.dtypes)]

    def __iter__(self) -> Iterator[Leaves]:
        count = 0
        for count, leaves in enumerate(self._spool or self._read(), 1):
            if count > self.count:
                break
            yield leaves
        if count != self.count:
            raise ValueError(
                f"{self._label} gave {self.count} batches on its first pass and"
                f" {'more' if count > self.count else 'fewer'} on a later one. It must give the"
                " same number each time. To follow one that changes, take each epoch in a call of"
                " its own, with resume=."
            )

    @property
    def _first_name(self) -> str:
        return next(iter(self.shapes.values()))

    def _read(self) -> Iterator[Leaves]:
        batches = itertools.starmap(self._as_leaves, enumerate(self._batches))
        return itertools.islice(filter(None, batches), self._most)

    def _as_leaves(self, number: int, batch: Any) -> Leaves:
        """An empty list for a batch without rows."""
        is_arguments = isinstance(batch, list) and all(getattr(x, "shape", ()) for x in batch)
        batch = tuple(batch) if is_arguments else batch
        given, structure = jax.tree.flatten(batch if isinstance(batch, tuple) else (batch,))
        leaves = list(map(np.asanyarray, given))
        # The usual case, in a fraction of the time that the full checks take.
        if _form(structure, leaves) in self._plain:
            return leaves
        if given and all(getattr(leaf, "shape", ())[:1] == (0,) for leaf in given):
            return []
        return self._checked(batch, f"batch {number} of {self._label}")

    def _checked(self, batch: Any, name: str) -> Leaves:
        dataset = read_data(batch, name, always_pad=True)
        if not dataset.leaves:
            raise ValueError(f"There are no arrays in {name}, which is {batch!r:.80}.")
        dataset = dataset.with_columns_of(self._first or self._like or dataset)
        first = self._first = self._first or dataset
        kinds = [[(row.ndim, row.dtype) for row in data.shapes(None)] for data in (dataset, first)]
        if dataset.structure != first.structure or kinds[0] != kinds[1]:
            found, expected = (
                data.structure.unflatten(data.shapes(None)) for data in (dataset, first)
            )
            raise ValueError(
                f"Rows of {name} are {found}, but those of the first are {expected}. Give every"
                " batch the same structure, dtypes and number of axes."
            )
        leaves = [np.asarray(leaf, like.dtype) for leaf, like in zip(dataset.leaves, first.leaves)]
        leaves = self._padded(dataset.structure.unflatten(leaves))
        self.shapes.setdefault(tuple(leaf.shape for leaf in leaves), name)
        if len(self.shapes) > MOST_SHAPES:
            raise ValueError(
                f"With {name}, the batches have more than {MOST_SHAPES} shapes, and each shape is"
                " compiled on its own. Pad them to a few sizes, such as powers of two, and mask the"
                " padding in the loss."
            )
        if not (dataset.columns or dataset.indexes):  # labels need checking every time
            self._plain.add(_form(dataset.structure, leaves))
        return leaves

    def _padded(self, arguments: tuple[Any, ...]) -> Leaves:
        """Sparse rows get the first batch's length or a power of two, so that shapes are few."""
        leaves: Leaves = []
        for at, node in enumerate(nodes_where(arguments, _is_array_or_sparse)):
            if not isinstance(node, SparseRows):
                leaves.append(node)
                continue
            length = node.values.shape[1]
            first = self._sparse_lengths.setdefault(at, length)
            longest = first if length <= first else 2 ** (length - 1).bit_length()
            leaves += [np.pad(x, [(0, 0), (0, longest - length)]) for x in jax.tree.leaves(node)]
        return leaves


def _is_array_or_sparse(node: Any) -> bool:
    return isinstance(node, np.ndarray | SparseRows)


def _form(structure: Any, leaves: Leaves) -> tuple[object, ...]:
    return structure, *[(type(leaf), leaf.shape, leaf.dtype) for leaf in leaves]


def _used_up(budget: str) -> ValueError:
    return ValueError(
        f"data is an iterator, which can be read only once, but {budget} needs a second pass."
        " Give an object that can be iterated again, such as a data loader."
    )

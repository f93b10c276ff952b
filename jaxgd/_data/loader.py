"""Data that comes as an iterable of batches, such as a Grain or PyTorch loader."""

import inspect
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgd._data.arrays import check_cast
from jaxgd._data.dataset import Dataset, read_data
from jaxgd._data.streamed import Block, Request
from jaxgd._trees import Leaves


def is_loader(data: Any, loss: Callable[..., Any]) -> bool:
    if isinstance(data, list) and data and isinstance(data[0], tuple):
        # A list is one argument, unless the loss plainly wants its tuples spread.
        required = [p for p in inspect.signature(loss).parameters.values() if p.default is p.empty]
        return sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in required) == 1 + len(data[0]) > 2
    is_array = any(hasattr(data, name) for name in ("shape", "__array__"))
    is_leaf = jax.tree_util.all_leaves([data]) and not isinstance(data, range | str | bytes)
    return is_leaf and not is_array and isinstance(data, Iterable)


class Loader:
    """Reads the batches once to learn their number and shape, as a compiled loop needs them.

    With `max_steps` it reads only as far as the run can go, which starts `done` batches in.
    """

    def __init__(
        self, batches: Iterable[Any], epochs: int | None, max_steps: int | None, done: int
    ) -> None:
        self.one_shot = isinstance(batches, Iterator)
        if self.one_shot and (epochs or 1) > 1:
            raise _used_up(f"epochs={epochs}")
        # One batch to spare leaves the epoch open, so that a resumed run goes on within it.
        most = max_steps if self.one_shot or max_steps is None else done + max_steps + 1
        self._batches, self._most = batches, most
        self._first: Dataset | None = None
        self.opening: Leaves = []  # the first batch
        spools: list[Any] = []
        rows = count = 0
        for leaves in self.batches():
            rows, count = rows + len(leaves[0]), count + 1
            self.opening = self.opening or [leaf.copy() for leaf in leaves]
            if self.one_shot:  # kept in a temporary file, to measure the final loss
                spools = spools or [tempfile.TemporaryFile() for _ in leaves]  # noqa: SIM115
                for leaf, spool in zip(leaves, spools):
                    spool.write(leaf.tobytes())
        if (first := self._first) is None:
            raise ValueError("data yielded no batches. A generator can be read only once.")
        if self.one_shot and epochs is None and count < (max_steps or 0):
            raise _used_up(f"max_steps={max_steps}, after its {count} batches,")
        self.may_go_on: bool = count == most  # then no verdict could cover all the data
        self.batch_size: int = first.rows
        shapes = [jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype) for x in first.leaves]
        self.dataset: Dataset = Dataset(
            [_mapped(spool, shape) for spool, shape in zip(spools, shapes)] or shapes,
            first.structure,
            tuple(name.removeprefix("batch 0 of ") for name in first.names),
            rows,
        )

    def batches(self) -> Iterator[Leaves]:
        for number, batch in enumerate(itertools.islice(self._batches, self._most)):
            is_arguments = isinstance(batch, list) and all(getattr(x, "shape", ()) for x in batch)
            batch = tuple(batch) if is_arguments else batch
            yield self._like_the_first(batch) or self._checked(batch, f"batch {number} of data")

    def _like_the_first(self, batch: Any) -> Leaves | None:
        """The usual case, in a fraction of the time that the full checks take."""
        leaves, structure = jax.tree.flatten(batch if isinstance(batch, tuple) else (batch,))
        if not self.opening or self._first is None or structure != self._first.structure:
            return None
        if any(isinstance(leaf, np.ma.MaskedArray) for leaf in leaves):
            return None
        leaves = list(map(np.asarray, leaves))
        same = all(
            leaf.dtype == like.dtype and leaf.shape == leaves[0].shape[:1] + like.shape[1:]
            for leaf, like in zip(leaves, self.opening)
        )
        return leaves if same and leaves[0].ndim else None

    def _checked(self, batch: Any, label: str) -> Leaves:
        dataset = read_data(batch, label)
        first = self._first = self._first or dataset
        if (dataset.structure, dataset.shapes(None)) != (first.structure, first.shapes(None)):
            found, expected = (
                data.structure.unflatten(data.shapes(None)) for data in (dataset, first)
            )
            raise ValueError(
                f"Rows of {label} are {found}, but those of the first are {expected}. Give every"
                " batch the same structure, shapes and dtypes."
            )
        return [np.asarray(leaf, like.dtype) for leaf, like in zip(dataset.leaves, first.leaves)]


def _mapped(spool: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
    with spool:
        spool.flush()
        return np.memmap(spool, like.dtype, "r", shape=like.shape)


def _used_up(budget: str) -> ValueError:
    return ValueError(
        f"data is an iterator, which can be read only once, but {budget} needs a second pass."
        " Give an object that can be iterated again, such as a data loader."
    )


class LoaderReader:
    """Joins a loader's batches into blocks, starting a new pass for each epoch."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._batches: Iterator[Leaves] = iter(())
        self._left_over: list[Leaves] = []
        self._position = (0, -1)

    def __call__(self, request: Request) -> Block:
        if self._position != (request.epoch, request.start):
            self._batches, self._left_over = self._loader.batches(), []
            for skipped in range(0, request.start, request.size):
                self._take(min(request.size, request.start - skipped))
        rows = min(request.size, self._loader.dataset.rows - request.start)
        block, self._position = self._take(rows), (request.epoch, request.start + rows)
        for name, values in zip(self._loader.dataset.names, block):
            check_cast(name, values)
        return Block(block, None)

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

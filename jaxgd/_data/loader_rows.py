"""A loader's batches in blocks, which the host reads and hands to a compiled program.

A loader is the user's code, which may use JAX or fork. So it runs on the caller's thread, between
programs, and never inside one.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, NoReturn

import jax
import numpy as np

from jaxgd._data import plan
from jaxgd._data.arrays import check_cast
from jaxgd._data.buffers import empty_aligned
from jaxgd._data.loader import Loader, Shapes
from jaxgd._data.rows import Batching
from jaxgd._data.spool import Spool
from jaxgd._trees import Leaves


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LoaderBatching(Batching):
    """An epoch as a loader cuts it. `size` is that of its largest batch."""

    count: int = 1

    @property
    def steps(self) -> int:
        return self.count

    @property
    def hot_steps(self) -> int:
        return self.count

    @property
    def last_size(self) -> int:
        return self.size


class Stack(NamedTuple):
    """Consecutive batches of one shape, along a new first axis of fixed length."""

    leaves: Leaves
    shapes: Shapes  # of one batch
    filled: int


class LoaderRows:
    """Not a pytree, since no program may take it."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self.count = loader, loader.dataset.rows
        self.block = plan.loader_block(loader.batch_size * loader.dataset.row_bytes, loader.count)
        self.close()

    def close(self) -> None:
        """Gives up the open epoch's pass, and with it any workers."""
        self._position: tuple[int, int] | None = None  # the epoch, and the batches taken from it
        self._rest: Iterator[Leaves] = iter(())
        self._is_open = False  # `_rest` still reads from the loader

    def to_train(self, epoch: int, start: int, stop: int, steps: int) -> Iterator[Stack]:
        """Batches `start` to `stop` of an epoch of `steps`. Each epoch is one pass."""
        if self._position != (epoch, start):
            self._rest, self._is_open = itertools.islice(self._loader, start, None), True
        self._position = None  # in case the loader fails
        yield from self._stacked(itertools.islice(self._rest, stop - start), start)
        self._position = (epoch, stop)
        if stop == steps:
            collections.deque(self._rest, 0)  # a pass checks its length at its end
            self.close()

    def to_measure(self) -> Iterator[Stack]:
        """A pass of its own."""
        if self._is_open:  # many loaders reshuffle or rewind an open pass when another begins
            self._rest, self._is_open = iter(Spool(self._rest)), False
        return self._stacked(self._loader, 0)

    def _stacked(self, batches: Iterable[Leaves], start: int) -> Iterator[Stack]:
        # Stacks end at multiples of `block`, where the epoch's sums are carried over.
        def kind(numbered: tuple[int, Leaves]) -> tuple[int, Shapes]:
            return numbered[0] // self.block, tuple([leaf.shape for leaf in numbered[1]])

        names = self._loader.dataset.names
        for (_, shapes), run in itertools.groupby(enumerate(batches, start), kind):
            stacked = [
                empty_aligned((self.block, *shape), dtype)
                for shape, dtype in zip(shapes, self._loader.dtypes)
            ]
            filled = 0
            for _, batch in run:  # copied at once, since a loader may reuse its buffers
                for stack, leaf in zip(stacked, batch):
                    stack[filled] = leaf
                filled += 1
            yield Stack([_cast(*pair, filled) for pair in zip(names, stacked)], shapes, filled)

    def _not_in_a_program(self, *arguments: object) -> NoReturn:
        raise TypeError("A loader cannot be read here. Give the data as arrays.")

    slice = batches = as_batch = _not_in_a_program


def _cast(name: str, stack: np.ndarray, filled: int) -> np.ndarray:
    dtype = jax.dtypes.canonicalize_dtype(stack.dtype)
    if dtype == stack.dtype:
        return stack
    check_cast(name, stack[:filled].reshape(filled * stack.shape[1], *stack.shape[2:]))
    cast = empty_aligned(stack.shape, dtype)
    cast[:filled] = stack[:filled]
    return cast

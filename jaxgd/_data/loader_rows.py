"""A loader's batches in blocks, which the host reads and hands to a compiled program.

A loader is the user's code, which may use JAX or fork. So it runs on the caller's thread, between
programs, and never inside one. On several hosts each process reads all of it, and places its own
devices' share of each batch.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, NoReturn

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from jaxgd._backend import Scalar, row_of
from jaxgd._data import plan
from jaxgd._data.arrays import check_cast
from jaxgd._data.batching import Batching
from jaxgd._data.buffers import empty_aligned
from jaxgd._data.loader import Loader, Shapes
from jaxgd._data.placement import Placement
from jaxgd._data.processes import refuse_differing
from jaxgd._data.rows import Resident
from jaxgd._data.spool import Spool
from jaxgd._trees import Leaves, pytree, static

_ON_HOST = Placement("cpu")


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


@pytree
class PlacedStack:
    """A stack as a program takes it. On a mesh each batch is padded to equal shares."""

    padded: Leaves
    size: int = static()  # of a batch
    mesh: Mesh | None = static()

    @property
    def leaves(self) -> Leaves:
        if self.mesh is None:
            return self.padded
        # XLA pads an uneven division in the same way, so no row moves.
        shares = NamedSharding(self.mesh, PartitionSpec(None, self.mesh.axis_names))
        return [jax.lax.with_sharding_constraint(x[:, : self.size], shares) for x in self.padded]

    def batch(self, number: Scalar) -> Resident:
        return Resident([row_of(leaf, number) for leaf in self.leaves], self.mesh)


class LoaderRows:
    """Not a pytree, since no program may take it."""

    def __init__(self, loader: Loader, placement: Placement = _ON_HOST) -> None:
        self._loader, self.count, self.placement = loader, loader.dataset.rows, placement
        outline = [loader.count, self.count], *itertools.chain(*loader.shapes), *loader.opening
        self._refuse_differing(outline)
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

    def placed(self, stack: Stack) -> PlacedStack:
        leaves, mesh = stack.leaves, self.placement.mesh
        if mesh is not None:
            leaves = [self.placement.put_shares(leaf, 1) for leaf in leaves]
        return PlacedStack(leaves, stack.shapes[0][0], mesh)

    def _refuse_differing(self, arrays: Iterable[ArrayLike]) -> None:
        what = f"the batches that they get from the loader of {self._loader.dataset.names[0]}"
        refuse_differing(self.placement.mesh, arrays, what)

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
            for number, batch in run:  # copied at once, since a loader may reuse its buffers
                if number == 0:  # a pass that is shuffled in another way shows at once
                    self._refuse_differing(batch)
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

"""Data as the compiled loop sees it: rows that can be read in order or in an epoch's order."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgd._backend import Array, is_key
from jaxgd._data import devices
from jaxgd._data.shuffle import shuffled
from jaxgd._staging.cache import compiled
from jaxgd._staging.gathering import rows_at
from jaxgd._trees import Leaves, Tree, pytree, static, zeros_like

# Bytes. Such rows are read at full speed one at a time, so gathering ahead only adds a copy.
WIDE_ROW = 2048


class Rows(Protocol):
    @property
    def count(self) -> int: ...

    def slice(self, start: jax.Array | int, size: int) -> Leaves:
        """`size` rows in stored order."""

    def batches(
        self, seed: Array | None, epoch: jax.Array, start: jax.Array, number: int, size: int
    ) -> Leaves:
        """`number` batches from position `start` of an epoch; no seed means stored order.

        Each is opaque until `as_batch`. Positions past the end hold rows that are never used.
        """

    def as_batch(self, leaves: Leaves) -> "Resident":
        """One of those batches, as rows of its own."""


@pytree
class Resident:
    """Rows held on the device. With no leaves, the one empty row of a loss that has no data."""

    leaves: Leaves
    mesh: Mesh | None = static(default=None)

    @property
    def count(self) -> int:
        return self.leaves[0].shape[0] if self.leaves else 1

    def slice(self, start: jax.Array | int, size: int) -> Leaves:
        cut = lambda leaf: jax.lax.dynamic_slice_in_dim(
            leaf, start, size, allow_negative_indices=False
        )
        return [self._spread(leaf if size == self.count else cut(leaf)) for leaf in self.leaves]

    def batches(
        self, seed: Array | None, epoch: jax.Array, start: jax.Array, number: int, size: int
    ) -> Leaves:
        offsets = jnp.arange(number * size, dtype=jnp.int32)
        positions = start + jnp.minimum(offsets, self.count - 1 - start)
        chosen = positions if seed is None else shuffled(seed, epoch, positions, self.count)
        chosen = chosen.reshape(number, size)
        return [chosen] if self._is_wide else self._whole(self._take(chosen))

    def as_batch(self, leaves: Leaves) -> "Resident":
        return Resident(self._whole(self._take(leaves[0]) if self._is_wide else leaves), self.mesh)

    @property
    def _is_wide(self) -> bool:
        return sum(x.size * x.dtype.itemsize for x in self.leaves) >= WIDE_ROW * self.count

    def _whole(self, leaves: Leaves) -> Leaves:
        # Whole on every device until the loss takes its share, or XLA would exchange rows.
        return [self._spread(leaf, split=False) for leaf in leaves]

    def sample(self, size: int) -> "Resident":
        """A fixed random subset: one row from each of `size` equal stretches."""
        edges = np.linspace(0, self.count, size + 1).astype(np.int32)
        chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:], dtype=np.int32)
        if all(map(_is_in_host_memory, self.leaves)):
            return Resident([np.asarray(leaf)[chosen] for leaf in self.leaves])
        return Resident(compiled(Resident._take)(self, chosen), self.mesh)

    def _take(self, chosen: Array) -> Leaves:
        return [rows_at(leaf, chosen) for leaf in self.leaves]

    def _spread(self, array: jax.Array, split: bool = True) -> jax.Array:
        if self.mesh is None:
            return array
        spec = PartitionSpec(self.mesh.axis_names if split else None)
        return jax.lax.with_sharding_constraint(array, NamedSharding(self.mesh, spec))


def _is_in_host_memory(leaf: jax.Array) -> bool:
    is_concrete = not isinstance(leaf, jax.core.Tracer) and not is_key(leaf)
    return is_concrete and devices.is_on_host(leaf)


def even_share(rows: int, most: int) -> int:
    """Rows for a chunk; if possible with none left over, which would take a second compile."""
    fewest = -(-rows // most)
    even = (rows // count for count in range(fewest, 2 * fewest) if rows % count == 0)
    return next(even, -(-rows // fewest))


@dataclasses.dataclass(frozen=True)
class Chunking:
    """How a mean over many rows is split. `size` None: it must not be."""

    size: int | None = None
    together: int = 1  # chunks issued at once, which XLA's CPU runtime spreads over the cores

    def merged(self, rows: int) -> "Chunking":
        """One chunk at a time."""
        if self.size is None or self.together == 1:
            return self
        return Chunking(even_share(rows, self.size * self.together))

    def for_gradients(self) -> "Chunking":
        return self

    def sizes(self, rows: int) -> set[int]:
        """The row counts that `average` will ask for."""
        if self.size is None or rows <= self.size * self.together:
            return {rows}
        return {self.size, rows % (self.size * self.together)} - {0}


@dataclasses.dataclass(frozen=True)
class InBatches(Chunking):
    """For a mini-batch loss that may couple its rows: it meets only batches, in stored order."""

    size: int = 1
    group: int = 1  # batches read at once
    vectorized: bool = False  # and evaluated at once, which not every loss allows
    gradients_vectorized: bool = False  # which holds one for each batch
    drop_last: bool = False

    def for_gradients(self) -> Chunking:
        return dataclasses.replace(self, vectorized=self.vectorized and self.gradients_vectorized)

    def sizes(self, rows: int) -> set[int]:
        short = rows % self.size if rows < self.size or not self.drop_last else 0
        return {min(self.size, rows), short} - {0}


def average(function: Callable[[Leaves, Tree], Tree], rows: Rows, chunking: Chunking) -> Tree:
    """The row-weighted mean of `function(chunk, index of its first row)` over all rows."""
    size, count = chunking.size, rows.count
    if size is None or count <= size * chunking.together:
        return function(rows.slice(0, count), 0)
    if isinstance(chunking, InBatches):
        return _average_of_batches(function, rows, chunking)
    trips, left_over = divmod(count, size * chunking.together)

    @functools.partial(jax.jit, static_argnums=1)  # so that each size is traced once
    def share(start: jax.Array, size: int) -> Tree:
        mean = function(rows.slice(start, size), start)
        return jax.tree.map(lambda leaf: leaf * (size / count), mean)

    def trip(number: jax.Array) -> Tree:
        first = number * chunking.together
        return _add(*(share((first + k) * size, size) for k in range(chunking.together)))

    mean = compensated_sum(trip, trips)
    return _add(mean, share(jnp.int32(count - left_over), left_over)) if left_over else mean


def _average_of_batches(
    function: Callable[[Leaves, Tree], Tree], rows: Rows, batches: InBatches
) -> Tree:
    size, (whole, short) = batches.size, divmod(rows.count, batches.size)
    count, trips = rows.count - short * batches.drop_last, -(-whole // batches.group)
    group = -(-whole // trips)

    @jax.jit  # so that it is traced once
    def trip(number: jax.Array) -> Tree:
        # The last group overlaps the one before it, which spares it a compile of its own.
        first = jnp.minimum(number * group, whole - group)
        numbers, block = (
            first + jax.lax.iota(jnp.int32, group),
            rows.slice(first * size, group * size),
        )
        if group == 1:
            return jax.tree.map(lambda leaf: leaf * (size / count), function(block, first * size))

        def share(batch: Leaves, at: jax.Array) -> Tree:
            counted = lambda leaf: jnp.where(at >= number * group, leaf * (size / count), 0)
            return jax.tree.map(counted, function(batch, at * size))

        stacked = [leaf.reshape(group, size, *leaf.shape[1:]) for leaf in block], numbers
        if batches.vectorized:
            shares = jax.vmap(share)(*stacked)
        else:
            shares = jax.lax.map(lambda pair: share(*pair), stacked)
        return jax.tree.map(lambda leaf: leaf.sum(0), shares)

    mean = compensated_sum(trip, trips)
    if count == whole * size:
        return mean
    last = function(rows.slice(whole * size, short), whole * size)
    return _add(mean, jax.tree.map(lambda leaf: leaf * (short / count), last))


def _add(*trees: Tree) -> Tree:
    return jax.tree.map(lambda first, *rest: sum(rest, first), *trees)


def compensated_sum(term: Callable[[jax.Array], Tree], count: jax.Array | int) -> Tree:
    """Kahan's sum: over thousands of chunks a plain one would drown the verdict in rounding."""
    if isinstance(count, int) and count == 1:
        return term(jnp.int32(0))

    def add_next(number: jax.Array, carry: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        running, lost = carry
        added = _add(lost, term(number))
        grown = _add(running, added)
        lost = jax.tree.map(lambda t, new, old: t - (new - old), added, grown, running)
        return grown, jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), lost)

    nothing = zeros_like(jax.eval_shape(term, jnp.int32(0)))
    return _add(*jax.lax.fori_loop(jnp.int32(0), jnp.int32(count), add_next, (nothing, nothing)))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Batching:
    """How an epoch is cut into steps. The three modes differ in nothing else."""

    rows: int
    size: int
    shuffle: bool = True
    drop_last: bool = False
    block: int = 1  # batches gathered at once, which hides the latency of reading random rows
    last_apart: bool = False  # even if its batch is not short

    @property
    def is_full(self) -> bool:
        return self.size == self.rows

    @property
    def steps(self) -> int:
        return self.rows // self.size if self.drop_last else -(-self.rows // self.size)

    @property
    def summed_together(self) -> int:
        """Steps whose losses are added up apart: whole blocks, and about the root of an epoch."""
        return self.block * max(1, math.isqrt(self.steps) // self.block)

    @property
    def hot_steps(self) -> int:
        """The steps of the hot loop: all of them, unless the last is compiled apart."""
        return self.steps - (self.last_apart or self.last_size < self.size)

    @property
    def last_size(self) -> int:
        return min(self.size, self.rows - (self.steps - 1) * self.size)

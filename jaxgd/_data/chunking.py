"""A mean over many rows, taken a chunk at a time."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgd._data.rows import Rows
from jaxgd._trees import Leaves, Tree, zeros_like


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

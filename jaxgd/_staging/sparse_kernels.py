"""Products with chosen rows of a CSR matrix, in time and memory that follow those rows' entries.

XLA has no ragged arrays, so each kernel is a loop of unknown length. There are two of each:

- By pieces, for a GPU: rows are cut into pieces of one length, and a trip gathers a group.
- By entries, for a CPU: nested scalar loops, as in C. XLA makes one kernel there of a loop that
  touches few bytes a trip and has no scatter. On a GPU each trip would be a launch.

The kernels take a vector of rows, and a table with two axes.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxgd._backend import Array, row_of, with_row
from jaxgd._staging.gathering import take
from jaxgd._trees import pytree, static

PIECE = 8  # entries; longer pieces are more padding, and shorter ones more index arithmetic
_LARGEST_GROUP = 2**20  # elements gathered in one trip, which bounds the memory
_COMPARED_UP_TO = 64  # rows; among so few, comparing with all beats a binary search
_CACHE_LINE = 16  # entries
_CACHED = 2**17  # entries; a prefetch helps a batch that fits, of a matrix that does not
_UNROLLED = 4  # entries a trip, whose reads of a one-column table then overlap


class RowLengths(NamedTuple):
    """Of a whole matrix. Rounded up, so that like matrices share a program."""

    mean: int
    deviation: int
    longest: int


@pytree
class Operands:
    """Rows of a CSR matrix. Its arrays go on for at least `PIECE` past the last entry."""

    values: jax.Array
    columns: jax.Array
    starts: jax.Array  # one for each row, in any shape
    lengths: jax.Array
    typical: RowLengths = static()


def entry_count(rows: Operands) -> jax.Array:
    """The capacity that `entries` needs: each row takes a whole number of pieces."""
    return _piece_counts(rows).sum(dtype=jnp.int32) * PIECE


def usual_capacity(count: int, typical: RowLengths) -> int:
    """An `entry_count` that `count` random rows seldom pass: two deviations above its mean."""
    usual = count * (typical.mean + PIECE / 2) + 2 * math.sqrt(count) * typical.deviation
    return PIECE * max(1, min(math.ceil(usual / PIECE), count * -(-typical.longest // PIECE)))


def entries(rows: Operands, capacity: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Columns, values and flat row numbers. Padding is a zero at a place that the rows use."""
    columns, values, row = _pieces(rows, 0, -(-capacity // PIECE))
    return columns.ravel()[:capacity], values.ravel()[:capacity], row.repeat(PIECE)[:capacity]


def product_by_pieces(rows: Operands, table: jax.Array, dtype: DTypeLike) -> jax.Array:
    size, trips = _groups(rows, table)

    def add_group(number: jax.Array, sums: jax.Array) -> jax.Array:
        columns, values, row = _pieces(rows, number * size, size)
        terms = values.astype(dtype)[..., None] * take(table, columns).astype(dtype)
        return sums.at[row].add(terms.sum(1), indices_are_sorted=True, wrap_negative_indices=False)

    nothing = jnp.zeros((len(rows.starts), table.shape[1]), dtype)
    return lax.fori_loop(np.int32(0), trips, add_group, nothing)


def add_transposed_by_pieces(rows: Operands, table: jax.Array, factors: jax.Array) -> jax.Array:
    size, trips = _groups(rows, table)

    def add_group(number: jax.Array, table: jax.Array) -> jax.Array:
        columns, values, row = _pieces(rows, number * size, size)
        terms = _times(values[..., None], take(factors, row)[:, None], table.dtype)
        return table.at[columns].add(terms, wrap_negative_indices=False)

    return lax.fori_loop(np.int32(0), trips, add_group, table)


def product_by_entries(rows: Operands, table: jax.Array, dtype: DTypeLike) -> jax.Array:
    count, stride = len(rows.starts), _UNROLLED if table.shape[1] == 1 else 1
    lengths = rows.lengths
    if count * rows.typical.mean <= _CACHED < len(rows.values):
        lengths += _zero_after_reading(rows)

    def term(at: Array) -> Array:
        picked = row_of(table, row_of(rows.columns, at))
        return row_of(rows.values, at).astype(dtype) * picked.astype(dtype)

    def fill_row(row: jax.Array, sums: Array) -> Array:
        start = row_of(rows.starts, row)
        end = start + row_of(lengths, row)

        def add_next(carry: tuple[Array, jax.Array]) -> tuple[Array, jax.Array]:
            at, total = carry
            later = (jnp.where(at + k < end, term(at + k), 0) for k in range(1, stride))
            return at + stride, total + sum(later, term(at))

        begun = start, jnp.zeros(table.shape[1], dtype)
        return with_row(sums, row, lax.while_loop(lambda c: c[0] < end, add_next, begun)[1])

    nothing = jnp.zeros((count, table.shape[1]), dtype)
    return lax.fori_loop(np.int32(0), np.int32(count), fill_row, nothing)


def add_transposed_by_entries(rows: Operands, table: jax.Array, factors: jax.Array) -> jax.Array:
    def add_row(row: jax.Array, table: jax.Array) -> jax.Array:
        start, factor = row_of(rows.starts, row), row_of(factors, row)

        def add_entry(at: jax.Array, table: Array) -> Array:
            column = row_of(rows.columns, at)
            term = _times(row_of(rows.values, at), factor, table.dtype)
            return with_row(table, column, row_of(table, column) + term)

        return lax.fori_loop(start, start + row_of(rows.lengths, row), add_entry, table)

    return lax.fori_loop(np.int32(0), np.int32(len(rows.starts)), add_row, table)


def cast(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    """As a cotangent is cast: to a real type, by its real part."""
    return (array if jnp.issubdtype(dtype, jnp.complexfloating) else array.real).astype(dtype)


def _times(values: Array, factors: Array, dtype: DTypeLike) -> jax.Array:
    common = jnp.promote_types(values.dtype, factors.dtype)
    return cast(jnp.asarray(values, common) * jnp.asarray(factors, common), dtype)


def _zero_after_reading(rows: Operands) -> jax.Array:
    """A prefetch: it reads one entry from each of the rows' cache lines, so that the waits overlap.

    No column is negative, but XLA does not know that, and so keeps the reads.
    """

    def read_row(row: jax.Array, least: jax.Array) -> jax.Array:
        start = row_of(rows.starts, row)
        end = start + row_of(rows.lengths, row)

        def read_line(line: jax.Array, least: jax.Array) -> jax.Array:
            at = line * _CACHE_LINE
            is_zero = row_of(rows.values, at) == jnp.zeros((), rows.values.dtype)
            return jnp.minimum(least, row_of(rows.columns, at) + is_zero.astype(jnp.int32))

        first, last = (lax.div(at, np.int32(_CACHE_LINE)) for at in (start, end))
        return lax.fori_loop(first, last + 1, read_line, least)

    return lax.fori_loop(np.int32(0), np.int32(len(rows.starts)), read_row, jnp.int32(0))


def _piece_counts(rows: Operands) -> jax.Array:
    return lax.div(rows.lengths.ravel() + (PIECE - 1), np.int32(PIECE))


def _groups(rows: Operands, table: jax.Array) -> tuple[int, jax.Array]:
    """The pieces in a group, and the number of groups."""
    capacity = min(usual_capacity(len(rows.starts), rows.typical), _LARGEST_GROUP // table.shape[1])
    size = max(1, capacity // PIECE)
    return size, (_piece_counts(rows).sum(dtype=jnp.int32) + size - 1) // size


def _pieces(
    rows: Operands, first: jax.Array | int, count: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The columns and values of `count` pieces from the `first`, and the row of each."""
    counts = _piece_counts(rows)
    ends = counts.cumsum(dtype=jnp.int32)
    wanted = first + lax.iota(jnp.int32, count)
    numbers = jnp.minimum(wanted, ends[-1] - 1)
    method = "compare_all" if len(ends) <= _COMPARED_UP_TO else "scan_unrolled"
    row = jnp.searchsorted(ends, numbers, side="right", method=method)
    offsets = jnp.maximum(numbers - take(ends - counts, row), 0) * PIECE
    left = jnp.where(wanted < ends[-1], take(rows.lengths.ravel(), row) - offsets, 0)
    is_stored = lax.iota(jnp.int32, PIECE)[None] < left[:, None]

    def cut(array: jax.Array) -> jax.Array:
        piece = lambda at: lax.dynamic_slice_in_dim(array, at, PIECE, allow_negative_indices=False)
        return jax.vmap(piece)(take(rows.starts.ravel(), row) + offsets)

    columns, values = cut(rows.columns), cut(rows.values)
    columns = jnp.where(is_stored, columns, columns[:, :1])
    return columns, jnp.where(is_stored, values, jnp.zeros_like(values)), row

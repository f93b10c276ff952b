"""A table's gradient as a sum of parts, one for each lookup, and none as large as the table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._data.shuffle import mix
from jaxgd._staging import sparse_kernels
from jaxgd._staging.gathering import take
from jaxgd._staging.sparse_kernels import Operands
from jaxgd._staging.sparse_product import add_transposed

DROPPING: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
_BUCKETS_PER_ID = 16  # so few ids collide that a second round nearly always settles them
_COMPARED_UP_TO = 2048  # ids; comparing all pairs is then one short kernel
_CAPACITY_GROWTH = 8  # from one compiled size of a ragged batch to the next


class Part(NamedTuple):
    """`rows` at some ids, of which one past the table's end is no row; or `X.T @ rows`."""

    place: jax.Array | Operands
    rows: jax.Array


def added(table: jax.Array, parts: Sequence[Part]) -> jax.Array:
    for place, rows in parts:
        if isinstance(place, Operands):
            table = add_transposed(table, place, rows)
        else:
            table = jnp.asarray(table).at[place].add(rows, **DROPPING)
    return table


def is_ragged(parts: Sequence[Part]) -> bool:
    return any(isinstance(part.place, Operands) for part in parts)


def size_class(parts: Sequence[Part]) -> tuple[jax.Array, int]:
    """The least class whose capacity holds the entries of every ragged part, and how many exist."""
    ragged = [part.place for part in parts if isinstance(part.place, Operands)]
    classes, needed = 1, jnp.int32(0)
    while unsure := [x for x in ragged if _capacity(x, classes - 1) < _most_entries(x)]:
        overflows = [sparse_kernels.entry_count(x) > _capacity(x, classes - 1) for x in unsure]
        classes, needed = classes + 1, needed + jnp.stack(overflows).any().astype(jnp.int32)
    return needed, classes


def _most_entries(rows: Operands) -> int:
    return rows.starts.size * max(rows.typical.longest, sparse_kernels.PIECE)


def _capacity(rows: Operands, size_class: int) -> int:
    usual = sparse_kernels.usual_capacity(rows.starts.size, rows.typical)
    return min(usual * _CAPACITY_GROWTH**size_class, _most_entries(rows))


def merged(
    parts: Sequence[Part], length: int, platform: str, size_class: int = 0
) -> tuple[jax.Array, jax.Array]:
    """Ids and rows, with each id once. The places of repeats hold no row, and a zero gradient."""
    ids, rows = map(jnp.concat, zip(*(_by_id(part, length, size_class) for part in parts)))
    one_place = _one_place_by_hashing if platform == "cpu" else _first_place
    owner = jnp.where(ids < length, one_place(ids), len(ids))
    is_owner = owner == jnp.arange(len(ids), dtype=jnp.int32)
    return jnp.where(is_owner, ids, length), jnp.zeros_like(rows).at[owner].add(rows, **DROPPING)


def _by_id(part: Part, length: int, size_class: int) -> tuple[jax.Array, jax.Array]:
    if not isinstance(part.place, Operands):
        return part.place, part.rows
    columns, values, row = sparse_kernels.entries(part.place, _capacity(part.place, size_class))
    weights = values.astype(part.rows.dtype).reshape(-1, *[1] * (part.rows.ndim - 1))
    return jnp.where(values == 0, length, columns), weights * take(part.rows, row)


def _first_place(ids: jax.Array) -> jax.Array:
    """For each id, the first place that holds it. A GPU would wait for the host in any loop."""
    if len(ids) <= _COMPARED_UP_TO:
        return (ids[:, None] == ids[None]).argmax(1).astype(jnp.int32)
    order = jnp.argsort(ids).astype(jnp.int32)
    return order[jnp.searchsorted(ids[order], ids, method="scan_unrolled")]


def _one_place_by_hashing(ids: jax.Array) -> jax.Array:
    """For each id, the same one of the places that hold it. Hashing is far quicker than sorting."""
    count, buckets = len(ids), 1 << (_BUCKETS_PER_ID * len(ids) - 1).bit_length()
    places = jnp.arange(count, dtype=jnp.int32)

    def claim(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        owner, salt = carry
        bucket = (mix(ids.astype(jnp.uint32) + salt) & np.uint32(buckets - 1)).astype(jnp.int32)
        claims = jnp.where(owner < 0, bucket, buckets)
        winners = jnp.zeros(buckets, jnp.int32).at[claims].set(places, **DROPPING)
        winner = take(winners, bucket)
        is_won = (owner < 0) & (take(ids, winner) == ids)
        return jnp.where(is_won, winner, owner), salt + np.uint32(0x9E3779B9)

    start = jnp.full(count, -1, jnp.int32), jnp.uint32(0)
    return jax.lax.while_loop(lambda carry: carry[0].min() < 0, claim, start)[0]

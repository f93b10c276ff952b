"""Large leaves that a batch only looks rows up in: their gradient, and the rows to update."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._data import plan
from jaxgd._data.shuffle import mix
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import ONE_ROW, Context, Loss, Objective, Outputs
from jaxgd._staging import lookups
from jaxgd._trees import Leaves, Tree

_BUCKETS_PER_ID = 16  # so few ids collide that a second round nearly always settles them


def looked_up(objective: Objective, leaves: int) -> frozenset[int]:
    """The leaves that the loss looks rows up in, whatever else it does with them."""
    return frozenset().union(
        *(lookups.uses_of(t, leaves).tables for t in objective.losses.values())
    )


def worth_updating_by_rows(losses: list[Loss], params: Leaves, limits: Limits) -> frozenset[int]:
    """`losses` has the shapes of each batch that a step can see."""
    objective, found = losses[0].objective, frozenset(range(len(params)))
    # A penalty or a projection acts on every row, and a hand-derived gradient has them all.
    if objective.gradients or limits.l1 is not None or limits.prox is not None:
        return frozenset()
    for count in (loss.rows.count for loss in losses):
        if objective.chunking.sizes(count) != {count}:
            return frozenset()
        uses = _uses(objective, count, len(params))
        times = count if objective.per_example else 1
        found = frozenset(
            at
            for at in found & uses.tables - uses.whole
            if plan.updates_by_rows(params[at].shape, times * uses.rows(at))
        )
    return found


def _uses(objective: Objective, count: int, leaves: int) -> lookups.Uses:
    return lookups.uses_of(objective.losses[ONE_ROW if objective.per_example else count], leaves)


class RowGradient(NamedTuple):
    """A table's gradient as the sum of `rows` at `ids`. An id past the table's end is no row."""

    ids: jax.Array
    rows: jax.Array


def row_gradient(loss: Loss, params: Leaves, tables: Sequence[int]) -> tuple[Outputs, Leaves]:
    """As `loss.outputs_and_gradient`, but with a `RowGradient` for each of `tables`."""
    objective, count = loss.objective, loss.rows.count
    found = [x for x in _uses(objective, count, len(params)).lookups if x.table in tables]
    each_row = (count,) if objective.per_example else ()
    offsets = [
        jnp.zeros((*each_row, rows, *params[at].shape[1:]), params[at].dtype) for at, rows in found
    ]

    def value(dense: Leaves, offsets: Leaves) -> tuple[jax.Array, tuple[Outputs, Leaves]]:
        whole = [table if leaf is None else leaf for leaf, table in zip(dense, params)]

        def call(traced: Tree, data: Leaves, context: Context, offsets: Leaves) -> Tree:
            return lookups.with_offsets(traced, tables, offsets, whole, data, context)

        outputs, ids = objective.mean_of(call, loss.rows.slice(0, count), loss.context, offsets)
        return outputs.value, (outputs, ids)

    dense = [None if at in tables else leaf for at, leaf in enumerate(params)]
    (dense, offsets), (outputs, ids) = jax.grad(value, (0, 1), has_aux=True)(dense, offsets)
    gradient: Leaves = jax.tree.map(jnp.conj, dense)
    for at in tables:
        own = [number for number, lookup in enumerate(found) if lookup.table == at]
        rows = [offsets[number].reshape(-1, *params[at].shape[1:]) for number in own]
        own_ids = jnp.concat([ids[number].ravel() for number in own])
        gradient[at] = RowGradient(own_ids, jnp.conj(jnp.concat(rows)))
    return outputs, gradient


def merged(gradient: RowGradient, length: int) -> RowGradient:
    """With each id once. The places of its repeats hold no row, and a gradient of zero."""
    ids, places = gradient.ids, jnp.arange(len(gradient.ids), dtype=jnp.int32)
    owner = jnp.where(ids < length, _one_place_for_each(ids), len(ids))
    rows = _at(jnp.zeros_like(gradient.rows), owner).add(gradient.rows, **_DROPPING)
    return RowGradient(jnp.where(owner == places, ids, length), rows)


def _one_place_for_each(ids: jax.Array) -> jax.Array:
    """For each id, the same one of the places that hold it. Hashing is far quicker than sorting."""
    count, buckets = len(ids), 1 << (_BUCKETS_PER_ID * len(ids) - 1).bit_length()
    places = jnp.arange(count, dtype=jnp.int32)

    def claim(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        owner, salt = carry
        bucket = (mix(ids.astype(jnp.uint32) + salt) & np.uint32(buckets - 1)).astype(jnp.int32)
        claims = jnp.where(owner < 0, bucket, buckets)
        winners = _at(jnp.zeros(buckets, jnp.int32), claims).set(places, **_DROPPING)
        winner = _at(winners, bucket).get(**_IN_BOUNDS)
        is_won = (owner < 0) & (_at(ids, winner).get(**_IN_BOUNDS) == ids)
        return jnp.where(is_won, winner, owner), salt + np.uint32(0x9E3779B9)

    start = jnp.full(count, -1, jnp.int32), jnp.uint32(0)
    return jax.lax.while_loop(lambda carry: carry[0].min() < 0, claim, start)[0]


_DROPPING: dict[str, Tree] = {"mode": "drop", "wrap_negative_indices": False}
_IN_BOUNDS: dict[str, Tree] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _at(array: jax.Array, ids: jax.Array) -> Tree:
    return jnp.asarray(array).at[ids]


@dataclasses.dataclass(frozen=True)
class Selection:
    """The rows of each table that a step updates. Every other leaf is updated whole.

    `owners` says, for each of the leaves given, whose rows it has; by default, that of its place.
    """

    ids: dict[int, jax.Array]

    def take(self, leaves: Leaves, owners: Sequence[int | None] | None = None) -> Leaves:
        take = lambda leaf, ids: _at(leaf, ids).get(mode="clip", wrap_negative_indices=False)
        return [
            jax.lax.optimization_barrier(take(leaf, self.ids[at])) if at in self.ids else leaf
            for leaf, at in zip(leaves, owners or range(len(leaves)))
        ]

    def put(
        self, leaves: Leaves, new: Leaves, owners: Sequence[int | None] | None = None
    ) -> Leaves:
        return [
            _at(leaf, self.ids[at]).set(rows, **_DROPPING) if at in self.ids else rows
            for leaf, rows, at in zip(leaves, new, owners or range(len(leaves)))
        ]

    def add(self, table: jax.Array, at: int, rows: jax.Array) -> jax.Array:
        return _at(table, self.ids[at]).add(rows, **_DROPPING)

    def where_any(self, gradient: Leaves, params: Leaves) -> "Selection":
        """Without the rows whose gradient is zero."""
        used = lambda rows: (rows != 0).any(tuple(range(1, rows.ndim)))
        return Selection(
            {
                at: jnp.where(used(gradient[at]), ids, len(params[at]))
                for at, ids in self.ids.items()
            }
        )

    def summed(self, rows: jax.Array, at: int, params: Leaves) -> jax.Array:
        return merged(RowGradient(self.ids[at], rows), len(params[at])).rows

    def within(self, limits: Limits, params: Leaves) -> Limits:
        """The bounds on these rows."""
        if limits.lower is None or limits.upper is None:
            return limits

        def take(bounds: Leaves) -> Leaves:
            by_row = [
                b.ndim == x.ndim and b.shape[:1] == x.shape[:1] for b, x in zip(bounds, params)
            ]
            return self.take(bounds, [at if flag else None for at, flag in enumerate(by_row)])

        return dataclasses.replace(limits, lower=take(limits.lower), upper=take(limits.upper))

"""Takes a method's step on only the rows of its tables that a batch uses."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._methods.contract import Step, evaluate
from jaxgd._objective import row_gradient
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss, Outputs
from jaxgd._objective.row_gradient import DROPPING, Part
from jaxgd._objective.tables import gradient_in_parts
from jaxgd._staging.gathering import rows_at
from jaxgd._staging.row_updates import Owners
from jaxgd._trees import Leaves, l1_norm, norm


@dataclasses.dataclass(frozen=True)
class Selection:
    """The rows of each table that a step updates. Every other leaf is updated whole."""

    ids: dict[int, jax.Array]

    def take(self, leaves: Leaves, owners: Owners = ()) -> Leaves:
        """Without `owners`, the leaves are in the parameters' order."""

        def take(leaf: jax.Array, ids: jax.Array) -> jax.Array:
            rows = rows_at(leaf, jnp.minimum(ids, len(leaf) - 1))
            return jax.lax.optimization_barrier(rows)  # or XLA may copy the table to write to it

        return [
            take(leaf, self.ids[at]) if at in self.ids else leaf
            for leaf, at in zip(leaves, owners or range(len(leaves)))
        ]

    def put(self, leaves: Leaves, new: Leaves, owners: Owners = ()) -> Leaves:
        return [
            jnp.asarray(leaf).at[self.ids[at]].set(rows, **DROPPING) if at in self.ids else rows
            for leaf, rows, at in zip(leaves, new, owners or range(len(leaves)))
        ]

    def within(self, limits: Limits, params: Leaves) -> Limits:
        """The bounds on these rows."""
        if limits.lower is None or limits.upper is None:
            return limits

        def take(bounds: Leaves) -> Leaves:
            pairs = enumerate(zip(bounds, params))
            by_row = lambda bound, x: bound.ndim == x.ndim and bound.shape[:1] == x.shape[:1]
            return self.take(bounds, [at if by_row(*pair) else None for at, pair in pairs])

        return dataclasses.replace(limits, lower=take(limits.lower), upper=take(limits.upper))

    def with_gradient(self, gradient: Leaves, params: Leaves) -> "Selection":
        """Without the rows whose gradient is zero."""
        used = lambda at: (gradient[at] != 0).any(tuple(range(1, gradient[at].ndim)))
        ids = {at: jnp.where(used(at), ids, len(params[at])) for at, ids in self.ids.items()}
        return Selection(ids)


Update = Callable[[Leaves, Outputs, Leaves, Selection], Step]


def step_by_rows(
    update: Update,
    params: Leaves,
    loss: Loss,
    limits: Limits,
    tables: tuple[int, ...],
    additive: tuple[int, ...] = (),
) -> Step:
    """`update(params, outputs, gradient, selection)` has the gradient of the selected rows.

    An additive table's update is linear in its gradient alone. So it is shown as zeros, with a row
    for each row of each part, and what they become is added to the table.
    """
    if not tables:
        return update(params, *evaluate(loss, limits, params), Selection({}))
    platform = loss.objective.platform
    outputs, parts = gradient_in_parts(loss, params, tables)
    shown, gradient, merging = list(params), list(parts), sorted(set(tables) - set(additive))
    for at in additive:
        gradient[at] = jnp.concat([part.rows for part in parts[at]])
        shown[at] = jnp.zeros_like(gradient[at])

    def in_class(size_class: int) -> Step:
        ids, rows = {}, list(gradient)
        for at in merging:
            ids[at], rows[at] = row_gradient.merged(
                parts[at], len(params[at]), platform, size_class
            )
        return _with_norms(update(shown, outputs, rows, Selection(ids)), merging)

    needed, classes = row_gradient.size_class([part for at in merging for part in parts[at]])
    step = jax.lax.switch(needed, [functools.partial(in_class, n) for n in range(classes)])
    for at in additive:
        ends = np.cumsum([len(part.rows) for part in parts[at]])[:-1].tolist()
        moves = [Part(x.place, rows) for x, rows in zip(parts[at], jnp.split(step.move[at], ends))]
        step.params[at] = row_gradient.added(params[at], moves)
        # XLA drops these sums from every step but an epoch's last, where the loop reads them.
        step.gradient[at], step.move[at] = (
            _summed(x, params[at], platform) for x in (parts[at], moves)
        )
    return _with_norms(step, additive)


def _summed(parts: list[Part], table: jax.Array, platform: str) -> jax.Array:
    if row_gradient.is_ragged(parts):
        return row_gradient.added(jnp.zeros_like(table), parts)
    return row_gradient.merged(parts, len(table), platform)[1]


def _with_norms(step: Step, tables: Sequence[int]) -> Step:
    """In place of these tables' rows, whose number depends on the batch."""
    return step._replace(
        params=list(step.params),
        gradient=[norm([g]) if at in tables else g for at, g in enumerate(step.gradient)],
        move=[l1_norm([x]) if at in tables else x for at, x in enumerate(step.move)],
    )

"""Large leaves that a batch only looks rows up in: which they are, and their gradient."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxgd._data import plan
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import ONE_ROW, Context, Loss, Objective, Outputs
from jaxgd._objective.row_gradient import Part
from jaxgd._staging import lookups
from jaxgd._staging.sparse_kernels import Operands
from jaxgd._staging.traced import Traced
from jaxgd._trees import Leaves, Tree


def looked_up(objective: Objective, leaves: int) -> frozenset[int]:
    """The leaves that the loss looks rows up in, whatever else it does with them."""
    return frozenset().union(
        *(lookups.uses_of(t, leaves).tables for t in objective.losses.values())
    )


def worth_updating_by_rows(losses: list[Loss], params: Leaves, limits: Limits) -> frozenset[int]:
    """`losses` has the shapes of each batch that a step can see."""
    objective, found = losses[0].objective, frozenset(range(len(params)))
    # A penalty or a projection acts on every row, and a hand-derived gradient has them all.
    if objective.gradients or limits.l1 is not None or limits.prox is not None or limits.simplex:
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


def gradient_in_parts(loss: Loss, params: Leaves, tables: Sequence[int]) -> tuple[Outputs, Leaves]:
    """As `loss.outputs_and_gradient`, but with a list of parts for each of `tables`."""
    objective, count = loss.objective, loss.rows.count
    found = [x for x in _uses(objective, count, len(params)).lookups if x.table in tables]
    each_row = (count,) if objective.per_example else ()
    offsets = [
        jnp.zeros((*each_row, x.offsets, *params[x.table].shape[1:]), params[x.table].dtype)
        for x in found
    ]

    def value(dense: Leaves, offsets: Leaves) -> tuple[jax.Array, tuple[Outputs, Tree]]:
        whole = [table if leaf is None else leaf for leaf, table in zip(dense, params)]

        def call(traced: Traced, data: Leaves, context: Context, offsets: Leaves) -> Tree:
            return lookups.with_offsets(traced, tables, offsets, whole, data, context)

        outputs, *read = objective.mean_of(call, loss.rows.slice(0, count), loss.context, offsets)
        return outputs.value, (outputs, read)

    dense = [None if at in tables else leaf for at, leaf in enumerate(params)]
    slopes = functools.partial(jax.grad(value, (0, 1), has_aux=True), dense, offsets)
    (dense, offsets), (outputs, read) = objective.in_loop(slopes)
    gradient: Leaves = [[] if leaf is None else jnp.conj(leaf) for leaf in dense]
    for lookup, rows, place, entries in zip(found, offsets, *read):
        place = jax.tree.map(jnp.ravel, place)
        if lookup.typical is not None:
            (values, columns), (starts, lengths) = entries, place
            place = Operands(values, columns, starts, lengths, lookup.typical)
        rows = jnp.conj(rows).reshape(-1, *params[lookup.table].shape[1:])
        gradient[lookup.table].append(Part(place, rows))
    return outputs, gradient

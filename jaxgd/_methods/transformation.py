"""A user's optax transformation, or plain descent at a user's rate."""

import dataclasses
import functools
from typing import ClassVar

import jax
import numpy as np
import optax

from jaxgd._backend import Scalar, into, namespace
from jaxgd._methods.by_rows import Selection, step_by_rows
from jaxgd._methods.contract import Method, Step, Traits, in_each_step, projected_slope, updated
from jaxgd._methods.lazy import owners_of
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss, Outputs
from jaxgd._staging.cache import compiled
from jaxgd._staging.host import evaluate_on_host
from jaxgd._staging.row_updates import on_rows, prove
from jaxgd._staging.traced import Traced
from jaxgd._trees import Leaves, Tree, cast_like, nodes_where, norm, pytree, static

ANY_ROWS = 0
_ASIDE = 1e-4  # of an update's length: straying less from the gradient's line is rounding


@pytree
class Transformation(Method):
    """One that evaluates the loss itself, as a line search does, is traced for each batch size."""

    initial: Traced
    updates: dict[int, Traced]
    rates: Traced
    averaged: tuple[tuple[int, ...], ...] = static()  # the leaves of each schedule-free state
    tables: tuple[int, ...] = static(default=())
    additive: tuple[int, ...] = static(default=())  # tables whose repeated rows need no merging
    owners: tuple[int | None, ...] = static(default=())  # the leaf that each of the state's is for

    traits: ClassVar[Traits] = Traits(is_users=True)

    def init(self, params: Leaves, loss: Loss) -> Tree:
        state = evaluate_on_host(self.initial, params)
        if state is None:
            state = into(namespace(params), compiled(Traced.__call__)(self.initial, params))
        return cast_like(state, next(iter(self.updates.values())).outputs[1])

    def step(self, state: Tree, params: Leaves, loss: Loss, limits: Limits) -> Step:
        update = functools.partial(self.update, state, loss, limits)
        return step_by_rows(update, params, loss, limits, self.tables, self.additive)

    def update(
        self,
        state: Tree,
        loss: Loss,
        limits: Limits,
        params: Leaves,
        outputs: Outputs,
        gradient: Leaves,
        rows: Selection,
    ) -> Step:
        # XLA copies a weight matrix that it might update before the backward pass has read it.
        gradient, params = jax.lax.optimization_barrier((gradient, params))
        held, structure = jax.tree.flatten(state)
        before = jax.tree.unflatten(structure, rows.take(held, self.owners))
        here, limits, step = rows.take(params), rows.within(limits, params), loss.context.step
        # It is shown only the slope that is open to it, so that its fixed points are optima.
        inputs = (limits.slopes(here, gradient), before, here, outputs.value, step)
        if limits.prox is not None and limits.prox_penalty is None:
            inputs = (self._slope_under_projection(loss, limits, *inputs), *inputs[1:])
        if self.tables:
            updates, after = on_rows(self.updates[ANY_ROWS], *inputs)
        elif ANY_ROWS in self.updates:
            updates, after = self.updates[ANY_ROWS](*inputs)
        else:
            updates, after = self.updates[loss.rows.count](*inputs, loss, limits)
        held = rows.put(held, jax.tree.leaves(cast_like(after, state)), self.owners)
        after = jax.tree.unflatten(structure, held)
        rate = 0.0 if limits.prox_penalty is None else self.rate(after, step)
        moved, move = updated(here, updates, gradient, limits, rate)
        return Step(rows.put(params, moved), after, outputs, gradient, move)

    def _slope_under_projection(
        self,
        loss: Loss,
        limits: Limits,
        gradient: Leaves,
        state: Tree,
        params: Leaves,
        *rest: Scalar,
    ) -> Leaves:
        """The whole gradient for plain descent, whose projected steps are right as they are."""
        if ANY_ROWS not in self.updates:  # a line search, which sets the length itself
            return projected_slope(params, gradient, limits, 0.0)
        updates = self.updates[ANY_ROWS](gradient, state, params, *rest)[0]
        projected = lambda: projected_slope(params, gradient, limits, norm(updates))
        if any(leaf.dtype != np.int32 for leaf in jax.tree.leaves(state)):  # more than counts
            return projected()
        rate = norm(updates) / norm(gradient)
        aside = norm([update + rate * slope for update, slope in zip(updates, gradient)])
        return in_each_step(loss, aside > _ASIDE * norm(updates), projected, lambda: gradient)

    def by_rows(self, tables: frozenset[int], params: Tree, repeats: bool) -> "Transformation":
        """Updating by rows those of `tables` for which that provably changes nothing.

        With `repeats`, a row that a batch uses twice may be added to twice, which saves a merge.
        """
        if not tables or ANY_ROWS not in self.updates:
            return self
        update = self.updates[ANY_ROWS]
        owners = owners_of(update.outputs[1], params)
        proof = prove(update, len(jax.tree.leaves(params)), owners, tables)
        additive = tuple(sorted(proof.additive)) if repeats else ()
        return dataclasses.replace(
            self, tables=tuple(sorted(proof.tables)), additive=additive, owners=owners
        )

    def rate(self, state: Tree, step: Scalar) -> Scalar | None:
        return self.rates(step, state)

    def point(self, state: Tree, params: Leaves, limits: Limits) -> Leaves:
        """A schedule-free optimizer stands behind an average (Defazio and others, 2024)."""
        for node, places in zip(nodes_where(state, is_schedule_free), self.averaged):
            means = _schedule_free_point(node, [params[at] for at in places])
            by_place = dict(zip(places, into(namespace(params), means)))
            averaged = [by_place.get(at, leaf) for at, leaf in enumerate(params)]
            params = limits.feasible(cast_like(averaged, params))
        return params

    def reset(self, state: Tree, moved_to: Leaves | None) -> Tree:
        if moved_to is None:
            return state
        places = iter(self.averaged)

        def follow(node: Tree) -> Tree:
            if not is_schedule_free(node):
                return node
            old, structure = jax.tree.flatten(node.z)
            new = _regrouped([moved_to[at] for at in next(places)], old)
            return node._replace(z=jax.tree.unflatten(structure, cast_like(new, old)))

        return jax.tree.map(follow, state, is_leaf=is_schedule_free)


def is_schedule_free(node: Tree) -> bool:
    return isinstance(node, optax.contrib.ScheduleFreeState)


def _regrouped(leaves: Leaves, likes: Leaves) -> Leaves:
    """The same numbers in the shapes of `likes`, since `optax.flatten` keeps one vector."""
    if [leaf.shape for leaf in leaves] == [like.shape for like in likes]:
        return leaves
    xp, ends = namespace(leaves), np.cumsum([like.size for like in likes])
    parts = xp.split(xp.concat([leaf.ravel() for leaf in leaves]), ends[:-1].tolist())
    return [part.reshape(like.shape) for part, like in zip(parts, likes)]


@compiled
def _schedule_free_point(state: optax.contrib.ScheduleFreeState, params: Leaves) -> Leaves:
    leads = _regrouped(jax.tree.leaves(state.z), params)
    return optax.contrib.schedule_free_eval_params(state._replace(z=leads), params)

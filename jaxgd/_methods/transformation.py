"""A user's optax transformation, or plain descent at a user's rate."""

from typing import ClassVar

import jax
import numpy as np
import optax

from jaxgd._backend import Scalar, into, namespace
from jaxgd._methods.contract import Method, Step, Traits, evaluate, updated
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._staging.cache import compiled
from jaxgd._staging.host import evaluate_on_host
from jaxgd._staging.traced import Traced
from jaxgd._trees import Leaves, Tree, cast_like, nodes_where, pytree, static

ANY_ROWS = 0


@pytree
class Transformation(Method):
    """One that evaluates the loss itself, as a line search does, is traced for each batch size."""

    initial: Traced
    updates: dict[int, Traced]
    rates: Traced
    averaged: tuple[tuple[int, ...], ...] = static()  # the leaves of each schedule-free state

    traits: ClassVar[Traits] = Traits(is_users=True)

    def init(self, params: Leaves, loss: Loss) -> Tree:
        state = evaluate_on_host(self.initial, params)
        if state is None:
            state = into(namespace(params), compiled(Traced.__call__)(self.initial, params))
        return cast_like(state, next(iter(self.updates.values())).outputs[1])

    def step(self, state: Tree, params: Leaves, loss: Loss, limits: Limits) -> Step:
        outputs, gradient = evaluate(loss, limits, params)
        # It is shown only the slope that is open to it, so that its fixed points are optima.
        inputs = (limits.slopes(params, gradient), state, params, outputs.value, loss.context.step)
        if ANY_ROWS in self.updates:
            updates, after = self.updates[ANY_ROWS](*inputs)
        else:
            updates, after = self.updates[loss.rows.count](*inputs, loss, limits)
        after = cast_like(after, state)
        rate = 0.0 if limits.prox_penalty is None else self.rate(after, loss.context.step)
        moved, move = updated(params, updates, gradient, limits, rate)
        return Step(moved, after, outputs, gradient, move)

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

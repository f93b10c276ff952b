"""A user's optax transformation, or plain descent at a user's rate."""

from typing import ClassVar

import jax
import optax

from jaxgd._backend import Scalar, into, namespace
from jaxgd._methods.contract import Method, Step, Traits, evaluate, updated
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._staging.cache import compiled
from jaxgd._staging.host import evaluate_on_host
from jaxgd._staging.traced import Traced
from jaxgd._trees import Leaves, Tree, cast_like, nodes_where, pytree

ANY_ROWS = 0


@pytree
class Transformation(Method):
    """One that evaluates the loss itself, as a line search does, is traced for each batch size."""

    initial: Traced
    updates: dict[int, Traced]
    rates: Traced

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
        for node in nodes_where(state, _is_schedule_free):
            averaged = into(namespace(params), _schedule_free_point(node, params))
            params = limits.feasible(cast_like(averaged, params))
        return params

    def reset(self, state: Tree, moved_to: Leaves | None) -> Tree:
        if moved_to is None:
            return state

        def follow(node: Tree) -> Tree:
            if not _is_schedule_free(node):
                return node
            old, structure = jax.tree.flatten(node.z, is_leaf=_is_masked)
            new = [z if _is_masked(z) else x.astype(z.dtype) for z, x in zip(old, moved_to)]
            return node._replace(z=jax.tree.unflatten(structure, new))

        return jax.tree.map(follow, state, is_leaf=_is_schedule_free)


def _is_schedule_free(node: Tree) -> bool:
    return isinstance(node, optax.contrib.ScheduleFreeState)


def _is_masked(node: Tree) -> bool:
    return isinstance(node, optax.MaskedNode)


@compiled
def _schedule_free_point(state: optax.contrib.ScheduleFreeState, params: Leaves) -> Leaves:
    average = optax.contrib.schedule_free_eval_params
    return [
        leaf if _is_masked(z) else average(state._replace(z=z), leaf)
        for leaf, z in zip(params, jax.tree.leaves(state.z, is_leaf=_is_masked))
    ]

"""One step: the optimizer's update, kept within the limits."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax

from jaxgd._methods.averaged_adam import AdaptiveState
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._staging.traced import Traced
from jaxgd._trees import Leaves, Tree, cast_like, nodes_where, pytree

ANY_ROWS = 0


class Method(Protocol):
    def init(self, params: Leaves, loss: Loss) -> Tree: ...

    def rate(self, step: jax.Array, state: Tree) -> jax.Array | None:
        """The learning rate, if it is known."""

    def update(
        self, gradient: Leaves, state: Tree, params: Leaves, value: Any, loss: Loss, limits: Limits
    ) -> tuple[Leaves, Tree]: ...


@pytree
class TracedMethod:
    """A user's optimizer. One that evaluates the loss is traced once for each batch size."""

    initial: Traced
    updates: dict[int, Traced]
    rates: Traced

    @property
    def evaluates_loss(self) -> bool:
        return ANY_ROWS not in self.updates

    def init(self, params: Leaves, loss: Loss) -> Tree:
        return cast_like(self.initial(params), next(iter(self.updates.values())).outputs[1])

    def rate(self, step: jax.Array, state: Tree) -> jax.Array | None:
        return self.rates(step, state)

    def update(
        self, gradient: Leaves, state: Tree, params: Leaves, value: Any, loss: Loss, limits: Limits
    ) -> tuple[Leaves, Tree]:
        inputs = (state, params, value, loss.context.step)
        if self.evaluates_loss:
            update = self.updates[loss.rows.count]
            return _within(limits, gradient, params, lambda g: update(g, *inputs, loss, limits))
        return _within(limits, gradient, params, lambda g: self.updates[ANY_ROWS](g, *inputs))


def _within(
    limits: Limits, gradient: Leaves, params: Leaves, update: Callable[[Leaves], Any]
) -> tuple[Leaves, Tree]:
    """Shows the optimizer the slope that is open to it, so that its fixed points are optima."""
    if limits.is_box:
        gradient = cast_like([r.slope for r in limits.regions(params, gradient)], gradient)
    return update(gradient)


def take_step(
    method: Method,
    limits: Limits,
    loss: Loss,
    params: Leaves,
    state: Tree,
    value: jax.Array,
    gradient: Leaves,
) -> tuple[Leaves, Tree, Leaves]:
    """The new parameters, the new optimizer state, and the move before rounding."""
    updates, new_state = method.update(gradient, state, params, value, loss, limits)
    moved = cast_like([leaf + update for leaf, update in zip(params, updates)], params)
    if limits.is_box:
        regions = limits.regions(params, gradient)
        moved = cast_like([jnp.clip(x, r.lower, r.upper) for x, r in zip(moved, regions)], params)
    elif limits.prox is not None:
        rate = method.rate(loss.context.step, state)
        moved = limits.proximal(moved, 0.0 if rate is None else rate)
    else:
        return moved, cast_like(new_state, state), updates
    return moved, cast_like(new_state, state), [new - old for new, old in zip(moved, params)]


def reported(params: Leaves, state: Tree, limits: Limits) -> Leaves:
    """The point an optimizer stands behind: for schedule-free ones, not the one it steps from."""
    if isinstance(state, AdaptiveState):
        return limits.feasible(state.average)
    masked = lambda node: isinstance(node, optax.MaskedNode)
    for node in nodes_where(state, lambda node: isinstance(node, optax.contrib.ScheduleFreeState)):
        evaluated = [
            leaf if masked(z) else optax.contrib.schedule_free_eval_params(node._replace(z=z), leaf)
            for leaf, z in zip(params, jax.tree.leaves(node.z, is_leaf=masked))
        ]
        params = limits.feasible(cast_like(evaluated, params))
    return params

"""The method used for a stochastic loss when the user names none.

Each parameter steps by a share of the distance it has lately travelled, in the direction that
Adam would take. Steps therefore grow from tiny to the problem's own scale within tens of steps, and
shrink as 1/sqrt(t) once the parameter stops travelling. The reported point is a running average,
which does the work of a decay without needing to know the budget.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._trees import Leaves, Tree, pytree, total


class AdaptiveState(NamedTuple):
    steps: jax.Array
    boldness: jax.Array  # halved when a step leaves the loss's domain
    origin: Leaves
    reach: Leaves
    momentum: Leaves
    power: Leaves
    average: Leaves


@pytree
class Adaptive:
    def init(self, params: Leaves, loss: Loss) -> AdaptiveState:
        power = [jnp.zeros_like(leaf.real) for leaf in params]
        reach = [zero + 1e-4 * jnp.abs(leaf).mean() + 1e-9 for zero, leaf in zip(power, params)]
        momentum = list(map(jnp.zeros_like, params))
        return AdaptiveState(jnp.int32(0), jnp.float32(1), params, reach, momentum, power, params)

    def rate(self, step: jax.Array, state: Tree) -> None:
        return None

    def update(
        self, gradient: Leaves, state: Tree, params: Leaves, value: Any, loss: Loss, limits: Limits
    ) -> tuple[Leaves, Tree]:
        usable = jnp.isfinite(value)
        count = state.steps + 1
        t = count.astype(jnp.float32)
        boldness = jnp.where(
            usable, jnp.minimum((1 + 2 / t) * state.boldness, 1), state.boldness / 2
        )
        share = boldness * jnp.minimum(1.5 * jax.lax.rsqrt(t), 1)
        fading = 0.4 / (t + 30)  # a long way from the start must not keep the steps large for ever
        first_reach = jax.lax.cond(count == 1, lambda: _first_reach(value, gradient), lambda: 0 * t)
        regions = limits.regions(params, gradient) if limits.is_box else [None] * len(params)

        def leaf_update(
            x: Any,
            g: Any,
            region: Any,
            origin: Any,
            reach: Any,
            momentum: Any,
            power: Any,
            average: Any,
        ) -> tuple:
            g = jnp.where(usable, g if region is None else region.slope, 0)
            # One wild gradient, as near a pole, must not slow the next thousand steps.
            limit = jnp.where(power > 0, 10 * jnp.sqrt(power), jnp.inf)
            g = jnp.where(jnp.abs(g) > limit, limit * jnp.sign(g), g)
            momentum += (g - momentum) * jnp.maximum(0.5, 1 / t)
            power += (jnp.real(g * jnp.conj(g)) - power) * jnp.maximum(0.01, 1 / t)
            # Gradients are taken midway between the lead point and its average.
            lead = 2 * x - average
            origin += (average - origin) * fading
            reach = jnp.maximum(reach * (1 - fading) + first_reach, jnp.abs(lead - origin))
            lead -= share * reach * momentum * jax.lax.rsqrt(power + 1e-36)
            lead = lead if region is None else jnp.clip(lead, region.lower, region.upper)
            if limits.l1 is None:  # only of points where the loss is finite, to fall back on
                average += jnp.where(usable, x - average, 0) * 9 / (t + 8)
                lead = jnp.where(usable, lead, average)
            else:  # an average would blur the exact zeros
                average = lead
            return (lead + average) / 2 - x, origin, reach, momentum, power, average

        updates, *moments = map(list, zip(*map(leaf_update, params, gradient, regions, *state[2:])))
        return updates, AdaptiveState(count, boldness, *moments)


def _first_reach(value: jax.Array, gradient: Leaves) -> jax.Array:
    """A step that would take a tenth off the loss; capped, as the loss may have any offset."""
    reach = 0.1 * jnp.abs(value) / total([jnp.abs(leaf) for leaf in gradient])
    return jnp.where(reach > 0, jnp.minimum(reach, 0.03), 1e-6).astype(jnp.float32)

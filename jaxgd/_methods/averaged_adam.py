"""The method used for a stochastic loss when the user names none.

Each parameter steps by a share of the distance it has lately travelled, as in DoG (Ivgi, Hinder
and Carmon, 2023), in the direction that Adam would take (Kingma and Ba, 2015). Steps therefore
grow from tiny to the problem's own scale within tens of steps, and shrink as 1/sqrt(t) once the
parameter stops travelling. The reported point is a polynomial-decay average (Shamir and Zhang,
2013), which does the work of a schedule without needing to know the budget.
"""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._backend import Array, Scalar, namespace
from jaxgd._methods.contract import Method, Step, Traits, evaluate, updated
from jaxgd._objective.limits import Limits, Region
from jaxgd._objective.loss import Loss
from jaxgd._trees import Leaves, l1_norm, pytree

_CLIP = 10  # root mean squares: one wild gradient, as near a pole, must not slow later steps
_AVERAGING = 8  # the average forgets at a rate of (this + 1) / t


class AveragedAdamState(NamedTuple):
    steps: Scalar
    damping: Scalar  # a factor on the step, halved when one leaves the loss's domain
    anchor: Leaves  # where distance is measured from; it trails the average
    distance: Leaves
    first_moment: Leaves
    second_moment: Leaves
    average: Leaves


@pytree
class AveragedAdam(Method):
    traits: ClassVar[Traits] = Traits(backs_off=True)

    def init(self, params: Leaves, loss: Loss) -> AveragedAdamState:
        xp = namespace(params)
        zeros = [xp.zeros_like(leaf.real) for leaf in params]
        sizes = [abs(leaf).sum() / max(leaf.size, 1) for leaf in params]
        distance = [zero + 1e-4 * size + 1e-9 for zero, size in zip(zeros, sizes)]
        moment = list(map(xp.zeros_like, params))
        return AveragedAdamState(
            xp.int32(0), xp.float32(1), params, distance, moment, zeros, params
        )

    def point(self, state: AveragedAdamState, params: Leaves, limits: Limits) -> Leaves:
        return limits.feasible(state.average)

    def reset(self, state: AveragedAdamState, moved_to: Leaves | None) -> AveragedAdamState:
        return state if moved_to is None else state._replace(average=moved_to)

    def step(self, state: AveragedAdamState, params: Leaves, loss: Loss, limits: Limits) -> Step:
        outputs, gradient = evaluate(loss, limits, params)
        usable, count = jnp.isfinite(outputs.value), state.steps + 1
        t = count.astype(jnp.float32)
        damping = jnp.where(usable, jnp.minimum((1 + 2 / t) * state.damping, 1), state.damping / 2)
        share = damping * jnp.minimum(1.5 * jax.lax.rsqrt(t), 1)
        fading = 0.4 / (t + 30)  # a long way from the start must not keep the steps large for ever
        first = lambda: _first_distance(outputs.value, gradient)
        first_distance = jax.lax.cond(count == 1, first, lambda: 0 * t)
        regions = limits.regions(params, gradient) if limits.is_box else [None] * len(params)

        def leaf_update(x: Array, g: Array, region: Region | None, *held: Array) -> Leaves:
            anchor, distance, mean, square, average = held
            g = jnp.where(usable, g if region is None else region.slope, 0)
            limit = jnp.where(square > 0, _CLIP * jnp.sqrt(square), jnp.inf)
            g = jnp.where(jnp.abs(g) > limit, limit * jnp.sign(g), g)
            mean += (g - mean) * jnp.maximum(0.5, 1 / t)
            square += (jnp.real(g * jnp.conj(g)) - square) * jnp.maximum(0.01, 1 / t)
            # Gradients are taken midway between the lead point and its average.
            lead = 2 * x - average
            anchor += (average - anchor) * fading
            distance = jnp.maximum(distance * (1 - fading) + first_distance, jnp.abs(lead - anchor))
            lead -= share * distance * mean * jax.lax.rsqrt(square + 1e-36)
            lead = lead if region is None else jnp.clip(lead, region.lower, region.upper)
            if limits.l1 is None:  # only of points where the loss is finite, to fall back on
                average += jnp.where(usable, x - average, 0) * (_AVERAGING + 1) / (t + _AVERAGING)
                lead = jnp.where(usable, lead, average)
            else:  # an average would blur the exact zeros
                average = lead
            return [(lead + average) / 2 - x, anchor, distance, mean, square, average]

        updates, *held = map(list, zip(*map(leaf_update, params, gradient, regions, *state[2:])))
        moved, move = updated(params, updates, gradient, limits)
        return Step(moved, AveragedAdamState(count, damping, *held), outputs, gradient, move)


def _first_distance(value: Scalar, gradient: Leaves) -> Scalar:
    """A step that would take a tenth off the loss; capped, as the loss may have any offset."""
    distance = 0.1 * jnp.abs(value) / l1_norm(gradient)
    return jnp.where(distance > 0, jnp.minimum(distance, 0.03), 1e-6).astype(jnp.float32)

"""The method used for a stochastic loss when the user names none.

Each parameter steps by a share of the distance it has lately travelled, as in DoG (Ivgi, Hinder
and Carmon, 2023), in the direction that Adam would take (Kingma and Ba, 2015). Steps therefore
grow from tiny to the problem's own scale within tens of steps, and shrink as 1/sqrt(t) once the
parameter stops travelling. The reported point is a polynomial-decay average (Shamir and Zhang,
2013), which does the work of a schedule without needing to know the budget.

A row of a large table steps only when a batch gives it a gradient, and its t counts those steps.
"""

import functools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Array, Scalar, namespace
from jaxgd._data.plan import SMALLEST_TABLE
from jaxgd._methods.by_rows import Selection, step_by_rows
from jaxgd._methods.contract import Method, Step, Traits, in_each_step, projected_slope, updated
from jaxgd._objective.limits import Limits, Region
from jaxgd._objective.loss import Loss, Outputs
from jaxgd._trees import Leaves, l1_norm, norm, pytree, static

_CLIP = 10  # root mean squares: one wild gradient, as near a pole, must not slow later steps
_AVERAGING = 8  # the average forgets at a rate of (this + 1) / t
# Damping wears off as t to this power: any faster, and steps stay too long to settle near a pole.
_RECOVERY = 0.5


class AveragedAdamState(NamedTuple):
    steps: Scalar
    damping: Scalar  # a factor on the step, halved when one leaves the loss's domain
    anchor: Leaves  # where distance is measured from; it trails the average
    distance: Leaves
    first_moment: Leaves
    second_moment: Leaves
    average: Leaves
    visits: Leaves  # for each leaf that could be a table, the updates by rows of each row
    steps_by_rows: Scalar


_PER_PARAMETER = slice(2, 7)


@pytree
class AveragedAdam(Method):
    tables: tuple[int, ...] = static(default=())

    traits: ClassVar[Traits] = Traits(backs_off=True)

    def init(self, params: Leaves, loss: Loss) -> AveragedAdamState:
        xp = namespace(params)
        zeros = [xp.zeros_like(leaf.real) for leaf in params]
        sizes = [abs(leaf).sum() / max(leaf.size, 1) for leaf in params]
        distance = [zero + 1e-4 * size + 1e-9 for zero, size in zip(zeros, sizes)]
        moment = list(map(xp.zeros_like, params))
        visits = [xp.zeros(len(x), np.int32) if x.size >= SMALLEST_TABLE else None for x in params]
        held = params, distance, moment, zeros, params
        return AveragedAdamState(xp.int32(0), xp.float32(1), *held, visits, xp.int32(0))

    def point(self, state: AveragedAdamState, params: Leaves, limits: Limits) -> Leaves:
        return limits.feasible(state.average)

    def reset(self, state: AveragedAdamState, moved_to: Leaves | None) -> AveragedAdamState:
        return state if moved_to is None else state._replace(average=moved_to)

    def step(self, state: AveragedAdamState, params: Leaves, loss: Loss, limits: Limits) -> Step:
        update = functools.partial(self.update, state, loss, limits)
        return step_by_rows(update, params, loss, limits, self.tables)

    def update(
        self,
        state: AveragedAdamState,
        loss: Loss,
        limits: Limits,
        params: Leaves,
        outputs: Outputs,
        gradient: Leaves,
        rows: Selection,
    ) -> Step:
        here, limits = rows.take(params), rows.within(limits, params)
        usable, count = jnp.isfinite(outputs.value), state.steps + 1
        t = count.astype(jnp.float32)
        damping = jnp.where(
            usable, jnp.minimum((1 + _RECOVERY / t) * state.damping, 1), state.damping / 2
        )
        first = lambda: _first_distance(outputs.value, gradient)
        first_distance = (
            first() if self.tables else in_each_step(loss, count == 1, first, lambda: 0 * t)
        )
        regions = limits.regions(here, gradient) if limits.is_box else [None] * len(params)
        slope = gradient
        if limits.prox is not None:
            slope = projected_slope(here, gradient, limits, norm(state.distance) / t)

        def leaf_update(
            x: Array, g: Array, region: Region | None, t: Array, *held: Array
        ) -> Leaves:
            anchor, distance, mean, square, average = held
            share = damping * jnp.minimum(1.5 * jax.lax.rsqrt(t), 1)
            fading = 0.4 / (t + 30)  # a long way from the start must not keep steps large for ever
            g = jnp.where(usable, g if region is None else region.slope, 0)
            limit = jnp.where(square > 0, _CLIP * jnp.sqrt(square), jnp.inf)
            g = jnp.where(jnp.abs(g) > limit, limit * jnp.sign(g), g)
            mean += (g - mean) * jnp.maximum(0.5, 1 / t)
            square += (jnp.real(g * jnp.conj(g)) - square) * jnp.maximum(0.01, 1 / t)
            # Gradients are taken midway between the lead point and its average.
            lead = 2 * x - average
            anchor += (average - anchor) * fading
            distance = distance * (1 - fading) + jnp.where(t == 1, first_distance, 0)
            distance = jnp.maximum(distance, jnp.abs(lead - anchor))
            lead -= share * distance * mean * jax.lax.rsqrt(square + 1e-36)
            lead = lead if region is None else jnp.clip(lead, region.lower, region.upper)
            if limits.l1 is None:  # only of points where the loss is finite, to fall back on
                average += jnp.where(usable, x - average, 0) * (_AVERAGING + 1) / (t + _AVERAGING)
                lead = jnp.where(usable, lead, average)
            else:  # an average would blur the exact zeros
                average = lead
            return [(lead + average) / 2 - x, anchor, distance, mean, square, average]

        visits, times = rows.take(state.visits), [t] * len(params)
        by_rows = state.steps_by_rows + bool(self.tables)
        for at in self.tables:
            visits[at] += 1
            own = (visits[at] + count - by_rows).astype(jnp.float32)
            times[at] = own.reshape(-1, *[1] * (params[at].ndim - 1))
        old = [rows.take(leaves) for leaves in state[_PER_PARAMETER]]
        updates, *new = map(list, zip(*map(leaf_update, here, slope, regions, times, *old)))
        moved, move = updated(here, updates, gradient, limits)
        rows = rows.with_gradient(gradient, params)
        held = [*map(rows.put, state[_PER_PARAMETER], new), rows.put(state.visits, visits)]
        state = AveragedAdamState._make([count, damping, *held, by_rows])
        return Step(rows.put(params, moved), state, outputs, gradient, move)


def _first_distance(value: Scalar, gradient: Leaves) -> Scalar:
    """A step that would take a tenth off the loss; capped, as the loss may have any offset."""
    distance = 0.1 * jnp.abs(value) / l1_norm(gradient)
    return jnp.where(distance > 0, jnp.minimum(distance, 0.03), 1e-6).astype(jnp.float32)

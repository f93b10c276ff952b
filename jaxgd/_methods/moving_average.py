"""Reports an exponential moving average (EMA) of another method's points, and changes no step.

After step t the average is `keep * average + (1 - keep) * point`, where `keep` is the lesser of
the decay and (t - 1) / (t + 8). That warm-up is the polynomial-decay average of Shamir and Zhang
(2013): the start has no weight, and a short run's average rests on about its last tenth.

Of a leaf that could be a table, what is stored is the lag, `average - point`. The lag of a row that
no batch uses only fades, by a factor known in closed form. So a table is still updated by rows, and
its average is exact.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Array, Scalar, namespace, select
from jaxgd._methods.averaged_adam import AveragedAdam
from jaxgd._methods.by_rows import Selection, step_by_rows
from jaxgd._methods.contract import Method, Step, Traits
from jaxgd._methods.transformation import Transformation
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss, Outputs
from jaxgd._trees import Leaves, Tree, cast_like, pytree, static, zeros_like

_WARM_UP = 9  # step t enters the average with a share of at least this / (t + this - 1)
_LEAST_SHARE = 1e-8  # keeps the length of the warm-up within int32


class MovingAverageState(NamedTuple):
    inner: Tree
    steps: Scalar
    decay: Scalar  # by which rows have faded since they were last used
    # Each leaf has either the first of these or the other two, and None for the rest.
    average: Leaves
    lag: Leaves
    last_used: Leaves  # for each row, the step as of which its lag is


@pytree
class MovingAverage(Method):
    inner: Transformation | AveragedAdam
    decay: Scalar
    # The leaves that could be tables. Those that are depend on the batch, and the state must not.
    looked_up: tuple[int, ...] = static()

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return dataclasses.replace(self.inner.traits, lags=True)

    @property
    def tables(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.inner.tables

    def init(self, params: Leaves, loss: Loss) -> MovingAverageState:
        return self._afresh(self.inner.init(params, loss), params)

    def _afresh(self, inner: Tree, params: Leaves) -> MovingAverageState:
        xp = namespace(params)
        average = [None if at in self.looked_up else leaf for at, leaf in enumerate(params)]
        tables = [leaf if at in self.looked_up else None for at, leaf in enumerate(params)]
        last_used = jax.tree.map(lambda table: xp.zeros(len(table), np.int32), tables)
        return MovingAverageState(
            inner, xp.int32(0), xp.array(self.decay), average, zeros_like(tables, xp), last_used
        )

    def step(self, state: MovingAverageState, params: Leaves, loss: Loss, limits: Limits) -> Step:
        update = functools.partial(self._update, state, loss, limits)
        return step_by_rows(update, params, loss, limits, self.tables)

    def _update(
        self,
        state: MovingAverageState,
        loss: Loss,
        limits: Limits,
        params: Leaves,
        outputs: Outputs,
        gradient: Leaves,
        rows: Selection,
    ) -> Step:
        before = rows.take(self.inner.point(state.inner, params, Limits()))
        before = [leaf if at in self.looked_up else None for at, leaf in enumerate(before)]
        if self.tables:  # or XLA copies a table that it might write to before these are read
            before, gradient = jax.lax.optimization_barrier((before, gradient))
        step = self.inner.update(state.inner, loss, limits, params, outputs, gradient, rows)
        after = rows.take(self.inner.point(step.state, step.params, Limits()))

        steps, last_used = state.steps + 1, rows.take(state.last_used)
        t = steps.astype(state.decay.dtype)
        keep = jnp.minimum(state.decay, (t - 1) / (t + _WARM_UP - 1))
        lags = _up_to_date(state._replace(lag=rows.take(state.lag), last_used=last_used))
        averages = list(state.average)
        for at, (new, old) in enumerate(zip(after, before)):
            if at in self.looked_up:
                lags[at] = keep.astype(new.dtype) * (lags[at] - (new - old))
            else:
                averages[at] = _towards(averages[at], new, 1 - keep)
        state = state._replace(
            inner=step.state,
            steps=steps,
            average=averages,
            lag=rows.put(state.lag, lags),
            last_used=rows.put(state.last_used, _all_at(steps, last_used)),
        )
        return step._replace(state=state)

    def point(self, state: MovingAverageState, params: Leaves, limits: Limits) -> Leaves:
        latest = self.inner.point(state.inner, params, Limits())
        parts = zip(state.average, latest, _up_to_date(state))
        average = [whole if lag is None else leaf + lag for whole, leaf, lag in parts]
        return limits.feasible(cast_like(average, params))

    def reset(self, state: MovingAverageState, moved_to: Leaves | None) -> MovingAverageState:
        inner = self.inner.reset(state.inner, moved_to)
        if moved_to is not None:
            return self._afresh(inner, moved_to)
        # Another decay holds from here on, so rows must first fade by the old one.
        decay = namespace(state.steps).array(self.decay)
        caught_up = _up_to_date(state), _all_at(state.steps, state.last_used)
        lag, last_used = select(state.decay == decay, (state.lag, state.last_used), caught_up)
        return state._replace(inner=inner, decay=decay, lag=lag, last_used=last_used)

    def rate(self, state: MovingAverageState, step: Scalar) -> Scalar | None:
        return self.inner.rate(state.inner, step)

    def optimizer_state(self, state: MovingAverageState) -> Tree:
        return state.inner

    def with_optimizer_state(self, state: MovingAverageState, new: Tree) -> MovingAverageState:
        return state._replace(inner=new)


def _towards(average: jax.Array, point: jax.Array, share: Scalar) -> jax.Array:
    """By at least one rounding, or it would stop short of a point at rest and never converge."""
    gap, least = point - average, float(jnp.finfo(point.dtype).eps) * abs(average)
    size = abs(gap)
    return average + jnp.sign(gap) * jnp.clip(least, share.astype(size.dtype) * size, size)


def _all_at(step: Scalar, last_used: Leaves) -> Leaves:
    return jax.tree.map(lambda rows: namespace(rows, step).full_like(rows, step), last_used)


def _up_to_date(state: MovingAverageState) -> Leaves:
    def faded(lag: Array, last_used: Array) -> Array:
        kept = _kept(last_used, state.steps, state.decay).astype(lag.dtype)
        return lag * kept.reshape(-1, *[1] * (lag.ndim - 1))

    return jax.tree.map(faded, state.lag, state.last_used)


def _kept(since: Array, until: Scalar, decay: Scalar) -> Array:
    """The product of `keep` over the steps after `since`, up to `until`."""
    xp = namespace(since, until, decay)
    warm = (_WARM_UP / xp.maximum(1 - decay, _LEAST_SHARE) - _WARM_UP + 1).astype(np.int32)
    # Within the warm-up the product telescopes. Up to the first step there is no lag to keep.
    first, last = (xp.clip(t, 1, warm).astype(decay.dtype) for t in (since, until))
    warming = math.prod((first + k) / (last + k) for k in range(_WARM_UP))
    return warming * decay ** (xp.maximum(until, warm) - xp.maximum(since, warm)).astype(
        decay.dtype
    )

"""The end of an epoch: its history entry, the stop rules, and the cheap signs of an ending."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxgd._loop.state import (
    MAYBE_CONVERGED,
    MAYBE_DIVERGED,
    Champion,
    Problem,
    State,
    Status,
    Watch,
)
from jaxgd._methods.averaged_adam import Adaptive
from jaxgd._trees import Leaves, Tree, all_finite, cast_like, norm, select, total

UNKNOWN = -1.0  # in the history, for a gradient norm or a rate; NaN would spoil comparing results


@dataclasses.dataclass
class Epoch:
    """An epoch that has just ended. Stop rules read it; what none of them reads is not computed."""

    problem: Problem
    before: State  # before its last step
    after: State
    means: Tree
    last_gradient: Leaves
    move: Leaves

    @property
    def sign(self) -> int:
        return self.problem.settings.sign

    @property
    def epoch_loss(self) -> jax.Array:
        return self.means[0]

    @property
    def previous_loss(self) -> jax.Array:
        return self.before.watch.previous

    @property
    def first_params(self) -> Leaves:
        return self.before.epoch_params or self.before.params

    @functools.cached_property
    def params(self) -> Leaves:
        return self.problem.reported(self.after)

    @functools.cached_property
    def loss(self) -> jax.Array:
        if self.problem.is_exact:
            return self.epoch_loss
        return self.problem.measure(self.after, self.params)

    @functools.cached_property
    def gradient_norm(self) -> jax.Array:
        params, gradient = self.before.params, self.last_gradient
        if not self.problem.is_exact:
            params = self.params
            gradient = self.problem.loss(self.after).outputs_and_gradient(params)[1]
        if self.problem.limits.is_box:
            gradient = [r.slope for r in self.problem.limits.regions(params, gradient)]
        return norm(gradient)

    @property
    def largest_move(self) -> jax.Array:
        return jnp.stack([jnp.abs(leaf).max(initial=0) for leaf in self.move]).max()


def history_entry(
    problem: Problem,
    state: State,
    means: Tree,
    params: Leaves | None,
    gradient: Leaves | None = None,
) -> dict[str, Tree]:
    loss, aux = means
    rate = problem.method.rate(state.clock.step, state.optimizer)
    scalars = (
        loss,
        UNKNOWN if gradient is None else norm(gradient),
        UNKNOWN if rate is None else rate,
    )
    entry = {"scalars": jnp.stack([jnp.asarray(s, loss.dtype) for s in scalars]), "aux": aux}
    if problem.settings.path:
        entry["params"] = params
    if problem.held_out is not None:
        entry["validation"] = jnp.full_like(loss, jnp.nan)
    return entry


def close_epoch(epoch: Epoch, end: jax.Array) -> tuple[State, dict[str, Tree]]:
    problem, before, state, loss = epoch.problem, epoch.before, epoch.after, epoch.epoch_loss
    entry = history_entry(problem, before, epoch.means, epoch.first_params, epoch.last_gradient)
    state = state._replace(watch=_watch(epoch))
    if problem.tolerance is not None:
        due = (state.clock.step >= state.watch.next_review) | (state.clock.step == end)
        state = state.with_status(due & _has_settled(epoch, state), MAYBE_CONVERGED)
    if isinstance(problem.method, Adaptive):
        state = state.with_status((before.tally.skipped > 0) | ~jnp.isfinite(loss), MAYBE_DIVERGED)
    elif not problem.has_own_method:
        state = state.with_status(_has_soared(epoch, state), MAYBE_DIVERGED)

    if problem.held_out is not None and state.champion is not None:
        entry["validation"] = problem.validate(state, epoch.params)
        contender = Champion(entry["validation"], epoch.params, state.model, jnp.int32(0))
        holder = state.champion._replace(waited=state.champion.waited + 1)
        champion = select(contender.loss < holder.loss, contender, holder)
        state = state._replace(champion=champion)
        state = state.with_status(champion.waited >= problem.held_out.patience, Status.STOPPED)

    if problem.rule is not None:
        fired, memory = problem.rule.fires(problem.rule.settings, state.rule_memory, epoch)
        state = state._replace(rule_memory=cast_like(memory, state.rule_memory))
        if problem.is_exact:  # the rule judged the point before the step, so stay there
            stay = {name: getattr(before, name) for name in ("params", "optimizer", "clock")}
            state = select(fired, state._replace(**stay), state)
        state = state.with_status(fired, Status.STOPPED)

    if problem.is_exact:
        broken = ~jnp.isfinite(loss)
        if problem.has_own_method:  # it would not step, so the loss would never show this
            broken |= ~all_finite(epoch.last_gradient)
        state = state._replace(clock=select(broken, before.clock, state.clock))
    else:
        broken = ~jnp.isfinite(loss) if problem.batching.steps > 1 else ~all_finite(state.params)
    return state.with_status(broken, Status.DIVERGED), entry


def _watch(epoch: Epoch) -> Watch:
    watch, loss = epoch.before.watch, epoch.epoch_loss
    better = (loss < watch.best) & jnp.isfinite(loss)
    level = jnp.abs(loss - watch.previous) <= 4 * jnp.finfo(loss.dtype).eps * jnp.abs(loss)
    return watch._replace(
        previous=loss,
        best=jnp.where(better, loss, watch.best),
        best_params=select(better, epoch.first_params, watch.best_params),
        best_model=select(better, epoch.before.model, watch.best_model),
        since_best=jnp.where(better, 0, watch.since_best + 1),
        rising=jnp.where(loss > watch.previous, watch.rising + 1, 0),
        level=jnp.where(level, watch.level + 1, 0),
    )


def _has_settled(epoch: Epoch, state: State) -> jax.Array:
    """Only a reason to look closer: a level loss proves nothing."""
    problem, loss = epoch.problem, epoch.epoch_loss
    eps = jnp.maximum(16 * jnp.finfo(loss.dtype).eps, problem.tolerance**2)
    achieved = jnp.abs(state.tally.first_loss - state.watch.best)
    if problem.has_own_method or not problem.is_exact:
        # The one reaches the very bottom within a few steps; the other is often level by chance.
        achieved *= eps
    settled = jnp.abs(loss - epoch.previous_loss) <= eps * (jnp.abs(loss) + achieved)
    if not problem.is_exact:
        size = lambda leaves: total([jnp.abs(leaf) for leaf in leaves])
        # Batches in a fixed order end each epoch where it began, however far they roam within it.
        last_step = [new - old for new, old in zip(state.params, epoch.before.params)]
        moved = size(epoch.move + last_step) / 2
        settled &= moved <= eps**0.5 / 8 * (size(state.params) + size(state.start))
    return settled | (problem.has_own_method & state.is_long_without_gain)


def _has_soared(epoch: Epoch, state: State) -> jax.Array:
    first, watch = state.tally.first_loss, state.watch
    best = epoch.before.watch.best
    size = jnp.abs(first) + jnp.where(jnp.isfinite(best), jnp.abs(best), 0)
    return (size > 0) & (epoch.epoch_loss - first > jnp.where(watch.rising >= 5, 1e3, 1e12) * size)

"""The end of an epoch: its history entry, the best point, stop rules, and signs of an ending."""

import dataclasses
import functools

import jax.numpy as jnp

from jaxgd._backend import Scalar, into, namespace, select
from jaxgd._loop.problem import Problem
from jaxgd._loop.state import Point, State
from jaxgd._loop.validation import HeldOut
from jaxgd._objective import derivatives
from jaxgd._status import MAYBE_CONVERGED, MAYBE_DIVERGED, Status
from jaxgd._trees import Leaves, Tree, cast_like, difference, l1_norm, norm
from jaxgd._verdict import divergence, triggers

UNKNOWN = -1.0  # in the history, for a gradient norm or a rate; NaN would spoil comparing results


@dataclasses.dataclass
class Epoch:
    """An epoch that has just ended. Stop rules read it; what none of them reads is not computed."""

    problem: Problem
    start: Point  # where it began; or where it ended, if the problem does not keep that
    after: State  # with the trend as it was before
    means: Tree
    last_gradient: Leaves
    last_move: Leaves | None
    is_last: Scalar = False  # as far as the method can tell

    @property
    def sign(self) -> int:
        return self.problem.settings.sign

    @property
    def epoch_loss(self) -> Scalar:
        return self.means[0]

    @property
    def previous_loss(self) -> Scalar:
        return self.after.trend.previous

    @functools.cached_property
    def end(self) -> Point:
        return self.problem.point(self.after)

    @functools.cached_property
    def loss(self) -> Scalar:
        if self.problem.rules_read_the_step:
            return self.epoch_loss
        return self.problem.measure(self.after, self.end)

    @functools.cached_property
    def gradient_norm(self) -> Scalar:
        params, gradient = self.start.params, self.last_gradient
        if not self.problem.rules_read_the_step:
            params, loss = self.end.params, self.problem.loss(self.after).in_plain_chunks()
            gradient = into(
                namespace(params), derivatives.gradient_program(loss, params)(params)[1]
            )
        return norm(self.problem.limits.slopes(params, gradient))

    @property
    def largest_move(self) -> Scalar:
        move = self.last_move if self.problem.batching.is_full else None
        move = move or difference(self.after.params, self.start.params)
        return namespace(move).stack([abs(leaf).max(initial=0) for leaf in move]).max()


def history_entry(
    problem: Problem, means: Tree, params: Leaves, gradient_norm: Scalar, rate: Scalar | None
) -> dict[str, Tree]:
    loss, aux = means
    xp = namespace(loss)
    scalars = (loss, gradient_norm, UNKNOWN if rate is None else rate)
    entry = {"scalars": xp.stack([xp.asarray(s, loss.dtype) for s in scalars]), "aux": aux}
    if problem.settings.path:
        entry["params"] = params
    if problem.held_out is not None:
        entry |= problem.held_out.blank_entry(xp.full_like(loss, xp.nan))
    return entry


def close_epoch(epoch: Epoch, end: Scalar) -> tuple[State, dict[str, Tree], Scalar]:
    """The state with any ending, the history's entry, and whether a rule fired."""
    problem, state, loss = epoch.problem, epoch.after, epoch.epoch_loss
    xp, gradient_norm = namespace(loss), norm(epoch.last_gradient)
    rate = problem.method.rate(state.method, state.clock.step - 1)
    entry = history_entry(problem, epoch.means, epoch.start.params, gradient_norm, rate)

    is_lowest = (loss < state.trend.lowest) & xp.isfinite(loss)
    state = _with_trend(epoch, is_lowest)
    if problem.tolerance is not None:
        due = (state.clock.step >= state.trend.next_review) | (state.clock.step == end)
        state = state.with_status(due & _has_settled(epoch, state), MAYBE_CONVERGED)
    if _can_blow_up(problem):
        trend = state.trend
        soared = divergence.has_soared(loss, trend.first, epoch.after.trend.lowest, trend.rising)
        state = state.with_status(soared, MAYBE_DIVERGED)
        if not (problem.batching.is_full or problem.keeps_epoch_start):
            is_lowest &= ~soared  # as a first epoch's is, though its end is no point to keep

    if problem.held_out is None:
        state = state._replace(best=select(is_lowest, epoch.start, state.best))
    else:
        measured = problem.validate(state, epoch.end)
        entry |= problem.held_out.entry(measured)
        state = _validated(state, epoch.end, problem.held_out.score(measured), problem.held_out)

    fired = False
    if problem.rule is not None:
        fired, memory = problem.rule.fires(problem.rule.settings, state.rule_memory, epoch)
        state = state._replace(rule_memory=cast_like(memory, state.rule_memory))
        state = state.with_status(fired, Status.STOPPED)
    return state, entry, fired


def _can_blow_up(problem: Problem) -> bool:
    return not (problem.method.traits.is_monotone or problem.method.traits.backs_off)


def _with_trend(epoch: Epoch, is_lowest: Scalar) -> State:
    problem, trend, loss = epoch.problem, epoch.after.trend, epoch.epoch_loss
    run_of = lambda holds, count: select(holds, count + 1, 0 * count)
    changes = {"previous": loss, "lowest": select(is_lowest, loss, trend.lowest)}
    if problem.method.traits.is_monotone:
        changes["since_lowest"] = run_of(~is_lowest, trend.since_lowest)
    if _can_blow_up(problem):
        changes["rising"] = run_of(loss > trend.previous, trend.rising)
    if problem.tolerance is not None:
        eps = float(jnp.finfo(loss.dtype).eps)
        changes["level"] = run_of(triggers.is_level(loss, trend.previous, eps), trend.level)
    if watches_last_move(problem) and epoch.last_move is not None:
        changes["last_move"] = l1_norm(epoch.last_move).astype(loss.dtype)
    return epoch.after.with_trend(**changes)


def watches_last_move(problem: Problem) -> bool:
    """Batches in a fixed order end each epoch where it began, however far they roam within it."""
    batching = problem.batching
    return problem.tolerance is not None and not (batching.is_full or batching.shuffle)


def _has_settled(epoch: Epoch, state: State) -> Scalar:
    problem, trend = epoch.problem, state.trend
    is_monotone = problem.method.traits.is_monotone
    # The one reaches the very bottom within a few steps; the other is often level by chance.
    strict = is_monotone or not problem.is_exact
    settled = triggers.has_settled(
        epoch.epoch_loss, epoch.previous_loss, trend.first - trend.lowest, problem.tolerance, strict
    )
    if is_monotone:
        settled |= triggers.is_long_without_gain(trend.since_lowest, state.clock.epoch)
    return settled | epoch.is_last


def _validated(state: State, point: Point, score: Scalar, held_out: HeldOut) -> State:
    trend = state.trend
    is_best = held_out.beats(score, trend.lowest_validation)
    waited = select(is_best, 0 * trend.since_lowest_validation, trend.since_lowest_validation + 1)
    state = state._replace(best=select(is_best, point, state.best)).with_trend(
        lowest_validation=select(is_best, score, trend.lowest_validation),
        since_lowest_validation=waited,
    )
    return state.with_status(waited >= held_out.patience, Status.STOPPED)

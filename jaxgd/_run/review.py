"""The closer looks that the loop pauses for. They compile nothing unless a run gets that far."""

import functools

from jaxgd._backend import Scalar, cond, like_xla, namespace, select
from jaxgd._loop.problem import Problem
from jaxgd._loop.state import Point, State
from jaxgd._objective.landscape import real_size
from jaxgd._staging import lockstep
from jaxgd._status import MAYBE_CONVERGED, MAYBE_DIVERGED, MOST_STEPS, RUNNING, Status
from jaxgd._trees import all_finite, difference, l1_norm
from jaxgd._verdict import divergence, triggers
from jaxgd._verdict.feasibility import check_if_feasible
from jaxgd._verdict.optimality import Report, Standard


def review(problem: Problem, state: State) -> State:
    status = state.status
    with like_xla():
        if problem.tolerance is not None:
            look = functools.partial(_minimum_in_place, problem)
            state = lockstep.when(status == MAYBE_CONVERGED, look, state)
        if not problem.method.traits.is_monotone:
            look = functools.partial(problem.apply, _divergence)
            state = lockstep.when(status == MAYBE_DIVERGED, look, state)
    return state


def _minimum_in_place(problem: Problem, state: State) -> State:
    """The long arrays stay where they are, unless the method starts afresh."""
    fetched = problem.fetch(state)
    judged = _minimum(problem, fetched)
    if judged.method is not fetched.method:
        return judged
    return state._replace(status=judged.status, trend=judged.trend)


def _minimum(problem: Problem, state: State) -> State:
    state = state.with_status(True, RUNNING)
    judge = functools.partial(_judged, problem)
    if state.epoch_start is None:
        return judge(state)
    moved = l1_norm(difference(state.params, state.epoch_start)) + state.trend.last_move
    size = l1_norm(state.params) + l1_norm(state.origin.params)
    at_rest = triggers.is_at_rest(moved, size, state.trend.previous, problem.tolerance)
    return lockstep.when(at_rest, judge, _postponed(problem, state, ~at_rest, 1))


def _postponed(problem: Problem, state: State, condition: Scalar, passes: int) -> State:
    """Spaces the reviews so that their cost stays a small share of the run's."""
    xp, step = namespace(state.clock), state.clock.step
    wait = xp.maximum(step // 4, min(passes * problem.batching.steps, MOST_STEPS))
    due = step + xp.minimum(wait, MOST_STEPS - step)
    return state.with_trend(next_review=select(condition, due, state.trend.next_review))


def verdict(problem: Problem, state: State) -> Report:
    trend, is_monotone = state.trend, problem.method.traits.is_monotone
    stuck = _is_level(problem, state) | _is_without_gain(state)
    resolutions = problem.settings.resolutions
    standard = Standard(
        tol=problem.tolerance,
        resolutions=list(resolutions if len(set(resolutions)) > 1 else resolutions[:1]),
        start=state.origin.params,
        achieved=abs(trend.first - trend.lowest),
        stuck=stuck,
        exhausted=stuck & is_monotone,
        seeks_lower=is_monotone,
    )
    params, on_host = problem.point(state).params, problem.settings.algebra_on_host
    report = check_if_feasible(problem.loss(state), problem.limits, params, standard, on_host)
    return problem.fetch(report)


def _is_level(problem: Problem, state: State) -> Scalar:
    # At a user's rate the loss may be level for long and still be moving.
    patience = 0 if problem.method.traits.is_monotone else state.clock.epoch // 8
    return state.trend.level >= triggers.STUCK_AFTER + patience


def _is_without_gain(state: State) -> Scalar:
    return triggers.is_long_without_gain(state.trend.since_lowest, state.clock.epoch)


def _judged(problem: Problem, state: State) -> State:
    clock, trend, is_monotone = state.clock, state.trend, problem.method.traits.is_monotone
    report, params = verdict(problem, state), state.params
    scheduled = clock.step >= trend.next_review  # as opposed to a last look at the budget's end
    passes = 1 if is_monotone else 8 + min(real_size(params), 64)
    state = _postponed(problem, state, scheduled, passes)
    if is_monotone:
        # With a level loss the gradients may still be leading somewhere.
        is_exhausted = _is_level(problem, state) & problem.method.is_exhausted(state.method)
        still = is_exhausted | _is_without_gain(state)
        stalled = state.with_status(scheduled & still, Status.STALLED)
        escapes = scheduled & report.found_lower & (not problem.on_all_rows.gradients)
        state = cond(escapes, lambda: _restarted(problem, state, report), lambda: stalled)
    state = state.with_status(report.is_minimum, Status.CONVERGED)
    return state.with_status(~all_finite(params), Status.DIVERGED)


def _restarted(problem: Problem, state: State, report: Report) -> State:
    zero, loss = 0 * state.trend.level, problem.loss(state)
    params = problem.method.start(report.lower, loss, problem.limits)
    state = state._replace(params=params, method=problem.method.init(params, loss))
    return state.with_trend(since_lowest=zero, level=zero)


def _divergence(problem: Problem, state: State) -> State:
    """After a loss that soared, or that was not finite."""
    state, trend = state.with_status(True, RUNNING), state.trend
    measure = lambda params: problem.measure(state, Point(params, state.model), problem.on_all_rows)
    xp, diverged = namespace(state.params), ~all_finite(state.params)
    if problem.method.traits.backs_off:
        # Backing off mends a step that went too far, but must not hide bad rows or a bad start.
        diverged |= ~xp.isfinite(measure(state.origin.params))
        return state.with_status(diverged, Status.DIVERGED)

    soared = divergence.has_soared(trend.previous, trend.first, trend.lowest, trend.rising)
    soared &= state.clock.epoch > 0
    if problem.batching.steps > 1:  # an optimizer may skip some batches, but not a whole epoch
        diverged |= xp.isnan(trend.previous)
    blown_up = soared & divergence.has_blown_up(state.params, state.best.params)
    if not problem.is_exact:
        confirm = lambda: divergence.is_far_worse(
            measure(state.params), measure(state.origin.params), trend.lowest
        )
        blown_up = cond(blown_up, confirm, lambda: blown_up)
    # After a false alarm, the next must be as far above this one.
    state = state.with_trend(first=select(soared, abs(trend.previous) / 100, trend.first))
    return state.with_status(diverged | blown_up, Status.DIVERGED)

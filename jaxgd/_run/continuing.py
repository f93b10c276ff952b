"""The one way to go on with a run: for `resume`, a checkpoint, or a callback's `replace`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Scalar, cond, namespace, select
from jaxgd._data.source import Source
from jaxgd._loop import history
from jaxgd._loop.problem import Problem
from jaxgd._loop.state import Clock, Point, State
from jaxgd._result.record import Outcome
from jaxgd._status import MAYBE_CONVERGED, RUNNING, Status
from jaxgd._trees import alike, all_finite, cast_like

_SAME_WITHIN = 100  # machine epsilons: two programs for one loss may round differently


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Change:
    """What may differ from when the state was made. Budgets, rules and batches always may."""

    loss: bool = False  # its data or constraints too
    data: bool = False  # known to differ, whereas `loss` only may
    point: bool = False
    ending: bool = True  # without this, a run that had ended stays as it ended


def mismatch(old: State, fresh: State) -> str | None:
    """The first thing in which `old` cannot stand in for `fresh`."""
    matches = {
        "parameters": alike(old.params, fresh.params),
        "optimizer": alike(old.method, fresh.method),
        "model state": alike(old.model, fresh.model),
        "choice of path, aux or validation": alike(
            old.history, fresh.history, lambda b: b.shape[1:]
        ),
    }
    return next((name for name, same in matches.items() if not same), None)


def with_loader_rows(old: State, problem: Problem, source: Source) -> State:
    """A loader's row count says only how far it was read, so a place in its epoch still holds."""
    if not source.rereads_loader or old.clock.batch >= problem.batching.steps:
        return old
    batching = np.array([problem.batching.rows, old.origin.batching[1]], np.int32)
    return old._replace(origin=old.origin._replace(batching=batching))


def continued(
    problem: Problem, old: State, fresh: State, change: Change, ended: Outcome | None = None
) -> State:
    """`old`, fit to go on under `problem`, whose own first state is `fresh`.

    `ended` is what the earlier call reported, which tells whether the loss has really changed.
    """
    state = _under_new_batches(old, fresh)._replace(
        rule_memory=(old if alike(old.rule_memory, fresh.rule_memory) else fresh).rule_memory,
        history=history.enlarged(old.history, history.capacity_of(fresh.history)),
    )
    if change.loss or change.point:
        state = _forget_losses(problem, state, change.point)
    if problem.rule is not None and jax.tree.leaves(state.rule_memory):
        is_stale = change.data
        if ended is not None:
            is_stale = _differs(
                problem.measure(state, Point(ended.params, ended.model)), ended.loss
            )
        blank = cast_like(problem.rule.memory, state.rule_memory)
        state = state._replace(rule_memory=select(is_stale, blank, state.rule_memory))
    if change.ending:
        # A verdict on other terms says nothing about these, but the point deserves a look.
        judged = (old.status == Status.CONVERGED) & (problem.tolerance is not None)
        state = state.with_status(True, RUNNING).with_status(judged, MAYBE_CONVERGED)
    return state.with_status(~all_finite(old.params), Status.DIVERGED)


def _under_new_batches(old: State, fresh: State) -> State:
    """An open epoch is closed early if it would now be cut in other places."""
    clock = old.clock
    recut = (old.origin.batching != fresh.origin.batching).any() & (clock.batch > 0)
    closed = Clock(clock.step, clock.epoch + 1, 0 * clock.batch), fresh.sums
    clock, sums = select(recut, closed, (clock, old.sums))
    return old._replace(
        clock=clock,
        sums=sums,
        epoch_start=fresh.epoch_start and (old.epoch_start or old.params),
        origin=old.origin._replace(batching=fresh.origin.batching),
    )


def _forget_losses(problem: Problem, state: State, moved: bool) -> State:
    xp, trend = namespace(state.params), state.trend
    params = problem.limits.feasible(state.params) if problem.limits.is_box else state.params
    params = problem.method.start(params, problem.loss(state), problem.limits)
    method = problem.method.reset(state.method, params if moved else None)
    state = state._replace(params=params, method=method).with_trend(
        lowest=xp.full_like(trend.lowest, xp.inf), since_lowest=0 * trend.since_lowest
    )
    if moved:
        state = state._replace(origin=state.origin._replace(params=params))
    if problem.held_out is None:
        return state
    again, old = lambda: problem.validate(state, state.best), trend.lowest_validation
    lowest, waited = cond(xp.isinf(old), lambda: old, again), trend.since_lowest_validation
    if not problem.settings.stochastic:  # or it would differ each time
        waited = select(_differs(lowest, old), 0 * waited, waited)
    return state.with_trend(lowest_validation=lowest, since_lowest_validation=waited)


def _differs(loss: Scalar, earlier: Scalar) -> Scalar:
    """False if either is unknown."""
    margin = _SAME_WITHIN * float(jnp.finfo(loss.dtype).eps) * abs(earlier)
    return abs(loss - earlier) > margin

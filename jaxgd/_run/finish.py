"""From the last state to the point that is reported."""

import numpy as np

from jaxgd._backend import Scalar, cond, into, like_xla, namespace, select
from jaxgd._loop.problem import Problem
from jaxgd._loop.state import Point, State
from jaxgd._objective import derivatives
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.loss import Loss
from jaxgd._result.record import Outcome
from jaxgd._run.review import verdict
from jaxgd._staging import lockstep
from jaxgd._status import RUNNING, Status
from jaxgd._trees import all_finite
from jaxgd._verdict import diagnosis, divergence
from jaxgd._verdict.diagnosis import Cause, Diagnosis
from jaxgd._verdict.feasibility import violation


def finish(problem: Problem, state: State) -> tuple[State, Outcome]:
    outcome, unfit = problem.apply(_outcome, state)

    def recover(ending: tuple[State, Outcome]) -> tuple[State, Outcome]:
        state = problem.apply(_fallen_back, *ending)
        return state, problem.apply(_outcome, state)[0]

    return lockstep.when(unfit, recover, (state, outcome))


def _outcome(problem: Problem, state: State) -> tuple[Outcome, Scalar]:
    """Also whether it may be unfit to report."""
    xp, trend, point = namespace(state.params), state.trend, problem.point(state)
    status = xp.where(state.status <= RUNNING, np.int32(Status.BUDGET), state.status)
    if problem.held_out is not None:
        lowest = trend.lowest_validation
        earlier = xp.isfinite(lowest) & ~(problem.validate(state, point) <= lowest)
        if problem.held_out.rows is None:
            earlier &= status != Status.CONVERGED
        point = select(earlier, state.best, point)
        status = xp.where(earlier & (status == Status.CONVERGED), np.int32(Status.STOPPED), status)
    loss = _final_loss(problem, state, point)
    unfit = (status == Status.DIVERGED) | ~xp.isfinite(loss) | ~all_finite(point.params)
    if not problem.is_exact:
        risen = (status == Status.BUDGET) & (state.clock.step > 0) & (loss > trend.first)
        has_left = lambda: divergence.has_left_its_start(point.params, state.origin.params)
        unfit |= cond(risen, has_left, lambda: risen)
    return Outcome(*point, loss, status, trend.first), unfit


def _final_loss(problem: Problem, state: State, point: Point) -> Scalar:
    if not problem.steps_on_host or problem.evaluation is not None:
        return problem.measure(state, point)
    landscape = Landscape(problem.loss(state), problem.limits, point.params)  # compiled already
    return landscape.value(landscape.flatten(point.params)).astype(state.trend.first.dtype)


def _fallen_back(problem: Problem, state: State, outcome: Outcome) -> State:
    """Back to the best point, unless a closer look clears the run."""
    xp, loss, start = namespace(state.params), problem.loss(state), state.origin.params
    measure = lambda params, model: problem.measure(
        state, Point(params, model), problem.on_all_rows
    )
    at_start, at_best = measure(start, state.best.model), measure(*state.best)

    sound = (state.status != Status.DIVERGED) & all_finite(outcome.params)
    far_worse = divergence.is_far_worse(measure(*outcome[:2]), at_start, state.trend.lowest)
    cleared = xp.isfinite(outcome.loss) & ~far_worse
    if not (problem.batching.is_full or problem.method.traits.backs_off):
        # The loss may be not finite only on rows that the optimizer skipped.
        gradient = into(xp, derivatives.gradient_program(loss, state.params)(state.params)[1])
        cleared |= ~all_finite(gradient) & ~xp.isfinite(at_start)

    # An epoch's mean loss says little about any one point in it.
    usable = all_finite(state.best.params) & ((at_best <= at_start) | problem.is_exact)
    params = select(usable | xp.isfinite(state.trend.lowest_validation), state.best.params, start)
    fallen_back = lambda: state._replace(
        params=params,
        model=state.best.model,
        method=problem.method.init(params, loss),
        epoch_start=state.epoch_start and params,
    ).with_status(True, Status.DIVERGED)
    return cond(sound & cleared, lambda: state, fallen_back)


def diagnose(problem: Problem, state: State, status: Status) -> Diagnosis:
    if problem.limits.relations is not None and status not in (Status.CONVERGED, Status.DIVERGED):
        point = problem.fetch(state.params)
        is_violated, worst = violation(problem.loss(state), problem.limits, point)
        if is_violated:
            return diagnosis.found(Cause.INFEASIBLE, row=worst)
    if status not in (Status.DIVERGED, Status.STALLED):
        return Diagnosis()
    state = problem.fetch(state)
    loss, trend, origin = problem.loss(state), state.trend, state.origin
    with like_xla():
        # Before its first step, a method may have moved the start onto the constraints.
        is_moved = problem.limits.relations is not None and state.clock.step == 0
        start = state.params if is_moved else origin.params
        if status == Status.DIVERGED and (fault := diagnosis.fault_at_start(loss, start)):
            return fault
        if divergence.is_unbounded(*map(float, (trend.first, trend.lowest, trend.previous))):
            return diagnosis.found(Cause.UNBOUNDED)
        if status == Status.STALLED:
            return diagnosis.why_stalled(loss, state.params, verdict(problem, state))
        loss = Loss(problem.on_batches, problem.rows, loss.context)
        return diagnosis.stable_rate(loss, state.params, problem.batching, origin.seed)

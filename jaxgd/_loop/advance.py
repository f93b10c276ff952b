"""The one loop. It is compiled, unless its method can step on the host or it reads a loader."""

import jax
import numpy as np

from jaxgd._backend import Array, Scalar, cond, like_xla, namespace, select, while_loop
from jaxgd._loop import history
from jaxgd._loop.loader_steps import full_step, mini_batch_steps, stepped
from jaxgd._loop.monitors import UNKNOWN, Epoch, close_epoch, history_entry
from jaxgd._loop.problem import Problem
from jaxgd._loop.state import Clock, Origin, Point, State, Sums
from jaxgd._loop.steps import batch_step
from jaxgd._staging import lockstep
from jaxgd._staging.cache import bound
from jaxgd._status import MAYBE_DIVERGED, MOST_STEPS, RUNNING, Status
from jaxgd._trees import Tree, all_finite, cast_like, zeros_like


def advance(problem: Problem, state: State, until: Scalar, end: Scalar, donate: bool) -> State:
    """Steps on to step `until`, unless the run ends or needs a review. The budget ends at `end`.

    On the host it may overwrite the arrays of `state`; when compiled, only with `donate`. With
    a loader it goes no further than the epoch's end, and writes nothing until all has been read.
    """
    if problem.steps_on_host:
        with like_xla():
            return _advance(problem, state, state.origin, until, end)
    if problem.settings.reads_loader:
        with like_xla():
            due = _is_due(state, until)
            return _trip(problem, state, state.origin, until, end, None) if due else state
    program = bound(_advance, problem, donate=donate, effort=problem.settings.effort)
    new = program(state.without_origin(), state.origin._replace(params=[]), until, end)
    return new._replace(origin=state.origin)


def _advance(problem: Problem, state: State, origin: Origin, until: Scalar, end: Scalar) -> State:
    def unfinished(state: State) -> Scalar:
        due = _is_due(state, until)
        if not problem.settings.is_traced:
            return due
        return lockstep.any_run(due) & (lockstep.least(state.status) >= RUNNING)

    def trips(state: State) -> State:
        state = _trip(problem, state, origin, until, end, None)
        for _ in range(problem.settings.unroll - 1 if problem.batching.is_full else 0):
            state = _trip(problem, state, origin, until, end, unfinished(state))
        return state

    return while_loop(unfinished, trips, state)


def _is_due(state: State, until: Scalar) -> Scalar:
    return (state.status == RUNNING) & (state.clock.step < until)


def _trip(
    problem: Problem,
    state: State,
    origin: Origin,
    until: Scalar,
    end: Scalar,
    wanted: Scalar | None,
) -> State:
    """An epoch, or part of one. With `wanted` false it changes nothing."""
    clock, active = (
        _furthest_behind(state, until) if problem.settings.is_traced else (state.clock, None)
    )
    old = state._replace(history={}).without_origin()
    new = old._replace(clock=clock, status=np.int32(RUNNING), origin=origin)
    if problem.batching.is_full:
        new, entry = _full_batch(problem, new, end)
    else:
        new, entry = _mini_batches(problem, new, until, end)
    new = new._replace(recorded=clock.epoch + 1).without_origin()

    slot = history.slot_of(clock.epoch, history.capacity_of(state.history))
    kept = lambda: (old, history.entry_at(state.history, slot))
    if active is not None:
        new, entry = lockstep.if_active(active, (new, entry), kept())
    if wanted is not None:
        new, entry = select(wanted, (new, entry), kept())
    return new._replace(history=history.written(state.history, slot, entry), origin=state.origin)


def _furthest_behind(state: State, until: Scalar) -> tuple[Clock, Scalar]:
    """Under `vmap`, the one clock that the next trip goes by, and the runs that are at it."""
    due = _is_due(state, until)
    active = due & (state.clock.step == lockstep.least(select(due, state.clock.step, MOST_STEPS)))
    counts = (lockstep.least(lockstep.if_active(active, n, MOST_STEPS)) for n in state.clock)
    return Clock(*counts), active


def _next_epoch(clock: Clock, steps: int) -> Clock:
    return Clock(clock.step + steps, clock.epoch + 1, 0 * clock.batch)


def _full_batch(problem: Problem, before: State, end: Scalar) -> tuple[State, Tree]:
    state, step = full_step(problem, before)
    state = state._replace(clock=_next_epoch(before.clock, 1))
    means = cast_like((step.outputs.value, step.outputs.aux), state.sums.epoch)
    epoch = Epoch(problem, Point(before.params, before.model), state, means, *step[3:])
    state, entry, fired = close_epoch(epoch, end)
    broken = ~namespace(means).isfinite(means[0])
    if not problem.is_exact:
        return state.with_status(broken, MAYBE_DIVERGED), entry

    # A rule judged the point before the step, so the run stays there.
    stay = state._replace(params=before.params, method=before.method, clock=before.clock)
    state = select(fired, stay.with_trend(previous=before.trend.previous), state)
    if problem.method.traits.is_monotone:  # it would not step, so the loss would never show this
        broken |= ~all_finite(step.gradient)
    state = state._replace(clock=select(broken, before.clock, state.clock))
    return state.with_status(broken, Status.DIVERGED), entry


def _mini_batches(problem: Problem, state: State, until: Scalar, end: Scalar) -> tuple[State, Tree]:
    batching, clock, skipped = problem.batching, state.clock, state.sums.skipped
    start = state.epoch_start and select(clock.batch == 0, state.params, state.epoch_start)
    stop = clock.batch + namespace(clock).minimum(until - clock.step, batching.steps - clock.batch)
    state = state._replace(epoch_start=start)
    state, last, last_batch, reached = mini_batch_steps(problem, state, stop)

    def means_of(sums: Sums, taken: Scalar) -> Tree:
        def mean(block: Array, epoch: Array) -> Array:
            whole, shortfall = (
                n.astype(block.dtype) for n in (taken - sums.skipped, sums.shortfall)
            )
            return (block + epoch) / (whole - shortfall / batching.size)

        return jax.tree.map(mean, sums.block, sums.epoch)

    def watched(new: State, sums: Tree) -> State:
        suspect = (sums.skipped > skipped) & (new.status <= RUNNING)
        return new.with_status(suspect, MAYBE_DIVERGED)

    def close() -> tuple[State, Tree]:
        new, final = state, last
        if last_batch is not None:
            new, final = stepped(batch_step, problem, state, last_batch)
        assert final is not None
        sums, means = new.sums, means_of(new.sums, batching.steps)
        clock = _next_epoch(new.clock, batching.steps - batching.hot_steps)
        new = new._replace(clock=clock, sums=zeros_like(sums, namespace(sums)))
        new, entry, _ = close_epoch(
            Epoch(problem, Point(start or new.params, new.model), new, means, *final), end
        )
        return watched(new, sums), entry

    def pause() -> tuple[State, Tree]:
        means = means_of(state.sums, state.clock.batch)
        rate = problem.method.rate(state.method, state.clock.step - 1)
        return watched(state, state.sums), history_entry(problem, means, start or [], UNKNOWN, rate)

    return cond(reached == batching.steps, close, pause)

"""The one driver: it alternates the loop's segments with reviews, and then finishes."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxgd._backend import Scalar, to_host, while_loop
from jaxgd._data import processes
from jaxgd._data.placement import Placement
from jaxgd._loop.advance import advance
from jaxgd._loop.problem import Problem
from jaxgd._loop.state import Clock, State
from jaxgd._objective.layout import Layout
from jaxgd._result.record import Metrics, Outcome, Record
from jaxgd._run import interrupts
from jaxgd._run.finish import diagnose, finish
from jaxgd._run.review import review
from jaxgd._staging import lockstep
from jaxgd._status import RUNNING, Status
from jaxgd._trees import detached
from jaxgd._verdict.diagnosis import Diagnosis

_SEGMENT_SECONDS = 0.25  # so that the bar moves and Ctrl-C answers
_FASTEST_GROWTH = 256


def is_unfinished(state: State, end: Scalar) -> Scalar:
    due = (state.status == RUNNING) & (state.clock.step < end)
    return lockstep.any_run(due | (state.status < RUNNING))


def run_whole(problem: Problem, state: State, end: Scalar) -> tuple[State, Outcome]:
    """A run with no hooks and no pauses, which is all that `jit` and `vmap` allow."""
    # How long a search takes varies widely, and a CPU gains little from many at once.
    is_uneven = problem.method.traits.is_monotone and problem.on_all_rows.platform == "cpu"
    return (_run_in_groups if is_uneven else _run_whole)(problem, state, end)


def _run_whole(problem: Problem, state: State, end: Scalar) -> tuple[State, Outcome]:
    def segment(now: State) -> State:
        # The origin stays out of the carry, so that a seed shared by all runs remains so.
        now = advance(problem, now._replace(origin=state.origin), end, end, donate=False)
        return review(problem, now).without_origin()

    last = while_loop(lambda now: is_unfinished(now, end), segment, state.without_origin())
    return finish(problem, last._replace(origin=state.origin))


_run_in_groups = lockstep.in_small_groups(_run_whole)


@dataclasses.dataclass
class Run:
    """A run between two segments. Hooks may change `problem`, `state` and `metrics`."""

    problem: Problem
    state: State
    end: int
    layout: Layout
    placement: Placement
    metrics: dict[str, tuple[list[int], list[Any]]]
    can_fail: bool  # in mid-segment, as a loader can; then the state before it must survive
    _owned: State | None = None  # as the loop left it, so that nobody else holds its arrays

    @property
    def clock(self) -> Clock:
        return Clock(*(int(count) for count in self.state.clock))

    def agreed(self, value: int) -> int:
        """The least of all processes' values: whatever a wall clock decides, they must all do."""
        return processes.least(self.placement.mesh, value)

    @property
    def is_intact(self) -> bool:
        """False only if the device failed in a segment that was overwriting the state."""
        leaves = jax.tree.leaves(self.state)
        return not any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves)

    def advance(self, until: int) -> None:
        # On the host, steps write in place whether or not the state is donated.
        keep = self.state is not self._owned or (self.can_fail and self.problem.steps_on_host)
        state = self._copy_of_state() if keep else self.state
        # Between the call and its return, the only state is the one being overwritten.
        with interrupts.deferred(signal.SIGINT):
            donate = not self.can_fail
            state = advance(self.problem, state, np.int32(until), np.int32(self.end), donate)
            try:
                # With these on the host, testing them starts no computation on the device.
                clock, status = to_host((state.clock, state.status))
            except KeyboardInterrupt:
                self.state = state if donate else self.state
                raise
            self.state = self._owned = state._replace(clock=clock, status=status)

    def review(self) -> None:
        if int(self.state.status) < RUNNING:
            old, self.state = self.state, review(self.problem, self.state)
            # A review keeps no arrays, but those of a method that it restarts may be shared.
            is_owned = old is self._owned and self.state.method is old.method
            self._owned = self.state if is_owned else None

    def _copy_of_state(self) -> State:
        stepping = self.state.without_origin()
        if self.problem.steps_on_host or self.problem.settings.reads_loader:
            copy = detached(to_host(stepping))
            return copy._replace(origin=to_host(self.state.origin))
        return self.placement.copy(stepping)._replace(origin=self.placement.put(self.state.origin))

    def recorded_metrics(self) -> Metrics:
        return {
            name: (np.array(at), np.array(values)) for name, (at, values) in self.metrics.items()
        }

    def record(self) -> Record:
        with self.placement.as_default():  # it may be asked for long after the call
            state, outcome = finish(self.problem, self.state)
            diagnosis = diagnose(self.problem, state, Status(int(outcome.status)))
        return self._record_of(state, outcome, diagnosis)

    def unmeasured_record(self) -> Record:
        """The run as it stands, with NaN for the loss. It reads no data."""
        state, first = self.state, self.state.trend.first
        point = self.problem.point(self.problem.fetch(state))
        status = np.int32(Status.BUDGET if state.status <= RUNNING else state.status)
        outcome = Outcome(*point, np.full((), np.nan, first.dtype), status, first)
        return self._record_of(state, outcome, Diagnosis())

    def _record_of(self, state: State, outcome: Outcome, diagnosis: Diagnosis) -> Record:
        params, model, loss = self.placement.for_user(outcome[:3])
        outcome = outcome._replace(params=params, model=model, loss=loss)
        return Record.of(self.layout, state, outcome, diagnosis, self.recorded_metrics())


class Hook(contextlib.AbstractContextManager[Any]):
    def next_stop(self, run: Run) -> int:
        """The step at which the next segment must end, at the latest."""
        return run.end

    def after_segment(self, run: Run) -> None:
        pass

    def __exit__(self, *error: Any) -> None:
        pass


def next_length(length: int, taken: int, seconds: float) -> int:
    """Steps for the next segment, after one that was allowed `length`."""
    return max(1, min(int(taken * _SEGMENT_SECONDS / seconds), length * _FASTEST_GROWTH, 2**30))


def drive(run: Run, hooks: Sequence[Hook]) -> None:
    """Where segments end depends on the time, but the numbers do not."""
    length = 1
    run.problem.expect_to_measure(run.state)
    run.review()
    while run.state.status == RUNNING and (step := run.clock.step) < run.end:
        began = time.perf_counter()
        run.advance(min(step + length, run.end, *(hook.next_stop(run) for hook in hooks)))
        length = run.agreed(next_length(length, run.clock.step - step, time.perf_counter() - began))
        run.review()
        for hook in hooks:
            hook.after_segment(run)

"""Calls the compiled loop one segment at a time, with the hooks in between."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxgd._api.prepare import Prepared
from jaxgd._loop.advance import advance
from jaxgd._loop.state import RUNNING, Clock, Problem, State, Status
from jaxgd._result.result import Record
from jaxgd._run.finish import finish
from jaxgd._run.review import review
from jaxgd._verdict.diagnosis import Diagnosis, why_diverged, why_stalled

_SEGMENT_SECONDS = 0.25
_FASTEST_GROWTH = 256


@dataclasses.dataclass
class Run:
    """A run between two segments. Hooks may change `problem`, `state` and `metrics`."""

    prepared: Prepared
    problem: Problem
    state: State
    end: int
    metrics: dict[str, tuple[list[int], list[Any]]]

    @property
    def clock(self) -> Clock:
        return Clock(*(int(count) for count in self.state.clock))

    def agreed(self, value: int) -> int:
        """The least of all processes' values: whatever a wall clock decides, they must all do."""
        mesh = self.prepared.placement.mesh
        if mesh is None or not mesh.is_multi_process:
            return value
        from jax.experimental import multihost_utils

        return int(multihost_utils.process_allgather(np.int32(value)).min())

    def recorded_metrics(self) -> dict[str, tuple[Any, Any]]:
        return {
            name: (np.array(at), np.array(values)) for name, (at, values) in self.metrics.items()
        }

    def record(self) -> Record:
        state, outcome = finish(self.problem, self.state)
        explain = {Status.DIVERGED: why_diverged, Status.STALLED: why_stalled}.get(
            Status(int(outcome.status))
        )
        diagnosis = Diagnosis() if explain is None else explain(self.problem, state)
        return Record.of(self.prepared.layout, state, outcome, diagnosis, self.recorded_metrics())


class Hook(contextlib.AbstractContextManager[Any]):
    def next_stop(self, run: Run) -> int:
        """The step at which the next segment must end, at the latest."""
        return run.end

    def after_segment(self, run: Run) -> None:
        pass

    def __exit__(self, *error: Any) -> None:
        pass


def drive(run: Run, hooks: Sequence[Hook]) -> None:
    run.state, length = _reviewed(run.problem, run.state), 1
    while run.state.status == RUNNING and (step := int(run.state.clock.step)) < run.end:
        until = min(step + length, run.end, *(hook.next_stop(run) for hook in hooks))
        began = time.perf_counter()
        state = advance(run.problem, run.state, np.int32(until), np.int32(run.end))
        taken = int(state.clock.step) - step
        fits = int(taken * _SEGMENT_SECONDS / (time.perf_counter() - began))
        length = run.agreed(max(1, min(fits, length * _FASTEST_GROWTH, 2**30)))
        run.state = _reviewed(run.problem, state)
        for hook in hooks:
            hook.after_segment(run)


def _reviewed(problem: Problem, state: State) -> State:
    # With the status on the host, testing it starts no computation on the device.
    on_host = lambda state: state._replace(status=np.asarray(state.status))
    return on_host(review(problem, on_host(state)))

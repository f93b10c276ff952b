"""The state that a call starts from: a fresh one, or that of the run it resumes."""

import dataclasses

import jax
import numpy as np

from jaxgd._api.prepare import Prepared
from jaxgd._backend import Scalar
from jaxgd._loop import history
from jaxgd._loop.state import State
from jaxgd._result.result import Result
from jaxgd._run.begin import begin
from jaxgd._run.continuing import Change, continued, mismatch, with_loader_rows
from jaxgd._trees import is_traced


def first_state(prepared: Prepared, resume: Result | None) -> tuple[State, Scalar]:
    problem, budget, per_epoch = prepared.problem, prepared.budget, prepared.problem.batching.steps
    if resume is None:
        end = budget.end(per_epoch)
        return _fresh_state(prepared, int(end) // per_epoch), end

    record = resume._record
    if record.state is None:
        raise ValueError("A loaded result cannot be resumed. Repeat its call with checkpoint=.")
    if resume._notes.sign != problem.settings.sign:
        raise ValueError("resume comes from minimize and this is maximize, or the reverse.")
    old, epochs = record.state._replace(history=record.history), None
    if not is_traced(old.clock) and not np.ndim(old.clock.epoch):
        epochs = int(old.clock.epoch) + int(budget.end(per_epoch)) // per_epoch + 1
    fresh = _fresh_state(prepared, epochs)
    same_layout = record.layout.trained == prepared.layout.trained
    if difference := mismatch(old, fresh) if same_layout else "parameters":
        raise ValueError(
            f"resume comes from a run that differs in its {difference}. To start afresh from where"
            " it ended, pass its .params as params and leave out resume."
        )
    old = with_loader_rows(old, problem, prepared.sources[0])
    state = problem.apply(continued, prepared.placement.put(old), fresh, Change(loss=True))
    step, _, batch = state.clock if is_traced(state) else jax.device_get(state.clock)
    return state, budget.end(per_epoch, step, batch)


def _fresh_state(prepared: Prepared, epochs: int | None) -> State:
    """With a history for so many whole epochs and part of another."""
    is_traced = prepared.problem.settings.is_traced
    free_bytes = 0 if is_traced else history.FREE_BYTES  # under vmap each run has one
    # Rounded up, so that budgets of about one size share a program.
    room = None if epochs is None else 2 ** max(epochs, 127 if is_traced else 0).bit_length()
    start = dataclasses.replace(prepared.start, epochs=room, free_bytes=free_bytes)
    return prepared.problem.apply(begin, start)

"""The state that a call starts from: a fresh one, or that of the run it resumes."""

import dataclasses

import jax
import numpy as np

from jaxgd._api.prepare import Prepared
from jaxgd._backend import Scalar
from jaxgd._checkpoint import schema
from jaxgd._loop import history
from jaxgd._loop.state import State
from jaxgd._methods.monotone import MonotoneState
from jaxgd._result.record import Outcome, Record
from jaxgd._result.result import Result
from jaxgd._run.begin import begin
from jaxgd._run.continuing import Change, continued, mismatch, with_loader_rows
from jaxgd._trees import alike, detached, is_traced


def first_state(prepared: Prepared, resume: Result | None) -> tuple[State, Scalar]:
    problem, budget, per_epoch = prepared.problem, prepared.budget, prepared.problem.batching.steps
    if resume is None:
        end = budget.end(per_epoch)
        return _fresh_state(prepared, int(end) // per_epoch), end

    record = resume._record
    if resume._notes.sign != problem.settings.sign:
        raise ValueError("resume comes from minimize and this is maximize, or the reverse.")
    epochs = None
    if not is_traced(record.clock) and not np.ndim(record.clock.epoch):
        epochs = int(record.clock.epoch) + int(budget.end(per_epoch)) // per_epoch + 1
    fresh = _fresh_state(prepared, epochs)
    if record.layout.trained != prepared.layout.trained:
        raise _differing("parameters")
    old, ended = _where_it_ended(record, prepared, fresh)
    old, ended = prepared.placement.adopt(
        (with_loader_rows(old, problem, prepared.sources[0]), ended)
    )
    state = problem.apply(continued, old, fresh, Change(loss=True), ended)
    step, _, batch = state.clock if is_traced(state) else jax.device_get(state.clock)
    return state, budget.end(per_epoch, step, batch)


def _where_it_ended(record: Record, prepared: Prepared, fresh: State) -> tuple[State, Outcome]:
    if isinstance(record.state, State):
        old = record.last_state()
        are_own = all(isinstance(state.method, MonotoneState) for state in (old, fresh))
        if are_own and not alike(old.method, fresh.method):
            old = old._replace(method=fresh.method)
        if difference := mismatch(old, fresh):
            raise _differing(difference)
        return old, record.outcome
    like = record.outcome._replace(params=fresh.params, model=fresh.model)
    loaded = schema.restored_state(prepared.problem.method, record.state, fresh)
    outcome = schema.restored(schema.OUTCOME, record.state, like)
    if loaded is None or outcome is None:
        raise _differing("parameters, optimizer, ema, model state, path, aux or validation")
    return loaded, outcome


def _differing(part: str) -> ValueError:
    return ValueError(
        f"resume comes from a run that differs in its {part}. To start afresh from where it ended,"
        " pass its .params as params and leave out resume."
    )


def _fresh_state(prepared: Prepared, epochs: int | None) -> State:
    """With a history for so many whole epochs and part of another."""
    is_traced = prepared.problem.settings.is_traced
    free_bytes = 0 if is_traced else history.FREE_BYTES  # under vmap each run has one
    # Rounded up, so that budgets of about one size share a program.
    room = None if epochs is None else 2 ** max(epochs, 127 if is_traced else 0).bit_length()
    model = prepared.start.model  # a run that takes no step hands it back
    model = model if is_traced else prepared.placement.copy(detached(model))
    start = dataclasses.replace(prepared.start, model=model, epochs=room, free_bytes=free_bytes)
    return prepared.problem.apply(begin, start)

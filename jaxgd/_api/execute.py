"""Takes a call from its arguments to its result, on the host or as one traced program."""

import contextlib
import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from jaxgd import _checks as checks
from jaxgd._api.call import Call, checked_extras
from jaxgd._api.first_state import first_state
from jaxgd._api.prepare import Prepared, notes_of, prepare
from jaxgd._checkpoint.saving import Saving, checked_checkpoint
from jaxgd._loop.state import State
from jaxgd._result.messages import Notes
from jaxgd._result.record import Record
from jaxgd._result.result import Result
from jaxgd._result.terms import Terms
from jaxgd._run import failures
from jaxgd._run.callbacks import Calling, checked_callbacks
from jaxgd._run.debugging import Debugging
from jaxgd._run.driver import Hook, Run, drive
from jaxgd._run.implicit import run_differentiably
from jaxgd._run.progress import Progress, is_watched
from jaxgd._run.replacing import DataReplacer
from jaxgd._status import MOST_STEPS, Status
from jaxgd._trees import Tree
from jaxgd._verdict.diagnosis import Diagnosis
from jaxgd._warnings import ConvergenceWarning, outside_level


class RunOptions(NamedTuple):
    """The arguments of `minimize` that concern the run rather than the problem."""

    callbacks: Any
    progress: Any
    resume: Any
    checkpoint: Any


def execute(call: Call, options: RunOptions) -> Result:
    options = RunOptions(
        checked_callbacks(options.callbacks),
        None if options.progress is None else checks.flag("progress", options.progress),
        checks.of_type("resume", options.resume, Result),
        checked_checkpoint(options.checkpoint),
    )
    prepared = prepare(call, None if options.resume is None else options.resume._record.clock)
    notes, terms = notes_of(call, prepared), terms_of(call, prepared)
    is_traced = prepared.problem.settings.is_traced
    if is_traced:
        _refuse_what_needs_the_host(prepared, options)
    with prepared.placement.as_default():
        with failures.unwrapping(prepared.sources):
            state, end = first_state(prepared, options.resume)
        if is_traced:
            state, outcome = run_differentiably(prepared.problem, state, end)
            record = Record.of(prepared.layout, state, outcome, Diagnosis(), {})
            return Result(record.without_infinities()._replace(terms=terms), notes)
        record = _on_host(call, prepared, state, int(end), options, notes)
    result = Result(_with_user_shardings(record, call.params)._replace(terms=terms), notes)
    out_of_steps = notes.default_budget or result.steps == MOST_STEPS
    if result.status in (Status.DIVERGED, Status.STALLED) or (
        result.status == Status.BUDGET and out_of_steps
    ):
        try:
            warnings.warn(result.message, ConvergenceWarning, stacklevel=outside_level())
        except ConvergenceWarning as error:  # the user's filters made it one
            failures.attach(error, result)
            raise
    return result


def terms_of(call: Call, prepared: Prepared) -> Terms:
    problem = prepared.problem
    terms = Terms.of(problem.limits, checked_extras(call), not problem.batching.is_full)
    return terms.without_infinities() if problem.settings.is_traced else terms


def _refuse_what_needs_the_host(prepared: Prepared, options: RunOptions) -> None:
    needs_host = {
        "callbacks": options.callbacks,
        "checkpoint": options.checkpoint,
        "data on disk or from a loader": any(source.is_streamed for source in prepared.sources),
    }
    for name in filter(needs_host.get, needs_host):
        raise ValueError(
            f"Inside jit, vmap, grad or sweep a run is one program, so it cannot use {name}."
        )


def _on_host(
    call: Call, prepared: Prepared, state: State, end: int, options: RunOptions, notes: Notes
) -> Record:
    earlier = {} if options.resume is None else options.resume._record.metrics
    metrics = {name: (list(steps), list(values)) for name, (steps, values) in earlier.items()}
    problem, sources = prepared.problem, prepared.sources
    can_fail = failures.can_fail(problem, sources)
    run = Run(problem, state, end, prepared.layout, prepared.placement, metrics, can_fail)
    retrace = lambda data: prepare(dataclasses.replace(call, data=data)).problem
    with_data = DataReplacer(sources[0].dataset, retrace)
    hooks: list[Hook] = [Calling(callback, with_data) for callback in options.callbacks]
    if prepared.placement.mesh is not None and any(source.feed for source in sources):
        hooks.insert(0, failures.CheckingReads(sources))
    hooks.append(Debugging())
    if options.progress or (options.progress is None and is_watched()):
        hooks.append(Progress(at_once=bool(options.progress)))
    with failures.unwrapping(sources):
        saving = options.checkpoint and Saving(options.checkpoint, run, sources, notes, with_data)
    with (
        failures.carrying_result(run, sources, notes),
        failures.unwrapping(sources),
        contextlib.ExitStack() as stack,
    ):
        drive(run, [stack.enter_context(hook) for hook in (*hooks, saving) if hook])
        sources[0].stop_reading()  # the rest of an open epoch is not wanted
        record = run.record()
        failures.check_reads(sources)
        if saving is not None:
            saving.save(record)
        return record


def _with_user_shardings(record: Record, given: Tree) -> Record:
    def reshard(leaf: jax.Array, like: Any) -> jax.Array:
        sharding = getattr(like, "sharding", None)
        return jax.device_put(leaf, sharding) if isinstance(sharding, NamedSharding) else leaf

    params = list(map(reshard, record.outcome.params, record.layout.pick(given)))
    return record._replace(outcome=record.outcome._replace(params=params))

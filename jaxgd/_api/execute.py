"""Takes a call from its arguments to its result, on the host or as one traced program."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxgd import _checks as checks
from jaxgd._api.call import Call
from jaxgd._api.prepare import Prepared, prepare
from jaxgd._checkpoint.saving import Saving, checked_checkpoint
from jaxgd._loop.state import MOST_STEPS, State, Status
from jaxgd._result.messages import Notes
from jaxgd._result.result import Record, Result
from jaxgd._run.begin import begin, carry_on
from jaxgd._run.callbacks import Calling, checked_callbacks
from jaxgd._run.driver import Hook, Run, drive
from jaxgd._run.implicit import run_differentiably
from jaxgd._run.progress import Progress, is_watched
from jaxgd._trees import Tree, alike, is_traced
from jaxgd._verdict.diagnosis import Diagnosis
from jaxgd._warnings import ConvergenceWarning, outside_level


class Oversight(NamedTuple):
    """The arguments of `minimize` that concern the run rather than the problem."""

    callbacks: Any
    progress: Any
    resume: Any
    checkpoint: Any


def execute(call: Call, oversight: Oversight) -> Result:
    oversight = Oversight(
        checked_callbacks(oversight.callbacks),
        None if oversight.progress is None else checks.flag("progress", oversight.progress),
        checks.of_type("resume", oversight.resume, Result),
        checked_checkpoint(oversight.checkpoint),
    )
    done = 0 if oversight.resume is None else oversight.resume._record.clock.batch
    prepared = prepare(call, 0 if is_traced(done) or np.ndim(done) else int(done))
    notes = Notes(
        sign=call.sign,
        exact=prepared.problem.is_exact,
        has_verdict=prepared.problem.tolerance is not None,
        own_method=call.optimizer is None and call.learning_rate is None,
        plain_descent=call.optimizer is None,
        default_budget=prepared.budget.is_default,
        data_names=prepared.sources[0].dataset.names,
    )
    with _reading(prepared):
        state, end = _first_state(prepared, oversight.resume)
        if is_traced((prepared.problem, state)):
            return Result(_traced(prepared, state, end, oversight), notes)
        record = _on_host(prepared, state, int(end), oversight, notes)
    result = Result(_with_user_shardings(record, call.params), notes)
    out_of_steps = notes.default_budget or result.steps == MOST_STEPS
    if result.status in (Status.DIVERGED, Status.STALLED) or (
        result.status == Status.BUDGET and out_of_steps
    ):
        warnings.warn(result.message, ConvergenceWarning, stacklevel=outside_level())
    return result


def _first_state(prepared: Prepared, resume: Result | None) -> tuple[State, Any]:
    problem, start, budget = prepared[:3]
    per_epoch = problem.batching.steps
    if resume is None:
        end = budget.end(per_epoch)
        if is_traced((problem, start)):  # under vmap every run has a history, so keep it small
            start = dataclasses.replace(start, epochs=int(end) // per_epoch + 1)
        return begin(problem, start), end

    record = resume._record
    if record.state is None:
        raise ValueError("A loaded result cannot be resumed. Repeat its call with checkpoint=.")
    if resume._notes.sign != problem.settings.sign:
        raise ValueError("resume comes from minimize and this is maximize, or the reverse.")
    old, fresh = record.state._replace(history=record.history), begin(problem, start)
    _check_resumable(old, fresh, record.layout.trained == prepared.layout.trained)
    if prepared.sources[0].rereads_loader and old.clock.batch < per_epoch:
        # Its row count says only how far it was read, so the place in the epoch still holds.
        old = old._replace(cut=np.array([problem.batching.rows, old.cut[1]], np.int32))
    state = carry_on(problem, fresh, prepared.placement.put(old))
    step, _, batch = state.clock if is_traced(state) else jax.device_get(state.clock)
    return state, budget.end(per_epoch, step, batch)


def _check_resumable(old: State, fresh: State, same_layout: bool) -> None:
    matches = {
        "parameters": same_layout and alike(old.params, fresh.params),
        "optimizer": alike(old.optimizer, fresh.optimizer),
        "model state": alike(old.model, fresh.model),
        "choice of path, aux or validation": alike(
            old.history, fresh.history, lambda b: b.shape[1:]
        ),
    }
    for name, same in matches.items():
        if not same:
            raise ValueError(
                f"resume comes from a run that differs in its {name}. To start afresh from where"
                " it ended, pass its .params as params and leave out resume."
            )


def _traced(prepared: Prepared, state: State, end: Any, oversight: Oversight) -> Record:
    needs_host = {
        "callbacks": oversight.callbacks,
        "checkpoint": oversight.checkpoint,
        "data on disk or from a loader": any(source.is_streamed for source in prepared.sources),
    }
    for name in filter(needs_host.get, needs_host):
        raise ValueError(
            f"Inside jit, vmap, grad or sweep a run is one program, so it cannot use {name}."
        )
    state, outcome = run_differentiably(prepared.problem, state, end)
    return Record.of(prepared.layout, state, outcome, Diagnosis(), {})


def _on_host(
    prepared: Prepared, state: State, end: int, oversight: Oversight, notes: Notes
) -> Record:
    earlier = {} if oversight.resume is None else oversight.resume._record.metrics
    metrics = {name: (list(steps), list(values)) for name, (steps, values) in earlier.items()}
    run = Run(prepared, prepared.problem, state, end, metrics)
    hooks: list[Hook] = [Calling(callback) for callback in oversight.callbacks]
    if oversight.progress or (oversight.progress is None and is_watched()):
        hooks.append(Progress(at_once=bool(oversight.progress)))
    saving = None if oversight.checkpoint is None else Saving(oversight.checkpoint, run, notes)
    try:
        with contextlib.ExitStack() as stack:
            drive(run, [stack.enter_context(hook) for hook in (*hooks, saving) if hook])
            record = run.record()
            if saving is not None:
                saving.save(record)
            return record
    except (KeyboardInterrupt, OSError) as error:  # a full disk must not cost the run either
        error.result = Result(run.record, notes)  # type: ignore[union-attr]
        error.add_note(
            "jaxgd: the run so far is this exception's .result (sys.last_value.result at a prompt)."
        )
        raise


@contextlib.contextmanager
def _reading(prepared: Prepared) -> Iterator[None]:
    """Raises a data source's own error in place of JAX's wrapping of it."""
    feeds = [source.feed for source in prepared.sources if source.feed is not None]
    try:
        yield
    except Exception:
        for feed in feeds:
            if feed.error is not None:
                raise feed.error from None
        raise
    finally:
        for feed in feeds:
            feed.wait()


def _with_user_shardings(record: Record, given: Tree) -> Record:
    def reshard(leaf: jax.Array, like: Any) -> jax.Array:
        sharding = getattr(like, "sharding", None)
        return jax.device_put(leaf, sharding) if isinstance(sharding, NamedSharding) else leaf

    params = list(map(reshard, record.outcome.params, record.layout.pick(given)))
    return record._replace(outcome=record.outcome._replace(params=params))

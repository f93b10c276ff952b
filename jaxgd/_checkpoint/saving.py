"""Saves a run as it goes, and picks it up again."""

import contextlib
import dataclasses
import numbers
import os
import signal
import time
from typing import Any

import jax
import numpy as np

from jaxgd._backend import is_split_among_processes
from jaxgd._checkpoint import schema
from jaxgd._checkpoint.identity import ending_of, first_difference, identify
from jaxgd._checkpoint.loading import saved_metrics
from jaxgd._checkpoint.store import Saved, Store
from jaxgd._data.rows import Resident
from jaxgd._data.source import Source
from jaxgd._options import Checkpoint
from jaxgd._result.messages import Notes
from jaxgd._result.record import Outcome, Record
from jaxgd._run import interrupts
from jaxgd._run.continuing import Change, continued, with_loader_rows
from jaxgd._run.driver import Hook, Run
from jaxgd._run.replacing import DataReplacer
from jaxgd._status import Status
from jaxgd._verdict.diagnosis import Diagnosis

_DEFAULT_SECONDS, _LARGEST_SHARE = 10.0, 0.03


def checked_checkpoint(checkpoint: Any) -> Checkpoint | None:
    if isinstance(checkpoint, str | os.PathLike):
        checkpoint = Checkpoint(checkpoint)
    if checkpoint is None:
        return None
    if not isinstance(checkpoint, Checkpoint):
        raise TypeError(f"checkpoint must be a path or a jaxgd.Checkpoint, but is {checkpoint!r}.")
    seconds = checkpoint.seconds
    if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) >= 0):
        raise ValueError(f"A checkpoint's seconds must be a number from 0 up, but is {seconds!r}.")
    return checkpoint


class Saving(Hook):
    def __init__(
        self,
        checkpoint: Checkpoint,
        run: Run,
        sources: list[Source],
        notes: Notes,
        with_data: DataReplacer,
    ) -> None:
        self._with_data = with_data
        self._store, self._seconds = Store(checkpoint.directory), checkpoint.seconds
        self._run, self._notes, self._given_rows = run, notes, run.problem.rows
        self._deferring, self._signals = contextlib.ExitStack(), list[int]()
        run.agreed(0)  # the first process may still be saving an earlier call that raised
        saved = self._store.newest()
        self._identity = identify(run, sources)
        self._finished_at: int | None = None
        if saved is not None:
            self._restore(saved, sources)
        elif not os.access(_nearest_existing(self._store.directory), os.W_OK):
            raise PermissionError(f"Cannot write checkpoints to {self._store.directory}.")
        run.agreed(0)  # nobody writes until everybody has read
        self._schedule(0)

    def _restore(self, saved: Saved, sources: list[Source]) -> None:
        run = self._run
        difference = first_difference(saved.header["identity"], self._identity, sources)
        old = schema.restored_state(run.problem.method, saved.arrays, run.state)
        if difference or old is None:
            raise ValueError(
                f"{self._store.directory} holds a run that differs in its"
                f" {difference or 'optimizer, path, aux or validation'}. It is untouched; give"
                " this call a directory of its own. To go on from it under other terms, also pass"
                " resume=jaxgd.load(that directory)."
            )
        # A save of format 1 does not say on what terms it ended, so only its verdict is renewed.
        terms = saved.header.get("ending")
        reopens = old.status == Status.CONVERGED if terms is None else terms != ending_of(run)
        change = Change(ending=bool(reopens and old.status != Status.DIVERGED))
        old = with_loader_rows(old, run.problem, sources[0])
        if replaced := schema.below(saved.arrays, "data"):
            entries = list((schema.below(saved.arrays, "sparse_entries") or {}).values())
            run.problem = self._with_data.restore(run, list(replaced.values()), entries)
        run.state = run.problem.apply(continued, old, run.state, change)
        run.metrics = {
            name: (at.tolist(), list(values)) for name, (at, values) in saved_metrics(saved).items()
        }
        self._finished_at = run.clock.step if saved.header["finished"] and not reopens else None

    def __enter__(self) -> "Saving":
        # Signals wait for the segment's end, so that none can land in the middle of a save.
        deferred = interrupts.deferred(signal.SIGINT, signal.SIGTERM)
        self._signals = self._deferring.enter_context(deferred)
        return self

    def after_segment(self, run: Run) -> None:
        signalled = -run.agreed(-max(self._signals, default=0))
        if signalled or run.agreed(time.perf_counter() >= self._due):
            self.save(None)
        if signalled:
            self._signals.append(signalled)
            self._deferring.close()
            self.__enter__()  # the user's own handler may have returned

    def __exit__(self, *error: Any) -> None:
        with self._deferring:
            if error[0] is not None and self._run.is_intact and self._unsaved:
                try:
                    self._save_after(error[1])
                except Exception as failure:  # it must not replace the first
                    error[1].add_note(f"jaxgd: the checkpoint could not be saved: {failure}")

    def _save_after(self, error: BaseException) -> None:
        """Gathering a sharded array takes every process, and only Ctrl-C is known to reach all."""
        arrays = jax.tree.leaves((self._run.state, self._replaced))
        if any(map(is_split_among_processes, arrays)) and not isinstance(error, KeyboardInterrupt):
            raise RuntimeError("its arrays are sharded over processes, which may not all be here.")
        self._write(None)

    @property
    def _replaced(self) -> Resident | None:
        """The rows, if a callback has replaced them."""
        rows = self._run.problem.rows
        return rows if isinstance(rows, Resident) and rows is not self._given_rows else None

    @property
    def _unsaved(self) -> bool:
        return self._run.clock.step != self._saved_at

    def save(self, record: Record | None) -> None:
        """With `record`, the run has ended."""
        began = time.perf_counter()
        self._write(record)
        self._run.agreed(0)
        self._schedule(time.perf_counter() - began)

    def _write(self, record: Record | None) -> None:
        run = self._run
        if self._finished_at == run.clock.step:
            return
        state, layout = run.state, run.layout
        if record is None:
            first, unfinished = state.trend.first, np.int32(Status.BUDGET)
            unmeasured = np.full((), np.nan, first.dtype)
            outcome = Outcome(
                *run.problem.point(run.problem.fetch(state)), unmeasured, unfinished, first
            )
        else:
            outcome = record.outcome
        arrays = (
            schema.stored(schema.state_table(run.problem.method), state)
            | schema.stored(schema.OUTCOME, outcome)
            | schema.stored(schema.DIAGNOSIS, Diagnosis() if record is None else record.diagnosis)
            | schema.named("metrics", list(run.recorded_metrics().values()))
        )
        if (rows := self._replaced) is not None:
            arrays |= schema.named("data", [schema.on_host(x)[: rows.count] for x in rows.leaves])
            arrays |= schema.named("sparse_entries", self._with_data.entries)
        header = {
            "identity": self._identity,
            "finished": record is not None,
            "ending": ending_of(run),
            "notes": dataclasses.asdict(self._notes),
            "trained": [
                (slot.name, np.dtype(slot.dtype).name, slot.positive) for slot in layout.trained
            ],
            "metrics": list(run.metrics),
        }
        if jax.process_index() == 0 or run.placement.mesh is None:
            self._store.write(Saved(header, arrays))

    def _schedule(self, last_took: float) -> None:
        automatic = max(_DEFAULT_SECONDS, last_took / _LARGEST_SHARE)
        self._due = time.perf_counter() + (automatic if self._seconds is None else self._seconds)
        self._saved_at = self._run.clock.step


def _nearest_existing(path: Any) -> Any:
    return next(place for place in (path, *path.parents) if place.exists())

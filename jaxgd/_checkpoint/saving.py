"""Saves a run as it goes, and picks it up again."""

import dataclasses
import numbers
import os
import signal
import threading
import time
from typing import Any

import jax
import numpy as np

from jaxgd._checkpoint.identity import first_difference, identify, on_host
from jaxgd._checkpoint.loading import saved_metrics
from jaxgd._checkpoint.store import Saved, Store
from jaxgd._loop.state import RUNNING, Status
from jaxgd._options import Checkpoint
from jaxgd._result.messages import Notes
from jaxgd._result.result import Record
from jaxgd._run.driver import Hook, Run
from jaxgd._run.finish import Outcome
from jaxgd._trees import Tree, is_key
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
    def __init__(self, checkpoint: Checkpoint, run: Run, notes: Notes) -> None:
        self._store, self._seconds = Store(checkpoint.directory), checkpoint.seconds
        self._run, self._notes = run, notes
        self._signal = 0
        self._handlers: dict[int, Any] = {}
        saved = self._store.newest()
        self._identity = identify(run)
        self._finished_at: int | None = None
        if saved is not None:
            self._restore(saved)
        elif not os.access(_nearest_existing(self._store.directory), os.W_OK):
            raise PermissionError(f"Cannot write checkpoints to {self._store.directory}.")
        run.agreed(0)  # nobody writes until everybody has read
        self._schedule(0)

    def _restore(self, saved: Saved) -> None:
        run = self._run
        stored = {name: array for name, array in saved.arrays.items() if name.startswith("state/")}
        fresh = _named("state", run.state)
        outline = lambda arrays: {
            n: (a.dtype, a.shape) for n, a in arrays.items() if "rule_memory" not in n
        }
        difference = first_difference(
            saved.header["identity"], self._identity, run.prepared.sources
        )
        if difference or outline(stored) != outline(fresh):
            raise ValueError(
                f"{self._store.directory} holds a run that differs in its"
                f" {difference or 'optimizer, path, aux or validation'}. It is untouched; give"
                " this call a directory of its own."
            )
        leaves = [
            _placed_like(stored.get(name, fresh[name]), like)
            for name, like in zip(fresh, jax.tree.leaves(run.state))
        ]
        run.state = jax.tree.unflatten(jax.tree.structure(run.state), leaves)
        if run.problem.tolerance is None and run.state.status == Status.CONVERGED:
            run.state = run.state.with_status(True, RUNNING)
        run.metrics = {
            name: (list(at), list(values)) for name, (at, values) in saved_metrics(saved).items()
        }
        self._finished_at = run.clock.step if saved.header["finished"] else None

    def __enter__(self) -> "Saving":
        # Signals wait for the segment's end, so that none can land in the middle of a save.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._handlers[number] = signal.signal(number, self._note_signal)
        return self

    def _note_signal(self, number: int, frame: Any) -> None:
        if self._signal == number == signal.SIGINT:  # a second Ctrl-C will not wait
            raise KeyboardInterrupt
        self._signal = number

    def after_segment(self, run: Run) -> None:
        signalled = -run.agreed(-self._signal)
        if signalled or run.agreed(time.perf_counter() >= self._due):
            self.save(None)
        if signalled:
            self._signal = signalled
            self.__exit__()
            self.__enter__()  # the user's own handler may have returned

    def __exit__(self, *error: Any) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        number, self._signal = self._signal, 0
        if error and error[0] is KeyboardInterrupt and not number and self._unsaved:
            self.save(None)
        if number:
            signal.raise_signal(number)

    @property
    def _unsaved(self) -> bool:
        return self._run.clock.step != self._saved_at

    def save(self, record: Record | None) -> None:
        """With `record`, the run has ended."""
        run, began = self._run, time.perf_counter()
        if self._finished_at == run.clock.step:
            return
        state, layout = run.state, run.prepared.layout
        if record is None:
            params = run.problem.reported(state)
            unmeasured = np.full((), np.nan, state.tally.first_loss.dtype)
            outcome = Outcome(
                params, state.model, unmeasured, np.int32(Status.BUDGET), state.tally.first_loss
            )
        else:
            outcome = record.outcome
        arrays = (
            _named("state", state)
            | _named("outcome", outcome)
            | _named("diagnosis", Diagnosis() if record is None else record.diagnosis)
            | _named("metrics", list(run.recorded_metrics().values()))
        )
        header = {
            "identity": self._identity,
            "finished": record is not None,
            "notes": dataclasses.asdict(self._notes),
            "trained": [
                (slot.name, np.dtype(slot.dtype).name, slot.positive) for slot in layout.trained
            ],
            "metrics": list(run.metrics),
        }
        if jax.process_index() == 0 or run.prepared.placement.mesh is None:
            self._store.write(Saved(header, arrays))
        run.agreed(0)
        self._schedule(time.perf_counter() - began)

    def _schedule(self, last_took: float) -> None:
        automatic = max(_DEFAULT_SECONDS, last_took / _LARGEST_SHARE)
        self._due = time.perf_counter() + (automatic if self._seconds is None else self._seconds)
        self._saved_at = self._run.clock.step


def _named(prefix: str, tree: Tree) -> dict[str, np.ndarray]:
    name = lambda path: f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='/')}"
    return {name(path): on_host(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def _placed_like(array: Any, like: Any) -> Any:
    if is_key(like):
        array = jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    return jax.device_put(array, like.sharding if like.committed else None)


def _nearest_existing(path: Any) -> Any:
    return next(place for place in (path, *path.parents) if place.exists())

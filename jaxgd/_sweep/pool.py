"""What is known of every run of a sweep, in NumPy arrays with a leading axis of runs."""

import threading
from typing import Any

import jax
import numpy as np

from jaxgd._backend import is_key
from jaxgd._loop import history
from jaxgd._staging.per_run import marked
from jaxgd._status import RUNNING
from jaxgd._trees import Leaves, Tree


class Stack:
    """One pytree for each run. Threads may read and write different runs at once."""

    def __init__(self, count: int) -> None:
        self._count, self._lock = count, threading.Lock()
        self._leaves: Leaves = []

    def write(self, runs: np.ndarray, stacked: Tree) -> None:
        """Rows of `stacked` past those of `runs` are ignored, and a single row serves them all."""
        leaves = jax.tree.leaves(stacked)
        bits = [np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in leaves]
        with self._lock:
            if not self._leaves:
                self._structure = jax.tree.structure(stacked)
                self._key_kinds = [jax.random.key_impl(x) if is_key(x) else None for x in leaves]
                self._leaves = [np.zeros((self._count, *x.shape[1:]), x.dtype) for x in bits]
                self._plain = jax.tree.unflatten(self._structure, self._leaves)
                self._marked = marked(self._plain)
        is_span = len(runs) > 1 and (np.diff(runs) == 1).all()
        places = slice(runs[0], runs[-1] + 1) if is_span else runs
        for whole, part in zip(self._leaves, bits, strict=True):
            whole[places] = part[: len(runs)]

    @property
    def stacked(self) -> Any:
        """Writing to its arrays changes the runs."""
        if not any(self._key_kinds):
            return self._plain
        leaves = [
            leaf if kind is None else jax.random.wrap_key_data(leaf, impl=kind)
            for leaf, kind in zip(self._leaves, self._key_kinds)
        ]
        return jax.tree.unflatten(self._structure, leaves)

    @property
    def marked(self) -> Any:
        return marked(self.stacked) if any(self._key_kinds) else self._marked


class Pool:
    def __init__(self, count: int, epochs: int) -> None:
        """No run will take more than `epochs`."""
        self.states, self.outcomes = Stack(count), Stack(count)  # the states have no history
        self.history: Tree = None
        # Kept apart from the states, as these two are read all the time.
        self.status, self.step = np.full(count, RUNNING, np.int32), np.zeros(count, np.int32)
        self.has_begun = np.zeros(count, bool)
        self._epochs, self._lock = epochs, threading.Lock()

    def begin(self, runs: np.ndarray, states: Any, entries: Tree) -> None:
        """`entries` show what the history holds."""
        count = len(self.status)
        with self._lock:
            if self.history is None:
                like = lambda leaf: np.zeros(leaf.shape[1:], leaf.dtype)
                self.entry = jax.tree.map(like, entries)
                self.history = history.for_runs(self.entry, self._epochs, count)
        self.write(runs, states)
        self.has_begun[runs] = True

    def write(self, runs: np.ndarray, states: Any) -> None:
        self.states.write(runs, states)
        self.note(runs, states)

    def note(self, runs: np.ndarray, states: Any) -> None:
        self.status[runs] = np.asarray(states.status)[: len(runs)]
        self.step[runs] = np.asarray(states.clock.step)[: len(runs)]

    def is_stepping(self, runs: np.ndarray, end: int) -> np.ndarray:
        return (self.status[runs] == RUNNING) & (self.step[runs] < end)

    def awaits_review(self, runs: np.ndarray) -> np.ndarray:
        return self.status[runs] < RUNNING

    def is_unfinished(self, runs: np.ndarray, end: int) -> np.ndarray:
        return self.is_stepping(runs, end) | self.awaits_review(runs)

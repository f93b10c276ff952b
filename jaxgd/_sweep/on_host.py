"""Advances small full-batch fits in NumPy, thousands at a time. Only the loss is compiled.

Each step is taken by the runs that still need one. A verdict is several times a step's work for
Python, so the runs that ask for one wait until enough others have.
"""

import dataclasses
import threading
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Scalar, like_xla
from jaxgd._loop import history
from jaxgd._loop.advance import advance
from jaxgd._loop.problem import Problem
from jaxgd._loop.state import State
from jaxgd._run.review import review
from jaxgd._sweep.groups import Groups
from jaxgd._sweep.runaways import STRAGGLERS, Runaways
from jaxgd._trees import Tree

# Runs have their verdicts once so many wait for each that steps; or one, after so many steps.
_MANY, _LONG_WAIT = 8, 16
_SMALLEST_SHARE = 4  # a group is at least the largest over this, if there are runs enough


@dataclasses.dataclass
class GroupsOnHost(Groups):
    runaways: Runaways | None

    def apply(self, function: Callable[..., Tree], runs: np.ndarray, *args: Tree) -> Tree:
        return self.interpreted(function, *args)(runs)

    def split(self, runs: np.ndarray) -> list[np.ndarray]:
        """Evenly among the threads, unless that leaves each little but Python's overhead."""
        groups = self.threads * -(-len(runs) // (self.threads * self.size))
        groups = min(groups, -(-len(runs) // max(1, self.size // _SMALLEST_SHARE)))
        return np.array_split(runs, groups) if groups else []

    def regroup(self, runs: np.ndarray) -> tuple[list[np.ndarray], float]:
        if self.runaways is not None:
            self.runaways.between_rounds(self.family.runs, runs)
        # The stragglers of all the groups then come together, and share Python's overhead.
        return self.split(runs), STRAGGLERS

    def work(self, runs: np.ndarray, share_left: float, stop: threading.Event) -> None:
        until_left, waited = int(share_left * len(runs)), 0
        pool, end = self.pool, self.family.end
        # Both now, so that the second is traced while the loss's programs compile.
        step = self.interpreted(_stepped, pool.states.marked, pool.entry, np.int32(end))
        reviewed = self.interpreted(review, pool.states.marked)
        while len(runs) > until_left and not stop.is_set():
            waiting, stepping = runs[pool.awaits_review(runs)], runs[pool.is_stepping(runs, end)]
            if len(waiting) > (_MANY if waited < _LONG_WAIT else 1) * len(stepping):
                waited = 0
                pool.write(waiting, reviewed(waiting))
                if self.runaways is not None:
                    self.runaways.after_review(waiting)
            else:
                self._store(stepping, *step(stepping))
                waited += 1
            runs = runs[pool.is_unfinished(runs, end)]

    def _store(self, runs: np.ndarray, states: State, epochs: np.ndarray, entries: Tree) -> None:
        pool = self.pool
        slots = history.slot_of(epochs, history.capacity_of(pool.history, 1))
        for buffer, entry in zip(*map(jax.tree.leaves, (pool.history, entries))):
            buffer[runs, slots] = entry
        pool.write(runs, states)
        if self.runaways is not None:
            with like_xla():
                self.runaways.after_step(runs)


def _stepped(problem: Problem, state: State, like: Tree, end: Scalar) -> tuple[State, Scalar, Tree]:
    """Also the epoch and its entry, since a whole history would be copied at each step."""
    before, state = state.clock, state._replace(history=history.empty(like, 1, jnp))
    state = advance(problem, state, before.step + 1, end, donate=False)
    entry = history.entry_at(state.history, history.slot_of(before.epoch, 1))
    return state._replace(history={}), before.epoch, entry

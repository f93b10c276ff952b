"""Advances runs with the compiled loop under `vmap`, in groups of one size.

A group stays on its device from segment to segment. Once half its runs have ended, the rest join
the survivors of other groups.
"""

import dataclasses
import threading
import time
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxgd._backend import Array, Scalar
from jaxgd._loop.advance import advance
from jaxgd._loop.problem import Problem
from jaxgd._loop.state import State
from jaxgd._run.driver import next_length
from jaxgd._run.review import review
from jaxgd._staging.cache import bound
from jaxgd._staging.interpreter import NotInNumPy
from jaxgd._staging.per_run import PerRun, map_marked, marked, vectorized
from jaxgd._sweep.groups import Groups
from jaxgd._trees import Tree


@dataclasses.dataclass
class CompiledGroups(Groups):
    reviews_on_host: bool  # which spares the verdict's long compile

    def apply(self, function: Callable[..., Tree], runs: np.ndarray, *args: Tree) -> Tree:
        return bound(vectorized(function), *self._loaded((self.family.problem, *args), runs))()

    def regroup(self, runs: np.ndarray) -> tuple[list[np.ndarray], float]:
        # Only the runs that are furthest behind step, so like goes with like.
        groups = self.split(runs[np.argsort(self.pool.step[runs], kind="stable")])
        return groups, 1 / 2 if len(groups) > self.threads else 0

    def work(self, runs: np.ndarray, share_left: float, stop: threading.Event) -> None:
        until_left = int(share_left * len(runs))
        pool, (problem, start, end, *_) = self.pool, self.family
        problem, seed = self._loaded((problem, start.seed), runs)
        state = self._stacked(pool.states.marked._replace(history=marked(pool.history)), runs)
        length = 1
        while pool.is_unfinished(runs, end).sum() > until_left and not stop.is_set():
            if pool.awaits_review(runs).any():
                reviewed = self._reviewed(problem, state._replace(history={}), runs)
                state = reviewed._replace(history=state.history)
                pool.note(runs, state)
                continue
            behind = runs[pool.is_stepping(runs, end)]
            step, began = int(pool.step[behind].min()), time.perf_counter()
            segment = bound(vectorized(_advanced), problem, seed, donate=True)
            state = segment(marked(state), np.int32(min(step + length, end)), np.int32(end))
            pool.note(runs, state)
            taken = int(pool.step[behind].min()) - step
            length = next_length(length, max(taken, 1), time.perf_counter() - began)
        for whole, part in zip(*map(jax.tree.leaves, (pool.history, state.history))):
            whole[runs] = np.asarray(part)[: len(runs)]
        pool.write(runs, state._replace(history={}))

    def _reviewed(self, problem: Problem, state: State, runs: np.ndarray) -> State:
        pool = self.pool
        if self.reviews_on_host:
            try:
                in_numpy = self.interpreted(review, pool.states.marked)
            except NotInNumPy:
                self.reviews_on_host = False
            else:
                pool.write(runs, state)
                waiting = runs[pool.awaits_review(runs)]
                pool.write(waiting, in_numpy(waiting))
                return self._stacked(pool.states.marked, runs)
        return bound(vectorized(review), problem)(marked(state))

    def _stacked(self, tree: Tree, runs: np.ndarray) -> Tree:
        return map_marked(lambda leaf: leaf.table, self._loaded(tree, runs))

    def _loaded(self, tree: Tree, runs: np.ndarray) -> Tree:
        """A short group is filled with copies of its runs, which end when those do."""
        lanes, device, mesh = np.resize(runs, self.size), self.placement.device, self.placement.mesh
        target = device if mesh is None else NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        return map_marked(lambda x: PerRun(jax.device_put(x.of(lanes).stacked, target)), tree)


def _advanced(problem: Problem, seed: Array, state: State, until: Scalar, end: Scalar) -> State:
    # With a seed that all the runs share, each batch is gathered once.
    shared = state._replace(origin=state.origin._replace(seed=seed))
    return advance(problem, shared, until, end, donate=False)._replace(origin=state.origin)

"""What the two ways of advancing a group of runs have in common."""

import abc
import dataclasses
import threading
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import is_key, namespace
from jaxgd._data.placement import Placement
from jaxgd._loop import history
from jaxgd._loop.problem import Problem
from jaxgd._loop.state import State
from jaxgd._objective.layout import Layout
from jaxgd._result.record import Outcome, Record
from jaxgd._run.begin import Start, begin
from jaxgd._run.finish import finish
from jaxgd._staging.interpreter import Interpreted
from jaxgd._sweep.pool import Pool
from jaxgd._trees import Tree
from jaxgd._verdict.diagnosis import Diagnosis

# The programs that `_objective` makes of the user's functions. One left out is right, but slow.
_COMPILED = frozenset(
    {"value", "gradient", "hessian_products", "gauss_newton_products", "_pulled_back"}
    | {"values_and_jacobian", "_take"}
)


class Family(NamedTuple):
    """Runs that share their programs. What differs among them is marked `PerRun`."""

    problem: Problem
    start: Start
    end: int  # the step at which the budget runs out
    runs: np.ndarray
    may_give_up: bool = False  # on a run that is running away

    @property
    def epochs(self) -> int:
        """The most that a run can begin."""
        return self.end // self.problem.batching.steps + 1


def record_of(layout: Layout, states: State, outcomes: Outcome) -> Record:
    """With a leading axis of runs on every array."""
    count = len(outcomes.loss)
    repeated = lambda leaf: (jnp if is_key(leaf) else namespace(leaf)).broadcast_to(
        leaf, (count, *np.shape(leaf))
    )
    layout, diagnosis = jax.tree.map(repeated, (layout, Diagnosis()))
    return Record.of(layout, states, outcomes, diagnosis, {})


@dataclasses.dataclass
class Groups(abc.ABC):
    """Works on a family's runs, a group at a time in each of several threads."""

    family: Family
    pool: Pool
    placement: Placement
    size: int  # the most runs in a group
    threads: int

    def __post_init__(self) -> None:
        self._interpreted: dict[Callable[..., Tree], Interpreted] = {}

    @abc.abstractmethod
    def apply(self, function: Callable[..., Tree], runs: np.ndarray, *args: Tree) -> Tree:
        """`function(problem, *args)` for each of these runs. `args` are marked as for all runs."""

    @abc.abstractmethod
    def work(self, runs: np.ndarray, share_left: float, stop: threading.Event) -> None:
        """Steps and reviews until no more than that share of these runs are unfinished."""

    @abc.abstractmethod
    def regroup(self, runs: np.ndarray) -> tuple[list[np.ndarray], float]:
        """Groups of these runs, and the share of each that is better left to the next round."""

    def interpreted(self, function: Callable[..., Tree], *args: Tree) -> Interpreted:
        """As for `apply`, in NumPy. Each function must be given the same arrays every time."""
        if function not in self._interpreted:
            found = Interpreted(function, _COMPILED, self.family.problem, *args)
            self._interpreted[function] = found
        return self._interpreted[function]

    def split(self, runs: np.ndarray) -> list[np.ndarray]:
        return np.array_split(runs, -(-len(runs) // self.size)) if len(runs) else []

    def begin(self, runs: np.ndarray) -> None:
        self.pool.begin(runs, *self.apply(_begun, runs, self.family.start))

    def finish(self, runs: np.ndarray) -> None:
        states, outcomes = self.apply(finish, runs, self.pool.states.marked)
        self.pool.states.write(runs, states)
        self.pool.outcomes.write(runs, outcomes)


def _begun(problem: Problem, start: Start) -> tuple[State, Tree]:
    state = begin(problem, dataclasses.replace(start, epochs=0))
    return state._replace(history={}), history.entry_at(state.history, 0)

"""The arrays behind a result."""

from typing import NamedTuple

import numpy as np

from jaxgd._backend import Array, Scalar
from jaxgd._loop.state import Clock, State
from jaxgd._objective.layout import Layout
from jaxgd._trees import Leaves, Tree
from jaxgd._verdict.diagnosis import Diagnosis

Metrics = dict[str, tuple[Array, Array]]  # for each name, the steps and the values


class Outcome(NamedTuple):
    params: Leaves
    model: Tree
    loss: Scalar
    status: Scalar
    first_loss: Scalar


class Record(NamedTuple):
    layout: Layout
    outcome: Outcome
    clock: Clock
    recorded: Scalar
    history: dict[str, Tree]
    diagnosis: Diagnosis
    metrics: Metrics
    state: State | dict[str, np.ndarray]  # for `resume`: without the history, or as it was saved

    @classmethod
    def of(
        cls, layout: Layout, state: State, outcome: Outcome, diagnosis: Diagnosis, metrics: Metrics
    ) -> "Record":
        rest = state._replace(history={})
        return cls(
            layout, outcome, state.clock, state.recorded, state.history, diagnosis, metrics, rest
        )

"""The arrays behind a result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Array, Scalar, namespace
from jaxgd._loop.state import Clock, State
from jaxgd._objective.layout import Layout
from jaxgd._result.terms import Terms
from jaxgd._staging.settings import lenient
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
    terms: Terms | None = None  # for `uncertainty`; a checkpoint does not save them

    @classmethod
    def of(
        cls, layout: Layout, state: State, outcome: Outcome, diagnosis: Diagnosis, metrics: Metrics
    ) -> "Record":
        rest = state._replace(history={})
        return cls(
            layout, outcome, state.clock, state.recorded, state.history, diagnosis, metrics, rest
        )

    def without_infinities(self) -> "Record":
        """For leaving the user's `jit`, where `jax_debug_infs` would trip on "no best yet"."""
        assert isinstance(self.state, State)
        return self._replace(state=_swapped(self.state, _infinity, _largest))

    def last_state(self) -> State:
        """Of a record that was not loaded."""
        assert isinstance(self.state, State)
        return _swapped(self.state, _largest, _infinity)._replace(history=self.history)


def _infinity(dtype: Any) -> Any:
    return np.array(np.inf, dtype)


def _largest(dtype: Any) -> Any:
    return jnp.finfo(dtype).max


def _swapped(state: State, old: Callable[[Any], Any], new: Callable[[Any], Any]) -> State:
    def swap(leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return namespace(leaf).where(leaf == old(leaf.dtype), new(leaf.dtype), leaf)

    with lenient():
        trend, memory = jax.tree.map(swap, (state.trend, state.rule_memory))
    return state._replace(trend=trend, rule_memory=memory)

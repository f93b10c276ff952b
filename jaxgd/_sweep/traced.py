"""A sweep inside `jit` or `grad`, where there is no host to regroup runs: plain `vmap`."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._loop.problem import Problem
from jaxgd._loop.state import State
from jaxgd._objective.layout import Layout
from jaxgd._result.record import Outcome, Record
from jaxgd._run.begin import Start, begin
from jaxgd._run.implicit import run_differentiably
from jaxgd._staging.per_run import of_runs, vectorized
from jaxgd._staging.settings import lenient
from jaxgd._sweep.groups import Family, record_of


def traced_record(families: Sequence[Family], layout: Layout) -> Record:
    epochs = max(family.epochs for family in families)
    order = np.argsort(np.concatenate([family.runs for family in families]))
    parts = []
    with lenient():
        for problem, start, end, runs, _ in families:
            start = dataclasses.replace(start, epochs=epochs)
            parts.append(vectorized(_whole)(*of_runs((problem, start), runs), np.int32(end)))
        states, outcomes = jax.tree.map(lambda *each: jnp.concat(each)[order], *parts)
        return record_of(layout, states, outcomes).without_infinities()


def _whole(problem: Problem, start: Start, end: np.int32) -> tuple[State, Outcome]:
    return run_differentiably(problem, problem.apply(begin, start), end)

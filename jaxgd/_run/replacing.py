"""Fits the values that a callback hands in to the run that is under way."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._data.dataset import Dataset, read_data
from jaxgd._data.rows import Resident
from jaxgd._loop.problem import Problem
from jaxgd._run.driver import Run
from jaxgd._trees import Leaves, Tree, alike, cast_like, detached


@dataclasses.dataclass(frozen=True)
class DataReplacer:
    training: Dataset
    retrace: Callable[[Tree], Problem]  # the call's problem for other data

    def __call__(self, run: Run, data: Tree) -> Problem:
        rows, training = _resident(run.problem), self.training
        new = read_data(data, "the new data").with_columns_of(training)
        leaves, old = new.leaves, _shapes(rows)
        if (new.rows, new.structure, new.row_shapes()) == (
            training.rows,
            training.structure,
            training.row_shapes(),
        ):
            # Only sparse rows can still differ in shape: each matrix is padded to its longest.
            if any(leaf.shape > like.shape for leaf, like in zip(leaves, old)):
                return self._widened(run.problem, new)
            leaves = list(map(_padded_like, leaves, old))
        weights = [leaf[: rows.count] for leaf in rows.leaves[training.structure.num_leaves :]]
        return with_rows(run, leaves + weights)

    def _widened(self, problem: Problem, new: Dataset) -> Problem:
        wider = self.retrace(new.structure.unflatten(new.leaves))
        return dataclasses.replace(wider, held_out=problem.held_out)


def with_rows(run: Run, leaves: Leaves) -> Problem:
    """The run's problem on other rows of the same shapes, with their weights if it has any."""
    problem, leaves = run.problem, fitted("data", leaves, _shapes(_resident(run.problem)))
    rows = run.placement.resident(leaves, problem.batching.is_full)
    return dataclasses.replace(problem, rows=rows)


def fitted(name: str, new: Tree, old: Tree) -> Tree:
    """A copy of `new` in the dtypes of `old`."""
    if not alike(new, old, jnp.shape):
        found, expected = (jax.tree.map(jnp.shape, tree) for tree in (new, old))
        raise ValueError(f"The new {name} has shapes {found}, but must keep {expected}.")
    for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old)):
        if jnp.issubdtype(b.dtype, jnp.integer) and jnp.issubdtype(jnp.result_type(a), jnp.inexact):
            raise ValueError(f"The new {name} has floats where the old had integers ({b.dtype}).")
    return detached(cast_like(new, old))


def _resident(problem: Problem) -> Resident:
    if not isinstance(problem.rows, Resident):
        raise ValueError("Data on disk or from a loader cannot be replaced.")
    return problem.rows


def _shapes(rows: Resident) -> Leaves:
    """Without the padding that sharded rows have."""
    return [jax.ShapeDtypeStruct((rows.count, *x.shape[1:]), x.dtype) for x in rows.leaves]


def _padded_like(leaf: Tree, like: Tree) -> Tree:
    missing = [(0, wanted - size) for size, wanted in zip(leaf.shape, like.shape)]
    return leaf if leaf.shape == like.shape else np.pad(leaf, missing)

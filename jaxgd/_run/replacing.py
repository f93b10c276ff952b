"""Fits the values that a callback hands in to the run that is under way."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._data.dataset import Dataset, read_data
from jaxgd._data.integers import refuse_if_rounded
from jaxgd._data.ragged import is_sparse, ragged_rows, stored_entries
from jaxgd._data.rows import Resident
from jaxgd._data.sparse import SparseRows
from jaxgd._loop.problem import Problem
from jaxgd._run.driver import Run
from jaxgd._trees import Leaves, Tree, alike, cast_like, detached, nodes_where


@dataclasses.dataclass
class DataReplacer:
    training: Dataset
    retrace: Callable[[Tree], Problem]  # the call's problem for other data
    # The values and columns of any ragged matrix in the latest new data, which its rows leave out.
    entries: Leaves | None = None

    def __call__(self, run: Run, data: Tree) -> Problem:
        rows, training = _resident(run.problem), self.training
        new = read_data(data, "the new data").with_columns_of(training)
        _refuse_rounded_integers(run, new)
        leaves, old = new.leaves, _shapes(rows)
        weights = [leaf[: rows.count] for leaf in rows.leaves[training.structure.num_leaves :]]
        if not nodes_where((training.arguments, new.arguments), is_sparse):
            return _with_rows(run, leaves + weights)
        if (found := _outline(new)) != (expected := _outline(training)):
            raise ValueError(f"The new data has shapes {found}, but must keep {expected}.")
        # A traced loss holds a ragged matrix's entries, and knows the length of padded rows.
        entries = stored_entries(new.arguments)
        held = stored_entries(training.arguments) if self.entries is None else self.entries
        if held or entries or any(leaf.shape > like.shape for leaf, like in zip(leaves, old)):
            problem = self.retrace(detached(new.arguments))
            self.entries = entries
            return dataclasses.replace(problem, held_out=run.problem.held_out)
        return _with_rows(run, list(map(_padded_like, leaves, old)) + weights)

    def restore(self, run: Run, leaves: Leaves, entries: Leaves) -> Problem:
        """From the saved rows and `entries` of a run whose data was replaced."""
        if not nodes_where(self.training.arguments, is_sparse):
            return _with_rows(run, leaves)
        by_row, stored = iter(leaves), iter(entries)

        def rebuilt(like: Tree) -> Tree:
            if not is_sparse(like):
                return next(by_row)
            first, second = next(by_row), next(by_row)
            if first.ndim == 2:
                return SparseRows(first, second, like.width)
            return ragged_rows(next(stored), next(stored), second, like.width)

        return self(run, jax.tree.map(rebuilt, self.training.arguments, is_leaf=is_sparse))


def _outline(dataset: Dataset) -> Tree:
    """The shapes of the arguments, however their sparse rows are stored."""
    outline = lambda x: f"sparse {x.shape}" if is_sparse(x) else x.shape
    return jax.tree.map(outline, dataset.arguments, is_leaf=is_sparse)


def _with_rows(run: Run, leaves: Leaves) -> Problem:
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


def _refuse_rounded_integers(run: Run, new: Dataset) -> None:
    problem, old = run.problem, _shapes(_resident(run.problem))
    for objective in (problem.on_batches, problem.evaluation):
        if objective is None:
            continue
        loss = objective.losses[max(objective.losses)]
        for at, (name, leaf, like) in enumerate(zip(new.names, new.leaves, old)):
            if leaf.shape == like.shape:  # other shapes are refused or traced afresh
                refuse_if_rounded(name, leaf, loss, len(run.state.params) + at)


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

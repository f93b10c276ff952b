"""Marks the arrays that differ from run to run, and maps a function over those runs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd._backend import Array
from jaxgd._trees import Tree, pytree


@pytree
class PerRun:
    """Stands in a pytree for an array of which run `i` has `table[index[i]]`."""

    table: Array
    index: Any = None  # None: it has `table[i]`

    def of(self, runs: np.ndarray) -> "PerRun":
        return PerRun(self.table, runs if self.index is None else self.index[runs])

    @property
    def like_one(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.table.shape[1:], self.table.dtype)

    @property
    def stacked(self) -> Array:
        return self.table if self.index is None else self.table[self.index]


def is_per_run(node: object) -> bool:
    return isinstance(node, PerRun)


def map_marked[T](function: Callable[[PerRun], Any], tree: T) -> T:
    return jax.tree.map(lambda x: function(x) if is_per_run(x) else x, tree, is_leaf=is_per_run)


def of_runs[T](tree: T, runs: np.ndarray) -> T:
    return map_marked(lambda marked: marked.of(runs), tree)


def marked[T](stacked: T) -> T:
    """For a pytree whose arrays all have a leading axis of runs."""
    return jax.tree.map(PerRun, stacked)


@functools.cache
def vectorized(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`jax.vmap` over whatever is marked in its arguments."""

    @functools.wraps(function)
    def on_runs(*args: Tree) -> Tree:
        nodes, structure = jax.tree.flatten(args, is_leaf=is_per_run)
        arrays = [node.stacked if is_per_run(node) else node for node in nodes]
        axes = [0 if is_per_run(node) else None for node in nodes]
        return jax.vmap(lambda *leaves: function(*jax.tree.unflatten(structure, leaves)), axes)(
            *arrays
        )

    return on_runs

"""Means over a loader's batches: the host reads them, and a program takes a stack at a time."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgd._backend import Scalar, to_host
from jaxgd._data.chunking import compensated_sum
from jaxgd._data.loader import Shapes
from jaxgd._data.loader_rows import LoaderRows, PlacedStack
from jaxgd._data.rows import Resident
from jaxgd._objective.loss import Context, Loss, Objective, Outputs
from jaxgd._staging.cache import bound
from jaxgd._trees import Tree, cast_like, pytree, static


@pytree
class LoaderObjective(Objective):
    """Traced for a loader's largest batch, and on demand for each of its other shapes."""

    traced_for: Callable[[Shapes], Objective] = static()

    def on(self, shapes: Shapes) -> Objective:
        objective = self.traced_for(shapes)
        return objective if self.gradients else dataclasses.replace(objective, gradients={})


class LoaderPass[T](bound[T]):
    """The row-weighted mean of `function(loss on a batch, ...)`, in NumPy arrays."""

    is_new = False

    def __init__(self, function: Callable[..., T], loss: Loss) -> None:
        self._function, self._loss = jax.tree_util.Partial(function), loss

    def compile_ahead(self, *rest: Any) -> None:
        """A loader may fork, which is not safe while another thread compiles."""

    def __call__(self, *rest: Any) -> T:
        objective, rows, context = self._loss.objective, self._loss.rows, self._loss.context
        assert isinstance(objective, LoaderObjective) and isinstance(rows, LoaderRows)
        total, running, seen, latest = None, None, 0, 0
        rest = (rows.placement.put_back(rest[0]), *rest[1:])  # the parameters come first
        for stack in rows.to_measure():
            total = _added(total, running, latest)  # only now, so that reading overlaps computing
            program = bound(_mean_of_stack, self._function, objective.on(stack.shapes), context)
            running = program(rows.placed(stack), np.int32(stack.filled), np.int32(seen), *rest)
            latest = stack.filled * stack.shapes[0][0]
            seen += latest
        total = _added(total, running, latest)
        return cast_like(jax.tree.map(lambda leaf: leaf / seen, total), running)


def batch_losses(loss: Loss) -> Iterator[Loss]:
    """A loader's loss on each of its batches."""
    assert isinstance(loss.objective, LoaderObjective) and isinstance(loss.rows, LoaderRows)
    for stack in loss.rows.to_measure():
        for number in range(stack.filled):
            batch = Resident([leaf[number] for leaf in stack.leaves])
            yield Loss(loss.objective.on(stack.shapes), batch, loss.context)


def _added(total: Tree, mean: Tree, rows: int) -> Tree:
    """In double precision."""
    wide = lambda leaf: np.asarray(leaf, complex if leaf.dtype.kind == "c" else float)
    term = jax.tree.map(lambda leaf: rows * wide(leaf), to_host(mean))
    return term if total is None else jax.tree.map(np.add, total, term)


def _mean_of_stack(
    function: Callable[..., Tree],
    objective: Objective,
    context: Context,
    stack: PlacedStack,
    filled: Scalar,
    first_row: Scalar,
    *rest: Tree,
) -> Tree:
    @jax.jit  # so that it is traced once
    def share(number: jax.Array) -> Tree:
        batch = stack.batch(number)
        key = context.key
        key = None if key is None else jax.random.fold_in(key, first_row + number * batch.count)
        found = function(Loss(objective, batch, context._replace(key=key)), *rest)
        is_outputs = lambda node: isinstance(node, Outputs)
        stateless = lambda node: node._replace(state=None) if is_outputs(node) else node
        found = jax.tree.map(stateless, found, is_leaf=is_outputs)
        return jax.tree.map(lambda leaf: leaf / filled.astype(leaf.dtype), found)

    return compensated_sum(share, filled)

"""Rebuilds the loss of one fit, or of a group of runs, and evaluates its derivatives.

Both take and return NumPy arrays with a leading axis of runs, so the algebra is written once.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxgd._api.objectives import ObjectiveBuilder
from jaxgd._data import devices
from jaxgd._data.batching import Batching
from jaxgd._data.dataset import Dataset, with_weights
from jaxgd._data.placement import Placement, requested_placement
from jaxgd._data.source import Source
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.layout import Layout
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import NO_CONTEXT, Loss
from jaxgd._objective.precision import full_precision
from jaxgd._objective.tracer import LossTracer
from jaxgd._options import Extras
from jaxgd._staging.cache import bound
from jaxgd._trees import Leaves, Tree, shapes_of
from jaxgd._uncertainty import scores

# (landscape, x, *arrays) -> arrays, in the landscape's namespace
Operation = Callable[..., Tree]


@dataclasses.dataclass(frozen=True)
class Each:
    """A leaf that differs from run to run, along its first axis."""

    array: Any


class Model(NamedTuple):
    """All that defines the loss but its rows. For many runs, its leaves may be `Each`."""

    loss: Callable[..., Any]
    sign: int
    extras: Extras  # without the weights
    layout: Layout
    limits: Limits
    like: Leaves  # one run's parameters

    @property
    def varying(self) -> list[Any]:
        leaves = jax.tree.leaves((self.extras.args, self.layout, self.limits))
        return [leaf.array for leaf in leaves if isinstance(leaf, Each)]

    def with_values(self, values: list[Any]) -> "Model":
        """In place of those that vary."""
        rest = iter(values)
        parts = self.extras.args, self.layout, self.limits
        args, layout, limits = jax.tree.map(
            lambda x: next(rest) if isinstance(x, Each) else x, parts
        )
        extras = dataclasses.replace(self.extras, args=args)
        return self._replace(extras=extras, layout=layout, limits=limits)

    def loss_on(self, source: Source) -> Loss:
        dataset, rows = source.dataset, source.dataset.rows
        placement = requested_placement(None, dataset.leaves) or Placement(
            devices.default_platform()
        )
        source.stream_if_too_large(placement)
        parts = self.extras, self.layout, self.like, dataset, shapes_of(NO_CONTEXT), self.sign
        tracer = LossTracer("loss", self.loss, None, *parts)
        size = rows if source.loader is None else source.loader.batch_size
        with full_precision(placement.platform):
            cost = tracer.row_cost(min(size, self.extras.chunk_size or size))
            builder = ObjectiveBuilder(tracer, cost, Batching(rows, size), placement)
            objective = placement.put(builder.on_all_rows(source))
        return Loss(objective, source.rows(placement, split=True), NO_CONTEXT).in_plain_chunks()


class Fits(Protocol):
    def apply(self, operation: Operation, *arrays: Tree) -> Tree: ...

    def score_products(self, x: np.ndarray, axes: np.ndarray) -> np.ndarray:
        """The sum over rows or clusters of the outer products of their shares of the gradient."""


@dataclasses.dataclass
class OneFit:
    """It shares the programs that the fit has compiled."""

    landscape: Landscape
    clusters: np.ndarray | None

    def apply(self, operation: Operation, *arrays: Tree) -> Tree:
        arrays = jax.tree.map(lambda array: array[0].astype(self.landscape.dtype), arrays)
        found = operation(self.landscape, *arrays)
        return jax.tree.map(lambda array: _widened(array)[None], found)

    def score_products(self, x: np.ndarray, axes: np.ndarray) -> np.ndarray:
        return scores.score_products(self.landscape, x[0], axes[0], self.clusters)[None]


@dataclasses.dataclass
class ManyFits:
    """Runs whose data has one shape, as one vectorised program."""

    model: Model
    dataset: Dataset  # the data of them all, or of any one
    values: list[Any]  # each run's, for the model
    rows: Leaves | None  # each run's, unless they share the data
    weights: np.ndarray | None  # each run's, unless they share those too
    clusters: np.ndarray | None
    dtype: np.dtype

    def apply(self, operation: Operation, *arrays: Tree) -> Tree:
        def on_run(values: list[Any], rows: Leaves | None, weights: Any, arrays: Tree) -> Tree:
            model, dataset = self.model.with_values(values), self.dataset
            dataset = dataset if rows is None else dataclasses.replace(dataset, leaves=rows)
            if weights is not None:
                leaves, names = [*dataset.leaves, weights], (*dataset.names, "weights")
                dataset = dataclasses.replace(dataset, leaves=leaves, names=names, weighted=True)
            loss, function = model.loss_on(Source(dataset)), jax.tree_util.Partial(operation)
            return bound(_traced, function, loss, model.limits, model.like)(*arrays)

        arrays = jax.tree.map(lambda array: array.astype(self.dtype), arrays)
        return jax.tree.map(_widened, jax.vmap(on_run)(*self._placed, arrays))

    def score_products(self, x: np.ndarray, axes: np.ndarray) -> np.ndarray:
        found = self.apply(scores.whole_scores, x, axes)
        found /= found.shape[2]
        if self.clusters is not None:
            sums = np.zeros((*found.shape[:2], self.clusters.max() + 1))
            scores.add_by_cluster(sums, found, self.clusters)
            found = sums
        return found @ found.mT

    @functools.cached_property
    def _placed(self) -> tuple[list[Any], Leaves | None, Any]:
        weights = self.weights
        scaled = None if weights is None else weights / weights.mean(1, keepdims=True)
        return jax.device_put((self.values, self.rows, scaled))


def weighted(source: Source, weights: Any) -> Source:
    if weights is None:
        return source
    if source.loader is not None:
        raise ValueError("weights cannot be matched to a loader's rows. Give the data as arrays.")
    return Source(with_weights(source.dataset, weights))


def _traced(operation: Operation, loss: Loss, limits: Limits, like: Leaves, *arrays: Tree) -> Tree:
    return operation(Landscape(loss, limits, like), *arrays)


def _widened(array: Any) -> np.ndarray:
    return np.array(array, bool if array.dtype == bool else float)

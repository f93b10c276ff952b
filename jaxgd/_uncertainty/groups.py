"""Matches a result's runs with their data, weights and clusters, in groups that fit in memory."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd._data.arrays import as_numeric
from jaxgd._data.dataset import Dataset
from jaxgd._data.datasets import Datasets
from jaxgd._data.labels import index_of, refuse_reordered_rows
from jaxgd._data.source import Source
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.loss import Loss
from jaxgd._uncertainty.covariance import Group
from jaxgd._uncertainty.fits import Fits, ManyFits, Model, OneFit

_GROUP_ELEMENTS = 2**21  # in the Jacobians of a group's runs, which then stay near the cache


class Runs(NamedTuple):
    x: np.ndarray
    converged_at: np.ndarray


class Tally(NamedTuple):
    """How the observations in a loss are counted."""

    per_row: float  # residuals, or 1
    has_rows: bool  # each term of the loss is a row of the data; otherwise it is a residual
    is_sum: bool

    @classmethod
    def of(cls, loss: Loss, is_sum: bool) -> "Tally":
        objective = loss.objective
        rows, traced = max(objective.losses.items(), key=lambda item: item[0])
        per_row = traced.outputs.value.size / max(rows, 1) if objective.least_squares else 1
        return cls(per_row, objective.has_value_per_row(rows), is_sum)

    def group(
        self, fits: Fits, runs: Runs, rows: int, weights: np.ndarray | None, clusters: Any
    ) -> Group:
        """`weights` has a leading axis, of the runs or of length one."""
        each = lambda counts: np.broadcast_to(np.asarray(counts, float), len(runs.x))
        weighed, total = (rows, rows) if weights is None else ((weights > 0).sum(1), weights.sum(1))
        observations = each(weighed * self.per_row)
        total_weight = each(1 if self.is_sum else total * self.per_row)
        if clusters is not None:
            seen = [clusters] if weights is None else [clusters[row > 0] for row in weights]
            clusters = each([len(np.unique(some)) for some in seen])
        terms = each(weighed) if self.has_rows else observations
        return Group(fits, *runs, observations, total_weight, terms, clusters)


@dataclasses.dataclass
class Grouper:
    """With each group of many it yields the numbers of its runs, some of which may repeat."""

    model: Model
    landscape: Landscape  # of the first run
    tally: Tally
    runs: Runs
    clusters: np.ndarray | None

    def alone(self, weights: np.ndarray | None) -> Group:
        fits, rows = OneFit(self.landscape, self.clusters), self.landscape.loss.rows.count
        return self.tally.group(fits, self.runs, rows, weights, self.clusters)

    def sharing(self, source: Source, weights: np.ndarray | None) -> Iterator[tuple[Any, Group]]:
        """`weights` has a leading axis: of the runs, or of length one if `source` holds them."""
        # Placed once, not once for each pass.
        dataset = dataclasses.replace(source.dataset, leaves=jax.device_put(source.dataset.leaves))
        for which in self._cut(np.arange(len(self.runs.x)), dataset.rows):
            own = None if weights is None or dataset.weighted else weights[which]
            yield which, self._group(which, dataset, None, own, weights if own is None else own)

    def each_with(
        self, datasets: Datasets, of_runs: np.ndarray, weights: Any
    ) -> Iterator[tuple[Any, Group]]:
        """Independent rows are padded at no weight, so that like lengths share a program."""
        lengths = padded = datasets.lengths[of_runs]
        if datasets.is_ragged and self.landscape.loss.objective.per_example:
            padded = np.minimum(2 ** np.ceil(np.log2(lengths)).astype(int), lengths.max())
        for rows in np.unique(padded).tolist():
            for which in self._cut(np.flatnonzero(padded == rows), rows):
                leaves, own = datasets.stacked(of_runs[which]), None
                if (lengths[which] < rows).any():
                    leaves = [leaf[:, np.arange(rows) % leaf.shape[1]] for leaf in leaves]
                    own = (np.arange(rows) < lengths[which, None]).astype(float)
                if datasets.weighted:  # which scaled them, but a likelihood needs them as given
                    means = np.array([as_rows(weights[at]).mean() for at in of_runs[which]])
                    own = leaves.pop() * means[:, None] * (1 if own is None else own)
                dataset = dataclasses.replace(datasets.first, rows=rows)
                yield which, self._group(which, dataset, leaves, own, own)

    def _cut(self, runs: np.ndarray, rows: int) -> Iterator[np.ndarray]:
        """Into groups of one size, which share a compiled program."""
        loss, size = self.landscape.loss, self.landscape.size
        widest = loss.objective.widest(loss.rows.count) * rows / loss.rows.count
        most = max(1, int(_GROUP_ELEMENTS / (size * (max(widest, rows) + size))))
        groups = -(-len(runs) // most)
        # Runs without a verdict take further passes, which the others are spared.
        runs = runs[np.argsort(np.isnan(self.runs.converged_at[runs]), kind="stable")]
        yield from np.resize(runs, (groups, -(-len(runs) // groups)))

    def _group(
        self, which: np.ndarray, dataset: Dataset, leaves: Any, own: Any, weights: Any
    ) -> Group:
        values = [array[which] for array in self.model.varying]
        fits = ManyFits(
            self.model, dataset, values, leaves, own, self.clusters, self.landscape.dtype
        )
        runs = Runs(*(array[which] for array in self.runs))
        return self.tally.group(fits, runs, dataset.rows, weights, self.clusters)


def as_rows(weights: Any) -> np.ndarray:
    return np.asarray(as_numeric("weights", weights), float).ravel()


def numbered_clusters(labels: Any, source: Source, terms: int) -> np.ndarray:
    """From zero, in no particular order."""
    if source.loader is not None:
        raise ValueError("clusters cannot be matched to a loader's rows. Give the data as arrays.")
    if (index := index_of(labels)) is not None:
        refuse_reordered_rows(source.dataset.indexes | {"clusters": index})
    if isinstance(labels, list | tuple):
        array = np.fromiter(labels, object, len(labels))  # labels may be tuples, or of mixed types
    else:
        array = np.asarray(labels.to_numpy() if hasattr(labels, "to_numpy") else labels)
    if array.shape not in ((terms,), (terms, 1)):
        raise ValueError(
            f"clusters needs one label for each of {terms:,} rows, but has shape {array.shape}."
        )
    if array.dtype == object:
        seen: dict[Any, int] = {}
        numbers = np.array([seen.setdefault(label, len(seen)) for label in array.ravel()])
        is_missing = any(map(_is_missing, seen))
    else:
        found, numbers = np.unique(array.ravel(), return_inverse=True)
        is_missing = bool((found != found).any())
    if is_missing:
        raise ValueError("clusters has a missing label. Drop those rows, or give them labels.")
    if not numbers.any():
        raise ValueError("clusters has only one label, and needs at least two.")
    return numbers.astype(np.int32)


def _is_missing(label: Any) -> bool:
    is_same = label == label  # false for NaN, and neither true nor false for pandas's NA
    return label is None or not (isinstance(is_same, bool | np.bool_) and is_same)

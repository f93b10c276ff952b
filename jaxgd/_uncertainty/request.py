"""Takes a request for standard errors through its data, one group of runs at a time."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxgd._backend import to_host
from jaxgd._data.datasets import read_datasets
from jaxgd._data.source import Source, open_source
from jaxgd._loss_forms import form_of
from jaxgd._objective.landscape import Landscape
from jaxgd._result.result import Result
from jaxgd._result.sweep_result import SweepResult
from jaxgd._run.failures import unwrapping
from jaxgd._uncertainty import kinds
from jaxgd._uncertainty.covariance import Group, Recipe, Spread, spread_of
from jaxgd._uncertainty.fits import Each, Model, weighted
from jaxgd._uncertainty.groups import Grouper, Runs, Tally, as_rows, numbered_clusters

_CHUNK_ON_DISK = 2**14  # rows of a loss that was fitted in batches, and so can be cut anywhere


@dataclasses.dataclass
class Request:
    result: Result
    model: Model
    kind: str | None
    reduction: str | None
    clusters: Any

    def on_data(self, data: Any, weights: Any) -> tuple[str, Spread]:
        """The kind, and what was found."""
        if data is None and self.result._notes.data_names:
            raise ValueError("The fit had data, which a result does not hold. Pass it again.")
        source = open_source(data, self.model.loss)
        if self._is_many and (source.is_streamed or source.loader is not None):
            raise ValueError("Many runs need their data in memory. Load it with np.array(...).")
        weights = weights.array if isinstance(weights, Each) else weights
        own = self._is_many and np.shape(weights) == (len(self.result.status), source.dataset.rows)
        source_of_first = weighted(source, weights[0] if own else weights)
        with unwrapping([source_of_first]):
            grouper, recipe = self._begin(source_of_first)
            table = None if weights is None else as_rows(weights).reshape(-1, source.dataset.rows)
            if self._is_many:
                groups = grouper.sharing(source if own else source_of_first, table)
                return recipe.kind, _gathered(groups, recipe)
            return recipe.kind, spread_of(grouper.alone(table), recipe)

    def on_datasets(self, datasets: Any, weights: Any) -> tuple[str, Spread]:
        if not self._is_many:
            raise ValueError("datasets is for many runs, but result is one. Pass its data as data.")
        runs = len(self.result.status)
        found = read_datasets(datasets)
        of_runs = dataset_numbers(self.result)
        if of_runs is None or of_runs.max() >= len(found):  # then those of a slice of a sweep
            if len(found) != runs:
                raise ValueError(f"result has {runs:,} runs, but datasets has {len(found):,}.")
            of_runs = np.arange(runs)
        if found.is_ragged and self.clusters is not None:
            raise ValueError("clusters needs data sets of one length. Take each run as result[i].")
        if isinstance(weights, Each):
            of_each, weights = weights.array, np.ones((len(found), weights.array[0].size))
            weights[of_runs] = of_each.reshape(runs, -1)
        elif hasattr(weights, "shape") and np.ndim(weights) == 1:
            weights = np.broadcast_to(weights, (len(found), len(weights)))
        found = found if weights is None else read_datasets(datasets, weights)
        first = weighted(Source(found.first), None if weights is None else weights[0])
        grouper, recipe = self._begin(first)
        return recipe.kind, _gathered(grouper.each_with(found, of_runs, weights), recipe)

    @property
    def _is_many(self) -> bool:
        return np.ndim(self.result.status) > 0

    def _begin(self, source: Source) -> tuple[Grouper, Recipe]:
        """`source` is the first run's."""
        model, record = self._in_chunks(source), self.result._record
        landscape = _first_landscape(model, source)
        clustered, is_scalar = self.clusters is not None, kinds.is_scalar(landscape.loss)
        kind = kinds.chosen_kind(landscape.loss, source, self.kind, self.reduction, clustered)
        is_sum = is_scalar and self.reduction == "sum"
        x = landscape.flatten(to_host(record.outcome.params), np.shape(record.outcome.status))
        x = np.atleast_2d(x).astype(float)
        converged_at = np.where(self.result.converged, to_host(record.outcome.loss), np.nan)
        converged_at = np.atleast_1d(converged_at)

        if is_scalar and kind == "sandwich":
            model = model._replace(loss=kinds.by_rows(model.loss, len(source.dataset.arguments)))
            divisor = source.dataset.rows if is_sum else 1
            whole = landscape.value(x[0]) / divisor
            landscape, converged_at = _first_landscape(model, source), converged_at / divisor
            kinds.refuse_coupled_rows(whole, landscape.value(x[0]), self.reduction, landscape.eps)

        tally, clusters = Tally.of(landscape.loss, is_sum), None
        if clustered:
            terms = source.dataset.rows * (1 if tally.has_rows else tally.per_row)
            clusters = numbered_clusters(self.clusters, source, round(terms))
        sizes = [leaf.size for leaf in model.like]
        recipe = Recipe(
            kind=kind,
            by_gauss_newton=landscape.loss.objective.least_squares and kind != "sandwich",
            constrains=model.limits.constrains,
            positive=np.repeat([slot.positive for slot in model.layout.trained], sizes),
            dtype=landscape.dtype,
            eps=landscape.eps,
        )
        return Grouper(model, landscape, tally, Runs(x, converged_at), clusters), recipe

    def _in_chunks(self, source: Source) -> Model:
        model, terms = self.model, self.result._record.terms
        is_on_disk = source.is_streamed and source.loader is None
        is_cut = model.extras.chunk_size or form_of(model.loss).is_per_example
        if not is_on_disk or is_cut or not (terms and terms.in_batches):
            return model
        return model._replace(extras=dataclasses.replace(model.extras, chunk_size=_CHUNK_ON_DISK))


def dataset_numbers(result: Result) -> np.ndarray | None:
    """For a sweep over data sets, the place of each run's."""
    numbers = result.settings.get("dataset") if isinstance(result, SweepResult) else None
    return None if numbers is None else np.asarray(numbers)


def _first_landscape(model: Model, source: Source) -> Landscape:
    first = model.with_values([array[0] for array in model.varying])
    return Landscape(first.loss_on(source), first.limits, first.like, thorough=True)


def _gathered(groups: Iterable[tuple[np.ndarray, Group]], recipe: Recipe) -> Spread:
    numbers, spreads = zip(*((which, spread_of(group, recipe)) for which, group in groups))
    places = np.unique(np.concat(numbers), return_index=True)[1]
    return Spread(*(np.concat(parts)[places] for parts in zip(*spreads)))

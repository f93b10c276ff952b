"""Assembles a sweep's runs into families, each of which shares one set of programs.

A problem is prepared once, on a family's first data set. What differs from run to run is then put
in its place, marked `PerRun`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd._api.call import Call
from jaxgd._api.grid import Grid
from jaxgd._api.prepare import Prepared, prepare
from jaxgd._backend import is_key
from jaxgd._data.datasets import Datasets, read_datasets
from jaxgd._data.placement import Placement
from jaxgd._data.rows import Resident
from jaxgd._loop.problem import Problem
from jaxgd._loss_forms import form_of
from jaxgd._options import Extras, Validation
from jaxgd._staging.per_run import PerRun
from jaxgd._trees import Leaves, is_traced

# Padding to the longest is worth a compile's seconds until it multiplies the rows by more than the
# first of these and adds more than the second.
_PADDING_FACTOR, _PADDING_ROWS = 4, 2**22


def prepared_for_runs(call_with: Callable[[Grid], Call], varied: Grid) -> Prepared:
    """With a leading axis of runs, and a mark, on whatever depends on the `varied` numbers."""
    if not varied:
        return prepare(call_with({}), for_runs=True)
    found: list[Prepared] = []

    def varying(values: Grid) -> Leaves:
        found.append(prepare(call_with(values), for_runs=True))
        return list(filter(is_traced, jax.tree.leaves((found[0].problem, found[0].start))))

    stacked = iter(jax.vmap(varying)(jax.device_put(varied)))
    on_host = lambda leaf: leaf if is_traced(leaf) or is_key(leaf) else np.asarray(leaf)
    mark = lambda leaf: PerRun(on_host(next(stacked))) if is_traced(leaf) else leaf
    problem, start = jax.tree.map(mark, (found[0].problem, found[0].start))
    return found[0]._replace(problem=problem, start=start)


@dataclasses.dataclass
class RunData:
    """The data sets of a sweep, and any held out for each."""

    training: Datasets
    held_out: Datasets | None
    may_pad: bool

    @classmethod
    def of(cls, datasets: Any, loss: Any, grad: Any, extras: Extras, validation: Any) -> "RunData":
        training, held_out = read_datasets(datasets, extras.weights), None
        if validation is not None and validation.data is not None:
            held_out = read_datasets(validation.data, label="validation data", like=training.first)
            if len(held_out) != len(training):
                raise ValueError(
                    f"With datasets, validation data is one data set for each of the"
                    f" {len(training)}, in the same form, but there are {len(held_out)}."
                )
        # Padding is undone by weights, which neither a hand-derived gradient nor aux would see.
        by_rows = all(form_of(each).is_per_example for each in (loss, extras.evaluate or loss))
        return cls(training, held_out, by_rows and grad is None and not extras.aux)

    def families(self) -> list[np.ndarray]:
        """The data sets of each, with the longest first."""
        both = [self.training] if self.held_out is None else [self.training, self.held_out]
        kinds = np.stack([self._kinds(each.lengths) for each in both], 1)
        numbers = np.unique(kinds @ (2**31, 1)[: len(both)], return_inverse=True)[1]
        return [np.flatnonzero(numbers == number) for number in range(numbers.max() + 1)]

    def _kinds(self, lengths: np.ndarray) -> np.ndarray:
        if not self.may_pad:
            return -lengths
        padded, true = lengths.max() * len(lengths), lengths.sum()
        if padded <= max(_PADDING_FACTOR * true, true + _PADDING_ROWS):
            return 0 * lengths
        return np.floor(np.log(lengths.max() / lengths) / np.log(_PADDING_FACTOR)).astype(int)


class FamilyData:
    def __init__(self, data: RunData, which: np.ndarray) -> None:
        self._data, self._which = data, which
        self._training = _weighted_stack(data.training, which)
        self._held_out = [] if data.held_out is None else _weighted_stack(data.held_out, which)

    def first_in(self, call: Call) -> Call:
        data, weights = _first(self._data.training, self._training)
        extras = dataclasses.replace(call.extras or Extras(), weights=weights)
        call = dataclasses.replace(call, data=data, extras=extras)
        if self._data.held_out is None:
            return call
        held_out = _first(self._data.held_out, self._held_out)[0]
        validation: Validation = dataclasses.replace(call.validation, data=held_out)
        return dataclasses.replace(call, validation=validation)

    def all_in(self, problem: Problem, of_runs: np.ndarray, placement: Placement) -> Problem:
        """`of_runs` is the data set of each run of the sweep."""
        index = np.searchsorted(self._which, of_runs)

        def rows(leaves: Leaves) -> Resident:
            put = lambda leaf: placement.put_rows([leaf], split=False)[0]
            return Resident([put(x[0]) if _is_shared(x) else PerRun(put(x), index) for x in leaves])

        problem = dataclasses.replace(problem, rows=rows(self._training))
        if self._data.held_out is None:
            return problem
        assert problem.held_out is not None and problem.held_out.objective is not None
        weighted = len(self._held_out) > len(self._data.held_out.first.leaves)
        objective = dataclasses.replace(problem.held_out.objective, weighted=weighted)
        held = dataclasses.replace(problem.held_out, objective=objective, rows=rows(self._held_out))
        return dataclasses.replace(problem, held_out=held)


def _weighted_stack(datasets: Datasets, which: np.ndarray) -> Leaves:
    leaves, lengths = datasets.stacked(which), datasets.lengths[which]
    if lengths.min() == lengths.max():
        return leaves
    weights = datasets.padding_weights(which)
    return [*leaves[:-1], leaves[-1] * weights] if datasets.weighted else [*leaves, weights]


def _first(datasets: Datasets, stacked: Leaves) -> tuple[Any, Any]:
    """As `data`, and its weights if it has any."""
    structure, leaves = datasets.first.structure, [leaf[0] for leaf in stacked]
    weights = leaves[-1] if len(leaves) > structure.num_leaves else None
    return structure.unflatten(leaves[: structure.num_leaves]), weights


def _is_shared(leaf: Any) -> bool:
    """As `np.broadcast_to` makes it."""
    return isinstance(leaf, np.ndarray) and leaf.strides[0] == 0

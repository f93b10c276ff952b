"""Builds the method of a call, for the batches that it will step on."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxgd._data.loader import Loader, Shapes
from jaxgd._data.placement import Placement
from jaxgd._data.rows import Batching, Resident, Rows
from jaxgd._data.source import Source
from jaxgd._methods.choice import choose_method, is_own_method
from jaxgd._methods.contract import Method
from jaxgd._methods.optimizer_tracer import traced_method
from jaxgd._objective.layout import Layout
from jaxgd._objective.limits import Limits
from jaxgd._objective.loader_pass import LoaderObjective
from jaxgd._objective.loss import Loss, Objective
from jaxgd._objective.tables import worth_updating_by_rows
from jaxgd._trees import Leaves

ForBatch = Callable[[Shapes], tuple[Objective, Method]]


@dataclasses.dataclass
class MethodBuilder:
    optimizer: Any
    rate: Any
    layout: Layout
    params: Leaves
    limits: Limits
    loss: Loss  # on all the rows
    is_exact: bool
    source: Source
    batching: Batching
    placement: Placement

    def build(self, on_batches: Objective) -> tuple[Method, ForBatch | None]:
        """With a loader, also the way to get the objective and method for another shape."""
        if (loader := self.source.live_loader) is not None:
            for_batch = functools.cache(functools.partial(self._for_batch, loader, on_batches))
            return for_batch(loader.largest)[1], for_batch
        if self.batching.is_full:
            return self._method(on_batches, [self.loss.rows]), None
        sizes = sorted({self.batching.size, self.batching.last_size})
        shapes = map(self.source.dataset.shapes, sizes)
        return self._method(on_batches, [Resident(x, self.placement.mesh) for x in shapes]), None

    def _for_batch(
        self, loader: Loader, objective: Objective, shapes: Shapes
    ) -> tuple[Objective, Method]:
        """An optimizer that evaluates the loss itself is traced for each shape, as the loss is."""
        assert isinstance(objective, LoaderObjective)
        size = shapes[0][0]
        dataset = dataclasses.replace(loader.dataset, leaves=loader.outline(shapes, size))
        traced = objective.on(shapes)
        return traced, self.placement.put(self._method(traced, [Resident(dataset.shapes(size))]))

    def _method(self, objective: Objective, batches: list[Rows]) -> Method:
        losses = [Loss(objective, batch, self.loss.context) for batch in batches]
        params, limits, tables = self.params, self.limits, frozenset[int]()
        if not self.batching.is_full:
            tables = worth_updating_by_rows(losses, params, limits)
        if is_own_method(self.optimizer, self.rate):
            return choose_method(self.optimizer, self.loss, params, limits, self.is_exact, tables)
        method = traced_method(self.optimizer, self.rate, self.layout, params, losses, limits)
        # Bounds apply to a row's whole update, and a loader's loop measures every gradient.
        repeats = not limits.is_box and self.source.live_loader is None
        return method.by_rows(tables, self.layout.trained_tree(params), repeats)

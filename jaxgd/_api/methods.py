"""Builds the method of a call, for the batches that it will step on."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxgd._backend import Scalar
from jaxgd._data.batching import Batching
from jaxgd._data.loader import Loader, Shapes
from jaxgd._data.placement import Placement
from jaxgd._data.plan import SMALLEST_TABLE
from jaxgd._data.rows import Resident, Rows
from jaxgd._data.source import Source
from jaxgd._methods.averaged_adam import AveragedAdam
from jaxgd._methods.choice import choose_method, is_own_method
from jaxgd._methods.contract import Method
from jaxgd._methods.moving_average import MovingAverage
from jaxgd._methods.optimizer_tracer import traced_method
from jaxgd._methods.transformation import Transformation
from jaxgd._objective.layout import Layout
from jaxgd._objective.limits import Limits
from jaxgd._objective.loader_pass import LoaderObjective
from jaxgd._objective.loss import Loss, Objective
from jaxgd._objective.tables import looked_up, worth_updating_by_rows
from jaxgd._trees import Leaves

ForBatch = Callable[[Shapes], tuple[Objective, Method]]


@dataclasses.dataclass
class MethodBuilder:
    optimizer: Any
    rate: Any
    ema: Scalar | None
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
        tables = frozenset[int]()
        if not self.batching.is_full:
            tables = worth_updating_by_rows(losses, self.params, self.limits)
        if self.ema is None:
            return self._stepping(losses, tables)
        if self.limits.l1 is not None or self.limits.prox_penalty is not None:
            raise ValueError(
                "ema would blur the exact zeros of l1 or prox. Leave it out, or put the penalty in"
                " the loss."
            )
        found = looked_up(self.loss.objective, len(self.params))
        large = frozenset(at for at in found if self.params[at].size >= SMALLEST_TABLE)
        method = self._stepping(losses, tables & large)
        if not isinstance(method, Transformation | AveragedAdam):
            raise ValueError(
                "ema smooths noisy steps, but each step of jaxgd's own full-batch methods lowers"
                " the loss, so their last point is their best. Leave out ema, or give a batch_size,"
                " a learning_rate or an optax optimizer."
            )
        return MovingAverage(method, self.ema, tuple(sorted(large)))

    def _stepping(self, losses: list[Loss], tables: frozenset[int]) -> Method:
        params, limits = self.params, self.limits
        if is_own_method(self.optimizer, self.rate):
            return choose_method(self.optimizer, self.loss, params, limits, self.is_exact, tables)
        method = traced_method(self.optimizer, self.rate, self.layout, params, losses, limits)
        # Bounds and averages need a row's whole update, and a loader's loop measures each gradient.
        repeats = not limits.is_box and self.ema is None and self.source.live_loader is None
        return method.by_rows(tables, self.layout.trained_tree(params), repeats)

"""Builds the objectives of a call: for training, for evaluation and for held-out data."""

import dataclasses
from typing import Any

import numpy as np

from jaxgd import _checks as checks
from jaxgd._data import plan
from jaxgd._data.placement import Placement
from jaxgd._data.rows import Batching, Chunking
from jaxgd._data.source import Source, open_source
from jaxgd._loop.state import MOST_STEPS, HeldOut
from jaxgd._objective.loss import Objective
from jaxgd._objective.tracer import LossTracer
from jaxgd._options import Extras, Validation


@dataclasses.dataclass
class ObjectiveBuilder:
    tracer: LossTracer
    cost: plan.RowCost
    batching: Batching
    placement: Placement

    def training(self, source: Source) -> Objective:
        return self._build(self.tracer, source, {self.batching.size, self.batching.last_size})

    def evaluation(self, source: Source) -> Objective | None:
        return (
            None if self.tracer.extras.evaluate is None else self._build(self._evaluator(), source)
        )

    def held_out(self, validation: Validation | None) -> tuple[HeldOut | None, list[Source]]:
        if validation is None:
            return None, []
        patience = checks.whole_number("patience", validation.patience) or MOST_STEPS
        waits = np.int32(min(patience, MOST_STEPS))
        if validation.data is None:
            return HeldOut(None, None, waits), []
        source, training = (
            open_source(validation.data, self.tracer.loss, "validation data"),
            self.tracer.dataset,
        )
        found, expected = (
            [row.shape for row in data.shapes(None)] for data in (source.dataset, training)
        )
        if found != (expected := expected[: len(expected) - training.weighted]):
            raise ValueError(
                f"Rows of the validation data have shapes {found}, but those of data {expected}."
            )
        tracer = dataclasses.replace(self._evaluator(), dataset=source.dataset, grad=None)
        objective = self.placement.put(self._build(tracer, source))
        return HeldOut(objective, source.rows(self.placement, split=True), waits), [source]

    def _evaluator(self) -> LossTracer:
        extras = self.tracer.extras
        if extras.evaluate is None:
            return self.tracer
        plain = Extras(args=extras.args)
        return dataclasses.replace(
            self.tracer, name="evaluate", loss=extras.evaluate, grad=None, extras=plain
        )

    def _build(self, tracer: LossTracer, source: Source, steps: Any = ()) -> Objective:
        """For all of `source`'s rows, and for batches of the sizes in `steps`."""
        chunking = self._chunking(tracer, source, max(steps, default=0))
        return tracer.objective({source.dataset.rows, *steps}, chunking, self.placement.platform)

    def _chunking(self, tracer: LossTracer, source: Source, step_rows: int) -> Chunking:
        if self.tracer.extras.chunk_size is not None:
            return Chunking(self.tracer.extras.chunk_size)
        if source.is_streamed:
            whole = step_rows == source.dataset.rows and source.loader is None
            if whole and not tracer.per_example:
                raise ValueError(
                    "A full batch of data on disk is read in chunks, which needs independent rows."
                    " Use @jaxgd.per_example or Extras(chunk_size=...), give a batch_size, or load"
                    " the data with np.array(...)."
                )
            return Chunking(plan.streamed_chunk(1 if whole else step_rows, self.cost))
        if not tracer.per_example or self.placement.mesh is not None or not source.dataset.leaves:
            return Chunking()
        chunking = plan.chunking(source.dataset.rows, self.cost, self.placement.platform)
        # Chunks issued together are slow to compile, which one last pass does not repay.
        return chunking if self.batching.is_full else chunking.merged()

"""Builds the objectives of a call: for training, for evaluation and for held-out data."""

import dataclasses

from jaxgd._data import plan
from jaxgd._data.placement import Placement
from jaxgd._data.rows import Batching, Chunking
from jaxgd._data.source import Source
from jaxgd._objective.loss import Objective
from jaxgd._objective.tracer import LossTracer
from jaxgd._options import Extras


@dataclasses.dataclass
class ObjectiveBuilder:
    tracer: LossTracer
    cost: plan.RowCost
    batching: Batching
    placement: Placement

    def on_batches(self, source: Source) -> Objective:
        sizes = {self.batching.size, self.batching.last_size}
        return self.build(self.tracer, source, sizes, self.batching.size)

    def on_all_rows(self, source: Source) -> Objective:
        return self.build(self.tracer, source, {source.dataset.rows}, self.batching.size)

    def evaluation(self, source: Source) -> Objective | None:
        return None if self.tracer.extras.evaluate is None else self.build(self.evaluator(), source)

    def evaluator(self) -> LossTracer:
        extras = self.tracer.extras
        if extras.evaluate is None:
            return self.tracer
        plain = Extras(args=extras.args)
        return dataclasses.replace(
            self.tracer, name="evaluate", loss=extras.evaluate, grad=None, extras=plain
        )

    def build(
        self, tracer: LossTracer, source: Source, sizes: set[int] | None = None, step_rows: int = 0
    ) -> Objective:
        """For batches of these sizes, or by default for all of `source`'s rows."""
        chunking = self._chunking(tracer, source, step_rows)
        return tracer.objective(sizes or {source.dataset.rows}, chunking, self.placement.platform)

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
        return chunking if self.batching.is_full else chunking.merged(source.dataset.rows)

"""Builds the objectives of a call: for training, for evaluation and for held-out data."""

import dataclasses
import functools

from jaxgd._data import plan
from jaxgd._data.batching import Batching
from jaxgd._data.chunking import Chunking, InBatches
from jaxgd._data.loader import Loader, Shapes
from jaxgd._data.placement import Placement
from jaxgd._data.source import Source
from jaxgd._objective.loader_pass import LoaderObjective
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
        if source.live_loader is not None:
            return self.build(self.tracer, source)
        sizes = {self.batching.size, self.batching.last_size}
        chunking = self._chunking(self.tracer, source)
        chunking = Chunking() if isinstance(chunking, InBatches) else chunking
        return self.tracer.objective(sizes, chunking, self.placement.platform)

    def on_all_rows(self, source: Source) -> Objective:
        return self.build(self.tracer, source)

    def evaluation(self, source: Source) -> Objective | None:
        return None if self.tracer.extras.evaluate is None else self.build(self.evaluator(), source)

    def evaluator(self) -> LossTracer:
        extras = self.tracer.extras
        if extras.evaluate is None:
            return self.tracer
        plain = Extras(args=extras.args)
        return dataclasses.replace(
            self.tracer,
            name="evaluate",
            loss=extras.evaluate,
            grad=None,
            extras=plain,
            may_give_metrics=True,
        )

    def build(self, tracer: LossTracer, source: Source) -> Objective:
        """For all of `source`'s rows."""
        if source.live_loader is not None:
            return self._on_loader(tracer, source.live_loader)
        chunking = self._chunking(tracer, source)
        return tracer.objective({source.dataset.rows}, chunking, self.placement.platform)

    def _on_loader(self, tracer: LossTracer, loader: Loader) -> LoaderObjective:
        chunking = Chunking(self.tracer.extras.chunk_size)

        @functools.cache
        def traced_for(shapes: Shapes) -> Objective:
            rows = shapes[0][0]
            like = tracer.on_rows_like(loader.outline(shapes, rows))
            try:
                return self.placement.put(like.objective({rows}, chunking, self.placement.platform))
            except (TypeError, ValueError) as error:
                if shapes == loader.largest:
                    raise
                raise ValueError(
                    f"Rows of {loader.shapes[shapes]} do not suit {tracer.name}. That batch has"
                    f" shapes {list(shapes)}, and the largest {list(loader.largest)}: {error}"
                ) from error

        largest = traced_for(loader.largest)
        for shapes in loader.shapes:  # so that a bad one is refused before the first step
            traced_for(shapes)
        tracer.check_batch(loader.opening, chunking)
        fields = {field.name: getattr(largest, field.name) for field in dataclasses.fields(largest)}
        return LoaderObjective(**fields, traced_for=traced_for)

    def _chunking(self, tracer: LossTracer, source: Source) -> Chunking:
        rows, platform = source.dataset.rows, self.placement.platform
        if self.tracer.extras.chunk_size is not None:
            return Chunking(self.tracer.extras.chunk_size)
        if self.batching.is_full and source.loader is None:
            return self._full_batch_chunking(tracer, source)
        size = self.batching.size if source.loader is None else source.loader.batch_size
        if not tracer.per_example:
            return self._in_batches(tracer, source, min(size, rows))
        if source.is_streamed:
            return Chunking(plan.streamed_chunk(size, self.cost))
        chunk = plan.measuring_chunk(rows, size, self.cost, platform)
        return Chunking(chunk if self.placement.mesh is None else max(chunk, size))

    def _full_batch_chunking(self, tracer: LossTracer, source: Source) -> Chunking:
        if source.is_streamed:
            if tracer is self.tracer and not tracer.per_example:
                raise ValueError(
                    "A full batch of data on disk, or too large for the device, is read in chunks,"
                    " which needs independent rows. Use @jaxgd.per_example or"
                    " Extras(chunk_size=...), give a batch_size, or load a file with np.array(...)."
                )
            return Chunking(plan.streamed_chunk(1, self.cost))
        if self.placement.mesh is not None or not source.dataset.leaves:
            return Chunking()
        rows, platform = source.dataset.rows, self.placement.platform
        size = plan.jacobian_chunk(rows, self.cost, platform) if tracer.least_squares else None
        if size and tracer.can_be_cut(rows, Chunking(size)):
            return Chunking(size)
        return plan.chunking(rows, self.cost, platform) if tracer.per_example else Chunking()

    def _in_batches(self, tracer: LossTracer, source: Source, size: int) -> InBatches:
        platform = self.placement.platform
        batch = tracer.objective({size}, Chunking(), platform)
        group = plan.batches_at_once(size, self.cost, platform, source.is_streamed)
        # Foreign code may have no rule for `vmap`, and a custom derivative may call some.
        vectorized = batch.is_twice_differentiable
        return InBatches(
            size,
            group=group if self.placement.mesh is None or source.is_streamed else 1,
            vectorized=vectorized,
            gradients_vectorized=plan.vectorizes_gradients(size, self.cost),
            # A loss with a value for each row is taken to accept a short batch of them.
            drop_last=self.batching.drop_last and not batch.has_value_per_row(size),
        )

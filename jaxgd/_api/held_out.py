"""Checks validation data against the training data, and builds its objective."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxgd import _checks as checks
from jaxgd._api.objectives import ObjectiveBuilder
from jaxgd._backend import is_key
from jaxgd._data.arrays import has_missing_values
from jaxgd._data.disk import first_block_where
from jaxgd._data.loader_rows import LoaderBatching
from jaxgd._data.rows import Resident
from jaxgd._data.source import Source, open_source
from jaxgd._loop.validation import HeldOut, Watched
from jaxgd._objective import derivatives
from jaxgd._objective.loss import Loss, Objective
from jaxgd._objective.tracer import LossTracer
from jaxgd._options import Validation
from jaxgd._staging.cache import compiled
from jaxgd._status import MOST_STEPS
from jaxgd._trees import Leaves, Tree, is_traced


def held_out_of(
    builder: ObjectiveBuilder, validation: Validation | None, evaluation: Objective | None
) -> tuple[HeldOut | None, list[Source]]:
    if validation is None:
        return None, []
    patience = checks.whole_number("patience", validation.patience) or MOST_STEPS
    waits = np.int32(min(patience, MOST_STEPS))
    evaluator = builder.evaluator()
    metrics = {} if evaluation is None else evaluation.outputs.aux or {}
    names, watched = tuple(sorted(metrics)), _watched(validation, sorted(metrics))
    if validation.data is None:
        _refuse_unweighted(evaluator, metrics)
        return HeldOut(None, None, waits, names, watched), []
    training = builder.tracer.dataset
    source = open_source(validation.data, builder.tracer.loss, "validation data", like=training)
    found, expected = source.dataset.row_shapes(), training.row_shapes()
    has_loader = source.loader is not None or isinstance(builder.batching, LoaderBatching)
    # A loader's rows may differ in length from batch to batch.
    if list(map(len, found)) != list(map(len, expected)) if has_loader else found != expected:
        raise ValueError(
            f"Rows of the validation data have shapes {found}, but those of data {expected}."
        )
    source.stream_if_too_large(builder.placement)
    tracer = dataclasses.replace(evaluator, dataset=source.dataset, grad=None)
    objective = builder.placement.put(builder.build(tracer, source))
    if not source.is_streamed:
        _refuse_missing_values(tracer, objective, 0)
    elif flawed := _first_flawed_block(source, builder.placement.mesh):
        first_row, leaves = flawed
        block = dataclasses.replace(source.dataset, leaves=leaves, rows=len(leaves[0]))
        on_block = dataclasses.replace(tracer, dataset=block)
        _refuse_missing_values(on_block, builder.build(on_block, Source(block)), first_row)
    rows = source.rows(builder.placement, split=True)
    return HeldOut(objective, rows, waits, names, watched), [source]


def _watched(validation: Validation, known: list[str]) -> Watched | None:
    asked = {"highest": validation.highest, "lowest": validation.lowest}
    given = [Watched(name, direction) for direction, name in asked.items() if name is not None]
    if not given:
        return None
    if len(given) > 1:
        raise ValueError("Validation watches one metric, but was given both highest and lowest.")
    name, direction = given[0]
    if not isinstance(name, str):
        raise TypeError(f"{direction} must be the name of a metric, but is {name!r:.80}.")
    if not known:
        raise ValueError(
            f"{direction} is {name!r}, but there are no metrics. Give Extras(evaluate=) a function"
            f" that returns (value, {{{name!r}: ...}})."
        )
    if name not in known:
        raise ValueError(f"{direction} is {name!r}, but the metrics of evaluate are {known}.")
    return given[0]


def _refuse_unweighted(evaluator: LossTracer, metrics: dict[str, Tree]) -> None:
    for name, metric in metrics.items():
        if evaluator.dataset.weighted and not (evaluator.per_example or metric.shape):
            raise ValueError(
                f"With weights, the metric {name!r} must have one value per row, not be a scalar."
            )


def _first_flawed_block(source: Source, mesh: Mesh | None) -> tuple[int, Leaves] | None:
    """Of streamed data, the first block with a missing value, and the row that it starts at."""
    if source.loader is not None:
        return source.loader.first_flawed
    is_flawed = lambda leaves: any(map(has_missing_values, leaves))
    return first_block_where(is_flawed, source.dataset, mesh)


def _refuse_missing_values(tracer: LossTracer, objective: Objective, first_row: int) -> None:
    """They would make every epoch look no better than the last. A loss may mask them, though."""
    dataset = tracer.dataset
    flawed = [at for at, leaf in enumerate(dataset.leaves) if has_missing_values(leaf)]
    if not flawed or is_traced((objective, dataset.leaves)):
        return

    def is_finite_on(leaves: Leaves) -> bool:
        with jax.ensure_compile_time_eval():
            params, context = jax.tree.map(_concrete, (tracer.params, tracer.context))
            loss = Loss(objective, Resident(leaves), context)
            return math.isfinite(compiled(derivatives.value)(loss, params).value)

    def filled(places: list[int]) -> Leaves:
        fill = lambda leaf: np.where(np.isfinite(leaf), leaf, np.ones((), leaf.dtype))
        return [fill(leaf) if at in places else leaf for at, leaf in enumerate(dataset.leaves)]

    if not is_finite_on(filled(flawed)):  # then the data is not the cause
        return
    for at in flawed:
        if not is_finite_on(filled([other for other in flawed if other != at])):
            leaf = np.asarray(dataset.leaves[at])
            place = tuple(np.argwhere(~np.isfinite(leaf))[0])
            raise ValueError(
                f"{dataset.names[at]} holds {leaf[place]} in row {first_row + place[0]}, so the"
                " validation loss is not finite. Drop or fill in such rows, or mask them in the"
                " loss."
            )


def _concrete(leaf: Tree) -> Tree:
    """Itself, or a stand-in if only its shape is known."""
    if not isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        return leaf
    return (jnp.zeros if is_key(leaf) else np.ones)(leaf.shape, leaf.dtype)

"""Checks validation data against the training data, and builds its objective."""

import dataclasses

import numpy as np

from jaxgd import _checks as checks
from jaxgd._api.objectives import ObjectiveBuilder
from jaxgd._data.loader_rows import LoaderBatching
from jaxgd._data.source import Source, open_source
from jaxgd._loop.problem import HeldOut
from jaxgd._options import Validation
from jaxgd._status import MOST_STEPS


def held_out_of(
    builder: ObjectiveBuilder, validation: Validation | None
) -> tuple[HeldOut | None, list[Source]]:
    if validation is None:
        return None, []
    patience = checks.whole_number("patience", validation.patience) or MOST_STEPS
    waits = np.int32(min(patience, MOST_STEPS))
    if validation.data is None:
        return HeldOut(None, None, waits), []
    source, training = (
        open_source(validation.data, builder.tracer.loss, "validation data"),
        builder.tracer.dataset,
    )
    found, expected = (
        [row.shape for row in data.shapes(None)] for data in (source.dataset, training)
    )
    expected = expected[: len(expected) - training.weighted]
    has_loader = source.loader is not None or isinstance(builder.batching, LoaderBatching)
    # A loader's rows may differ in length from batch to batch.
    if list(map(len, found)) != list(map(len, expected)) if has_loader else found != expected:
        raise ValueError(
            f"Rows of the validation data have shapes {found}, but those of data {expected}."
        )
    tracer = dataclasses.replace(builder.evaluator(), dataset=source.dataset, grad=None)
    objective = builder.placement.put(builder.build(tracer, source))
    return HeldOut(objective, source.rows(builder.placement, split=True), waits), [source]

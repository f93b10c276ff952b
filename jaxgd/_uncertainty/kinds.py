"""Chooses the kind of standard error, and refuses one that the loss cannot support."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd._data.source import Source
from jaxgd._loss_forms import per_example
from jaxgd._objective.loss import Loss

_KINDS = ("sandwich", "residual", "likelihood")


def check_choices(kind: Any, reduction: Any, clusters: Any) -> None:
    if kind not in (None, *_KINDS):
        raise ValueError(f"kind must be one of {_KINDS}, but is {kind!r}.")
    if reduction not in (None, "sum", "mean"):
        raise ValueError(f"reduction must be 'sum' or 'mean', but is {reduction!r}.")
    if clusters is not None and kind not in (None, "sandwich"):
        raise ValueError(f"clusters are for kind='sandwich', but kind is {kind!r}.")


def is_scalar(loss: Loss) -> bool:
    objective = loss.objective
    return not (objective.least_squares or objective.has_value_per_row(max(objective.losses)))


def chosen_kind(
    loss: Loss, source: Source, kind: str | None, reduction: str | None, clustered: bool
) -> str:
    objective = loss.objective
    usual = "likelihood" if is_scalar(loss) else "residual" if objective.least_squares else None
    kind = kind or (usual if usual and not clustered else "sandwich")
    in_chunks = source.loader is not None or loss.rows.count not in objective.losses
    if is_scalar(loss):
        _check_scalar(kind, reduction, bool(source.dataset.leaves), in_chunks)
    elif objective.least_squares:
        by_rows = objective.has_value_per_row(max(objective.losses))
        shapes = source.loader.shapes if source.loader else ()
        if (
            len({tuple(shape[1:] for shape in batch) for batch in shapes}) > 1
            and kind != "sandwich"
        ):
            raise ValueError(
                "The residuals of a loader whose rows differ in shape cannot be counted. Use"
                " kind='sandwich'."
            )
        if in_chunks and not by_rows and kind == "sandwich":
            raise ValueError(
                "A sandwich in chunks needs residuals with the rows on their first axis."
            )
    return kind


def _check_scalar(kind: str, reduction: str | None, has_data: bool, in_chunks: bool) -> None:
    if reduction is None:
        raise ValueError(
            "loss returns a scalar, which may be a sum or a mean over the rows, and a guess would"
            " be wrong by the root of their number. Say reduction='sum' or reduction='mean', or"
            " return one value for each row."
        )
    if not has_data and (reduction == "mean" or kind != "likelihood"):
        raise ValueError(
            f"kind={kind!r} with reduction={reduction!r} needs the rows, but the loss has no data."
            " Give the rows as data, or write a summed negative log-likelihood."
        )
    if in_chunks and reduction == "sum":
        raise ValueError(
            "reduction='sum' needs all the rows at once, but they come in chunks or batches, which"
            " are averaged. Return their mean, or one value for each row."
        )


def by_rows(loss: Callable[..., Any], arguments: int) -> per_example:
    """A scalar loss on batches of one row. Its first `arguments` after the parameters are data."""

    def on_row(params: Any, *rest: Any) -> Any:
        batch = jax.tree.map(lambda leaf: leaf[None], rest[:arguments])
        return loss(params, *batch, *rest[arguments:])

    return per_example(on_row)


def refuse_coupled_rows(
    whole: float, mean_of_rows: float, reduction: str | None, eps: float
) -> None:
    if not np.isclose(whole, mean_of_rows, rtol=eps**0.5, atol=0, equal_nan=True):
        raise ValueError(
            f"A sandwich needs each row's loss, but loss is not the {reduction} of its values on"
            " single rows. Return one value for each row, or use kind='likelihood'."
        )

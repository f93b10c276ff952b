"""What is measured after each epoch, and the best point by it."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from jaxgd._backend import Scalar, namespace
from jaxgd._data.rows import Rows
from jaxgd._objective.loss import Objective
from jaxgd._trees import Tree, pytree, static

# Machine epsilons. Equal counts of correct rows round differently if they fall in other chunks.
_TIED_WITHIN = 4


class Watched(NamedTuple):
    metric: str
    direction: str  # "highest" or "lowest"


class Measured(NamedTuple):
    loss: Scalar
    metrics: dict[str, Scalar]


@pytree
class HeldOut:
    objective: Objective | None  # None, with `rows`: the training data is what is measured
    rows: Rows | None
    patience: Scalar
    metrics: tuple[str, ...] = static(default=())
    watched: Watched | None = static(default=None)  # None: the loss

    def score(self, measured: Measured) -> Scalar:
        """What decides the best point. Lower is better, and infinity is never best."""
        if self.watched is None:
            return measured.loss
        xp, value = namespace(measured), measured.metrics[self.watched.metric]
        # Predictions that are all NaN still have an accuracy.
        counts = xp.isfinite(value) & ~xp.isnan(measured.loss)
        return xp.where(counts, -value if self.watched.direction == "highest" else value, xp.inf)

    def beats(self, score: Scalar, other: Scalar) -> Scalar:
        if self.watched is None:
            return score < other
        return score + _TIED_WITHIN * float(jnp.finfo(score.dtype).eps) * abs(score) < other

    def prefers_last(self, score: Scalar, lowest: Scalar, is_converged: Scalar) -> Scalar:
        """To the best epoch. Metrics often tie, and then only convergence speaks for the last."""
        if self.watched is None:
            return score <= lowest
        return self.beats(score, lowest) | (is_converged & ~self.beats(lowest, score))

    def entry(self, measured: Measured) -> dict[str, Tree]:
        """For the history. Its names let a later call see that it measures or watches others."""
        entry: dict[str, Tree] = {"validation": measured.loss}
        if self.metrics:
            entry["metrics"] = measured.metrics
        if self.watched is not None:
            metric, direction = self.watched
            entry["watched"] = {f"{direction} {metric}": measured.metrics[metric]}
        return entry

    def blank_entry(self, nan: Scalar) -> dict[str, Tree]:
        return self.entry(Measured(nan, dict.fromkeys(self.metrics, nan)))


def has_same_metrics(old_part: Callable[[str], Tree], history: dict[str, Tree]) -> bool:
    """As an earlier history, read by its parts. The best by one metric is not so by another."""
    parts = ("metrics", "watched")
    return all(set(old_part(part) or ()) == set(history.get(part, ())) for part in parts)

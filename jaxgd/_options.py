"""The small values that describe a call beyond its loss, parameters and data."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class by_epoch:
    """A schedule that counts epochs instead of steps, for `learning_rate=`.

    Attributes:
        schedule: Any optax schedule, or a function of the epoch number.
        smooth: Pass it fractions of an epoch, so that the rate changes at every step.
    """

    schedule: Callable[[Any], Any]
    smooth: bool = False

    def __call__(self, step: Any) -> Any:
        raise TypeError(
            "A by_epoch schedule has to learn the length of an epoch, so give it to minimize"
            " itself: minimize(..., optimizer=optax.adam, learning_rate=by_epoch(...))."
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Extras:
    """What the loss takes and returns besides parameters, rows and a value.

    It is called as `loss(params, *batch, *args, key=..., step=..., state=...)`, with only the
    keywords asked for here, and returns `value`, `(value, state)`, `(value, aux)` or
    `(value, state, aux)`.

    Attributes:
        aux: The loss also returns a pytree of numbers, whose epoch means go to `history.aux`.
        key: The loss takes a fresh PRNG key at each step (for each row, if `per_example`).
        step: The loss takes the step number.
        state: The first model state, such as batch-norm statistics. The last is `result.state`.
        args: Arguments that are not batched.
        evaluate: The loss for `result.loss` and validation, as with dropout off. It is called as
            `evaluate(params, *batch, *args)`, plus `state=` if there is one, and returns a value.
        weights: One weight for each row. The loss must return one value for each row.
        chunk_size: Accumulate each gradient over chunks of this many rows. This declares that the
            loss is a mean over independent rows.
    """

    aux: bool = False
    key: bool = False
    step: bool = False
    state: Any = None
    args: tuple[Any, ...] = ()
    evaluate: Callable[..., Any] | None = None
    weights: Any = None
    chunk_size: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Constraints:
    """Limits on the parameters, and penalties that are not smooth.

    The first six are given leaf by leaf: one value for all leaves, or a pytree that names some,
    such as `lower={"w": 0}`. The first three also take names: `frozen=["encoder.0", "b"]`.

    Attributes:
        frozen: Leaves to leave exactly as they are.
        positive: Leaves to optimize through their logarithms.
        simplex: Leaves whose last axis is not negative and sums to one.
        lower: Lower bounds, each a number or an array.
        upper: Upper bounds.
        l1: Strengths of an L1 penalty, which gives exact zeros and is part of `result.loss`.
        equality: `equality(params)` returns any pytree of numbers, which must all be zero.
        inequality: The same, for numbers that must not be negative.
        project: `project(params) -> params`, applied after each step; see `optax.projections`.
        prox: `prox(params, rate) -> params`, the proximal map of `rate * penalty`.
        penalty: `penalty(params) -> scalar`, the term that `prox` stands for.
    """

    frozen: Any = None
    positive: Any = None
    simplex: Any = None
    lower: Any = None
    upper: Any = None
    l1: Any = None
    equality: Callable[[Any], Any] | None = None
    inequality: Callable[[Any], Any] | None = None
    project: Callable[[Any], Any] | None = None
    prox: Callable[[Any, Any], Any] | None = None
    penalty: Callable[[Any], Any] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Validation:
    """Measure a loss after each epoch, and return the parameters for which it was lowest.

    Attributes:
        data: Held-out data, in the form of `data`. Without it, the training loss is measured.
        patience: Stop after this many epochs without a new best.
    """

    data: Any = None
    patience: int | None = None


@dataclasses.dataclass(frozen=True)
class Callback:
    """Plain Python to run at exact intervals; by default, after every epoch.

    Attributes:
        function: Called with a [`Snapshot`][jaxgd.Snapshot]. What it returns is ignored.
        steps: Call it whenever the step count is a multiple of this.
        epochs: Call it whenever the epoch count is a multiple of this.
    """

    function: Callable[[Any], Any]
    _: dataclasses.KW_ONLY
    steps: int | None = None
    epochs: int | None = None


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Where and how often to save a run. A bare path is the same with the default interval.

    Attributes:
        directory: Empty, absent, or holding checkpoints of the same call.
        seconds: The time between saves. By default it is 10 seconds, or longer if that is needed
            to keep saving under 3% of the run.
    """

    directory: str | os.PathLike[str]
    seconds: float | None = None

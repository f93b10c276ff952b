"""Checks `learning_rate` and `optimizer`."""

import numbers
from typing import Any

import numpy as np

from jaxgd._options import by_epoch
from jaxgd._trees import is_traced


def checked_rate(rate: Any, steps_per_epoch: int) -> Any:
    """A number, or a function of the step."""
    if isinstance(rate, by_epoch):
        schedule, smooth = rate.schedule, rate.smooth
        return lambda step: schedule(step / steps_per_epoch if smooth else step // steps_per_epoch)
    if _is_transformation(rate):
        raise TypeError("learning_rate was given an optax optimizer. Pass that as optimizer=.")
    if rate is None or callable(rate):
        return rate
    is_number = isinstance(rate, numbers.Real) or getattr(rate, "shape", None) == ()
    if not is_number or isinstance(rate, bool):
        raise TypeError(
            f"learning_rate must be a number or a schedule, but is {rate!r}. To try several, use"
            " jaxgd.sweep."
        )
    if is_traced(rate):
        return rate
    if not 0 <= float(rate) < np.inf:
        raise ValueError(
            f"learning_rate must be finite and not negative, but is {rate!r}. To climb, use"
            " jaxgd.maximize."
        )
    return float(rate)


def checked_optimizer(optimizer: Any, rate: Any) -> Any:
    if optimizer is None:
        return None
    if isinstance(optimizer, str):
        if rate is not None:
            raise ValueError(
                f"optimizer={optimizer!r} takes no learning_rate: jaxgd's own methods choose their"
                " steps. For one of optax's, pass it itself: optimizer=optax.adam."
            )
        return optimizer
    if _is_transformation(optimizer):
        if rate is not None:
            raise ValueError(
                "optimizer already has its rate, so learning_rate would be ignored. Drop it, or"
                " pass the factory: optimizer=optax.adam, learning_rate=1e-3."
            )
        return optimizer
    if callable(optimizer) and rate is not None and _is_transformation(made := optimizer(rate)):
        return made
    raise TypeError(
        "optimizer must be an optax transformation such as optax.adam(1e-3), or a factory such as"
        f" optax.adam together with learning_rate, but is {optimizer!r}."
    )


def _is_transformation(value: Any) -> bool:
    return hasattr(value, "init") and hasattr(value, "update")

"""Gradient descent as textbooks give it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks as checks
from jaxgd import stop
from jaxgd._api.minimize import minimize
from jaxgd._data.arrays import as_numeric
from jaxgd._loop.history import capacity_for
from jaxgd._status import Status


def gradient_descent(
    start: Any,
    gradient: Callable[[Any], Any],
    learning_rate: float,
    max_iter: int,
    tol: float = 1e-3,
) -> tuple[np.ndarray, Any]:
    """Repeat `x -= learning_rate * gradient(x)`, until every part of that step is below `tol`.

    The step that falls below `tol` is not taken.

    Args:
        start: A number or an array.
        gradient: The gradient at a point. Plain NumPy works, and `jax.numpy` is faster.
        learning_rate: The step size.
        max_iter: The most steps to take.
        tol: The step size at which to stop.

    Returns:
        Every point visited, the start included, and the last of them.
    """
    x, rule = as_numeric("start", start), stop.step_size(tol)
    checks.function("gradient", gradient)
    if learning_rate is None or callable(learning_rate):
        raise TypeError(f"learning_rate must be a number, but is {learning_rate!r}.")
    remaining = checks.whole_number("max_iter", max_iter, 0)
    if remaining is None:
        raise TypeError("max_iter must be an integer, but is None.")
    # The history thins out once full, so a long descent goes in stretches that fit.
    stretch = capacity_for(np.empty(x.size + 3, complex), None)
    visited = []
    while True:
        result = minimize(
            _finite_or_not,
            x,
            grad=functools.partial(_evaluate, gradient),
            learning_rate=learning_rate,
            max_steps=min(remaining, stretch),
            stop=rule,
            path=True,
        )
        x, remaining = result.params, remaining - result.steps
        visited.append(result.history.params)
        if result.status != Status.BUDGET or not remaining:
            break
    points = np.concatenate(visited + [np.asarray(x)[None]] * (result.status == Status.BUDGET))
    return points, points[-1]


def _evaluate(gradient: Callable[[Any], Any], x: jax.Array) -> jax.Array:
    try:
        return jnp.reshape(jnp.asarray(gradient(x)), x.shape)
    except jax.errors.JAXTypeError:  # textbooks write it in NumPy, which cannot be traced
        on_host = lambda x: np.asarray(gradient(np.array(x)), x.dtype).reshape(x.shape)
        return jax.pure_callback(on_host, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def _finite_or_not(x: Any) -> Any:
    """Stands in for the loss, which is not given: zero, or NaN once the descent has blown up."""
    return jnp.where(jnp.isfinite(x).all(), 0.0, jnp.nan)

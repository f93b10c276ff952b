"""Marks that tell jaxgd how a loss is built, so that it can make use of that."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_JITTED = type(jax.jit(abs))


class per_example:
    """Mark a loss as written for one row.

    The result takes a batch and returns one value per row. Because its rows are known to be
    independent, jaxgd may work through large data in chunks.

    ```python
    @jaxgd.per_example
    def loss(p, x, y):
        return (x @ p["w"] + p["b"] - y) ** 2 / 2
    ```
    """

    def __init__(self, loss: Callable[..., Any]) -> None:
        if not callable(loss):
            raise TypeError(f"per_example decorates a function, but was given {loss!r}.")
        self.one_row: Callable[..., Any] = loss.one_row if isinstance(loss, per_example) else loss
        functools.update_wrapper(self, loss, updated=())

    def __call__(self, params: Any, *batch: Any, **shared: Any) -> Any:
        return jax.vmap(lambda *row: self.one_row(params, *row, **shared))(*batch)


class least_squares:
    """Make a loss from a function that returns residuals.

    They may be an array of any shape, real or complex, or a list or dict of arrays. The loss is
    half their mean square. With nothing tuned, a batch fit then takes Gauss-Newton steps. It
    composes with [`per_example`][jaxgd.per_example] in either order.

    ```python
    @jaxgd.least_squares
    def loss(p, t, y):
        return p["size"] * jnp.exp(-p["rate"] * t) - y
    ```
    """

    def __init__(self, residuals: Callable[..., Any]) -> None:
        if not callable(residuals):
            raise TypeError(f"least_squares takes a function, but was given {residuals!r}.")
        is_marked = isinstance(residuals, least_squares)
        self.residuals: Callable[..., Any] = residuals.residuals if is_marked else residuals  # type: ignore[attr-defined]
        functools.update_wrapper(self, residuals, updated=())

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        function, is_per_example, _ = form_of(self.residuals)
        if is_per_example:
            return per_example(least_squares(function))(*args, **keywords)
        returned = function(*args, **keywords)
        residuals, *rest = returned if isinstance(returned, tuple) else (returned,)
        value = half_mean_square(as_real_rows(residuals, ()))
        return (value, *rest) if rest else value


def as_real_rows(residuals: Any, rows: tuple[int, ...]) -> jax.Array:
    """One real array of shape `(*rows, -1)`, with the same mean square as `residuals`."""
    parts = [jnp.reshape(leaf, (*rows, -1)) for leaf in jax.tree.leaves(residuals)]
    count = sum(part.shape[-1] for part in parts)
    parts = [x for z in parts for x in ((z.real, z.imag) if jnp.iscomplexobj(z) else (z,))]
    dtype = jnp.promote_types(jnp.result_type(*parts), jnp.float32)
    joined = jnp.concat([part.astype(dtype) for part in parts], axis=-1)
    return joined if joined.shape[-1] == count else joined * (joined.shape[-1] / count) ** 0.5


def half_mean_square(residuals: jax.Array) -> jax.Array:
    """Along the last axis."""
    return jnp.mean(residuals * residuals, -1) / 2


class Form(NamedTuple):
    function: Callable[..., Any]  # without its marks
    is_per_example: bool
    is_least_squares: bool


def form_of(loss: Callable[..., Any]) -> Form:
    """It looks inside any `jit`, which changes nothing but would hide a mark."""
    inner: Any = loss
    while isinstance(inner, _JITTED):
        inner = getattr(inner, "__wrapped__", None)
    if isinstance(inner, per_example):
        return form_of(inner.one_row)._replace(is_per_example=True)
    if isinstance(inner, least_squares):
        return form_of(inner.residuals)._replace(is_least_squares=True)
    return Form(loss, False, False)

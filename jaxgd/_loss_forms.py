"""Marks that tell jaxgd how a loss is built, so that it can make use of that."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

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


class Form(NamedTuple):
    function: Callable[..., Any]  # without its marks
    is_per_example: bool


def form_of(loss: Callable[..., Any]) -> Form:
    """It looks inside any `jit`, which changes nothing but would hide a mark."""
    inner: Any = loss
    while isinstance(inner, _JITTED):
        inner = getattr(inner, "__wrapped__", None)
    if isinstance(inner, per_example):
        return form_of(inner.one_row)._replace(is_per_example=True)
    return Form(loss, False)

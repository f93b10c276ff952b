"""Keeps the loop's control flow unbatched under `vmap`.

Left alone, `vmap` would give every run its own position in the data, and so its own gather, and
would copy each history buffer at every step. With these, runs share one clock and those that have
finished sit out. Without `vmap` they compile to nothing.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxgd._trees import select

T = TypeVar("T")


@custom_vmap
def least(value: jax.Array) -> jax.Array:
    """The smallest value that any run has."""
    return value


@least.def_vmap
def _least_of_runs(size: int, batched: Any, value: jax.Array) -> tuple[jax.Array, bool]:
    return least(value.min(0) if batched[0] else value), False


def any_run(condition: jax.Array) -> jax.Array:
    return ~least(~condition)


@custom_vmap
def _sits_out(inactive: jax.Array) -> jax.Array:
    return jnp.array(False)


@_sits_out.def_vmap
def _some_sit_out(size: int, batched: Any, inactive: jax.Array) -> tuple[jax.Array, bool]:
    return inactive, batched[0]


def if_active(active: jax.Array, new: T, old: T) -> T:
    """`new` for the active runs, given that at least one is."""
    return select(_sits_out(~active), old, new)


def when(condition: jax.Array, change: Callable[[T], T], value: T) -> T:
    """`change(value)` where `condition` holds. On the host, nothing compiles until it does."""
    if not isinstance(condition, jax.core.Tracer):
        return change(value) if condition else value
    changed = lambda value: if_active(condition, change(value), value)
    return jax.lax.cond(any_run(condition), changed, lambda value: value, value)

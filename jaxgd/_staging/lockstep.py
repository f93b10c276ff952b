"""Keeps the loop's control flow unbatched under `vmap`.

Left alone, `vmap` would give every run its own position in the data, and so its own gather, and
would copy each history buffer at every step. With these, runs share one clock and those that have
finished sit out. Without `vmap` they compile to nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from jaxgd._backend import Scalar, cond, select

_GROUP = 16  # runs; with fewer, launching kernels takes longer than running them


def least(value: Scalar) -> Scalar:
    """The smallest value that any run has."""
    return _least(value) if isinstance(value, jax.core.Tracer) else value


@custom_vmap
def _least(value: jax.Array) -> jax.Array:
    return value


@_least.def_vmap
def _least_of_runs(size: int, batched: Any, value: jax.Array) -> tuple[jax.Array, bool]:
    return _least(value.min(0) if batched[0] else value), False


def any_run(condition: Scalar) -> Scalar:
    return ~least(~condition)


@custom_vmap
def _sits_out(inactive: jax.Array) -> jax.Array:
    return jnp.array(False)


@_sits_out.def_vmap
def _some_sit_out(size: int, batched: Any, inactive: jax.Array) -> tuple[jax.Array, bool]:
    return inactive, batched[0]


def if_active[T](active: Scalar, new: T, old: T) -> T:
    """`new` for the active runs, given that at least one is."""
    return select(_sits_out(~active), old, new) if isinstance(active, jax.core.Tracer) else new


def when[T](condition: Scalar, change: Callable[[T], T], value: T) -> T:
    """`change(value)` where `condition` holds. On the host, nothing compiles until it does."""
    return cond(
        any_run(condition), lambda: if_active(condition, change(value), value), lambda: value
    )


def in_small_groups[T](function: Callable[..., T]) -> Callable[..., T]:
    """Under `vmap` it takes a few runs at a time, so one that goes on for long holds up few."""
    grouped = custom_vmap(function)

    @grouped.def_vmap
    def one_after_another(size: int, batched: Any, *args: Any) -> tuple[T, Any]:
        leaves, structure = jax.tree.flatten(args)
        varies = jax.tree.leaves(batched)
        on_runs = jax.vmap(
            lambda *leaves: function(*jax.tree.unflatten(structure, leaves)),
            [0 if it_varies else None for it_varies in varies],
            axis_size=size if size <= 2 * _GROUP else _GROUP,
        )

        def on_group(runs: jax.Array) -> T:
            return on_runs(*(x[runs] if it_varies else x for x, it_varies in zip(leaves, varies)))

        if size <= 2 * _GROUP:
            results = on_runs(*leaves)
        else:  # the last group is filled with copies of the last run
            places = np.minimum(np.arange(size + -size % _GROUP), size - 1).reshape(-1, _GROUP)
            results = jax.lax.map(on_group, places)
            results = jax.tree.map(lambda x: x.reshape(places.size, *x.shape[2:])[:size], results)
        return results, jax.tree.map(lambda _: True, results)

    return grouped

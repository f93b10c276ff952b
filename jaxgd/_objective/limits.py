"""Constraints and non-smooth penalties, as they act on a step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._staging.traced import Traced
from jaxgd._trees import Leaves, cast_like, pytree, total


class Region(NamedTuple):
    """The box around a point in which bounds and an L1 penalty leave the loss smooth."""

    slope: jax.Array  # the gradient there, and zero for whatever is pinned
    free: jax.Array
    lower: jax.Array
    upper: jax.Array


def region(x: jax.Array, gradient: jax.Array, lower: Any, upper: Any, l1: Any) -> Region:
    # From zero, a penalised parameter may move only to the side that its gradient favours.
    side = jnp.where(x == 0, -jnp.sign(gradient), jnp.sign(x))
    lower = jnp.where((l1 > 0) & (side >= 0), jnp.maximum(lower, 0), lower)
    upper = jnp.where((l1 > 0) & (side <= 0), jnp.minimum(upper, 0), upper)
    slope = gradient + l1 * side
    pinned = ((x <= lower) & (slope > 0)) | ((x >= upper) & (slope < 0)) | (lower == upper)
    return Region(jnp.where(pinned, 0, slope), ~pinned, lower, upper)


@pytree
class Limits:
    """Bounds and L1 strengths leaf by leaf, or else a projection or proximal map."""

    lower: Leaves | None = None
    upper: Leaves | None = None
    l1: Leaves | None = None
    prox: Traced | None = None  # (params, rate) -> params; a projection ignores the rate
    prox_penalty: Traced | None = None

    @property
    def is_box(self) -> bool:
        return self.lower is not None

    @property
    def constrains(self) -> bool:
        return self.is_box or self.prox is not None

    def penalty(self, params: Leaves) -> jax.Array | float:
        if self.l1 is not None:
            return total([l1 * jnp.abs(leaf) for l1, leaf in zip(self.l1, params)])
        return 0.0 if self.prox_penalty is None else self.prox_penalty(params)

    def regions(self, params: Leaves, gradient: Leaves) -> list[Region]:
        assert self.lower is not None and self.upper is not None
        l1 = self.l1 or [0.0] * len(params)
        return list(map(region, params, gradient, self.lower, self.upper, l1))

    def feasible(self, params: Leaves) -> Leaves:
        if self.lower is not None and self.upper is not None:
            return cast_like(list(map(jnp.clip, params, self.lower, self.upper)), params)
        return params if self.prox_penalty is not None else self.proximal(params, 0.0)

    def proximal(self, params: Leaves, rate: Any) -> Leaves:
        if self.prox is None:
            return params
        return cast_like(self.prox(params, jnp.asarray(rate, float)), params)

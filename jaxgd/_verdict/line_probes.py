"""Walks away from a point, to see what its curvature cannot."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._data.shuffle import random_signs
from jaxgd._objective.landscape import Landscape
from jaxgd._trees import select
from jaxgd._verdict.quadratic_model import Model


class Surroundings(NamedTuple):
    lowest_value: jax.Array
    lowest: jax.Array
    is_plateau: jax.Array


def look_around(
    landscape: Landscape,
    x: jax.Array,
    value: jax.Array,
    margin: jax.Array,
    model: Model,
    directions: jax.Array,
    extent: jax.Array,
    free: jax.Array,
) -> Surroundings:
    """Goes both ways in growing strides, until the loss rises.

    It follows `directions` (the softest, and the ray from the origin) and the flat parameters. It
    crosses no ridge, so a lower point that it finds is in the same basin.
    """
    # A gradient that autodiff could not check may be wrong, and only short strides show a slope.
    boldness = 16 if landscape.loss.objective.gradients else 256

    def within_extent(direction: jax.Array) -> jax.Array:
        span = jnp.max(jnp.where(free, jnp.abs(direction) / extent, 0))
        return direction / jnp.where(span > 0, span, 1)

    def walk(best: tuple, route: tuple) -> tuple[tuple, jax.Array]:
        direction, furthest, follows_valley = route
        noticeable = boldness * jnp.sqrt(margin) / jnp.linalg.norm(direction / model.scale)
        first = jnp.clip(jnp.nan_to_num(noticeable), landscape.eps, 2**-6)
        first = 2 ** jnp.floor(jnp.log2(first))  # so that a walk inwards visits zero exactly

        def onwards(carry: tuple) -> tuple:
            stride, _, best = carry
            point = landscape.feasible(x + stride * direction)
            if model.settle is not None:  # a narrow valley bends away from any straight line
                point = jax.lax.cond(follows_valley, model.settle, lambda point: point, point)
            height = landscape.value(point)
            rise = jnp.where(jnp.isnan(height), jnp.inf, height - value)
            if landscape.limits.constrains:  # a wall is as good as a rise
                blocked = jnp.abs(point - x - stride * direction) > stride * jnp.abs(direction) / 2
                rise = jnp.where(blocked.any() & (stride >= 1), jnp.inf, rise)
            best = select((height < best[0]) & jnp.isfinite(height), (height, point), best)
            return stride * jnp.where(stride < 2**-3, 8, 2), rise, best

        unfinished = lambda carry: (
            direction.any() & (carry[0] <= furthest) & (carry[1] <= 64 * margin)
        )
        _, rise, best = jax.lax.while_loop(
            unfinished, onwards, (first, jnp.zeros_like(value), best)
        )
        return best, rise

    soft, ray = within_extent(directions[0]), 0.9 * directions[1]
    flat = within_extent(model.flat * jnp.where(x == 0, random_signs(0, x.shape, x.dtype), x))
    # The ray stops short of the origin, where a loss that ignores scale is not defined.
    directions = jnp.where(free, jnp.stack([soft, -soft, ray, -ray, flat, -flat]), 0)
    (lowest_value, lowest), rises = jax.lax.scan(
        walk, (value, x), (directions, jnp.array([8, 8, 8, 1, 8, 8]), jnp.arange(6) < 2)
    )

    rises = rises.reshape(3, 2)[1:]
    higher = rises.max(1)
    one_sided = ((rises.min(1) <= margin) & (higher > 64 * margin) & jnp.isfinite(higher)).any()
    featureless = model.flat.any() & ~(free & ~model.flat).any() & (rises[1] <= margin).any()
    return Surroundings(lowest_value, lowest, one_sided | featureless)

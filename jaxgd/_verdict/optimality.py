"""Decides whether a point is a minimum. docs/verdicts.md gives the reasoning."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._data.shuffle import random_signs
from jaxgd._objective.landscape import Landscape
from jaxgd._trees import select
from jaxgd._verdict.line_probes import look_around
from jaxgd._verdict.quadratic_model import local_model


class Circumstances(NamedTuple):
    start: jax.Array
    achieved: jax.Array  # how far the loss has fallen in this run
    stuck: jax.Array  # the loss has not moved for a long time
    exhausted: jax.Array  # and the method is jaxgd's own, so no rate is to blame
    tolerance: jax.Array
    resolution: jax.Array  # the relative spacing of each parameter, as the loss receives it


class Finding(NamedTuple):
    is_minimum: jax.Array
    found_lower: jax.Array
    lower: jax.Array


def examine(landscape: Landscape, x: jax.Array, run: Circumstances) -> Finding:
    eps = landscape.eps
    tight = jnp.maximum(jnp.maximum(2 * run.resolution, 1e-12), run.tolerance)
    loose = jnp.maximum(tight, max(eps**0.55, 2e-8))
    value, gradient = landscape.value_and_gradient(x)
    region = landscape.region(x, gradient)
    model = local_model(landscape, x, value, region)
    scale, curved = model.scale, region.free & ~model.flat

    # Nothing is ever relatively close to zero, so a vanishing parameter is tried at zero itself.
    reach = scale * jnp.max(jnp.where(curved, jnp.abs(run.start) / scale, 0))
    vanished = jnp.where(run.exhausted, loose * reach, tight * jnp.minimum(reach, 1))
    vanishing = curved & (jnp.abs(x) <= vanished)
    at_zero = jnp.clip(jnp.where(vanishing, 0, x), region.lower, region.upper)
    nudge = jnp.minimum(4 * eps * scale * jnp.sqrt(jnp.abs(value)), loose * _at_least_one(x))
    nudge = jnp.where(curved, 4 * run.resolution * jnp.abs(x) + nudge, 0)
    noise = _rounding_noise(landscape, x, value, gradient, nudge, at_zero)
    at_zero_too = vanishing & (noise.slope_at_zero == 0)
    slope = jnp.where(at_zero_too, 0, region.slope)

    size = jnp.where(curved, x / scale, 0)
    negligible = noise.value + eps * jnp.abs(value) + jnp.sum((tight * size) ** 2) / 2
    tolerable = jnp.minimum(jnp.sum((loose * size) ** 2), eps * run.achieved)
    tolerable = jnp.maximum(negligible, jnp.where(run.stuck, tolerable, 0))
    closer = jnp.where(run.stuck, loose, jnp.maximum(tight, max(eps**0.55 / 10, 2e-8)))
    nearby = jnp.sum((closer * size) ** 2)
    prediction = model.predict(slope, jnp.minimum(negligible, nearby), tolerable)

    # A constant added to the loss makes any gain negligible, so the parameters must be close too.
    quiet = jnp.abs(slope) <= 4 * noise.gradient
    close = jnp.abs(scale * slope) * scale <= loose * _at_least_one(x)
    # A valley too narrow for the precision may go on, far past what is predicted.
    faint = (prediction.gain - prediction.clear_gain) / jnp.abs(value)
    drowned = (prediction.least_curvature < 64 * eps) & (negligible > 3e-5 * jnp.abs(value))
    resolved = (faint <= jnp.where(run.stuck, 1e-5, eps**0.7)) & ~(drowned & ~at_zero_too.any())
    trustworthy = resolved | (jnp.abs(value) <= 16 * negligible)
    predicted_minimum = (
        (prediction.gain <= tolerable)
        & trustworthy
        & ((prediction.clear_gain <= nearby) | quiet.all())
        & jnp.where(model.flat, slope == 0, close | quiet).all()
        & (prediction.least_curvature > -1e-2)
    )

    # Curvature is blind to plateaus, inflections and losses that fall for ever, so look as well.
    extent = jnp.maximum(jnp.abs(x), jnp.abs(run.start))
    extent = jnp.where(extent > 0, extent, jnp.maximum(1, scale * jnp.linalg.norm(size)))
    margin = 4 * tolerable + 16 * eps * jnp.abs(value) + 4 * jnp.sum((at_zero_too * size) ** 2)
    ray = jnp.where(at_zero_too, 0, x)
    directions = jnp.where(region.free, jnp.stack([scale * prediction.softest, ray]), 0)
    around = look_around(landscape, x, value, margin, model, directions, extent, region.free)
    found_lower = around.lowest_value < value - margin
    is_minimum = predicted_minimum & jnp.isfinite(value) & ~(found_lower | around.is_plateau)
    return Finding(is_minimum, found_lower, around.lowest)


def _at_least_one(x: jax.Array) -> jax.Array:
    # An absolute size only ever adds a condition, so units cannot make it lie.
    return jnp.maximum(jnp.abs(x), 1)


class _Noise(NamedTuple):
    value: jax.Array
    gradient: jax.Array
    slope_at_zero: jax.Array


def _rounding_noise(
    landscape: Landscape,
    x: jax.Array,
    value: jax.Array,
    gradient: jax.Array,
    nudge: jax.Array,
    at_zero: jax.Array,
) -> _Noise:
    """How much the loss and gradient change over moves too small to matter."""
    region = landscape.region(x, gradient)

    def sample(number: jax.Array, noise: _Noise) -> _Noise:
        nudged = x + nudge * random_signs(number // 2, x.shape, x.dtype) * (1 - 2 * (number % 2))
        point = jnp.where(number < 4, jnp.clip(nudged, region.lower, region.upper), at_zero)
        new_value, new_gradient = landscape.value_and_gradient(point)
        finite = lambda change: jnp.where(jnp.isfinite(change), jnp.abs(change), 0)
        noisier = noise._replace(
            value=jnp.maximum(noise.value, finite(new_value - value)),
            gradient=jnp.maximum(noise.gradient, finite(new_gradient - gradient)),
        )
        slope = landscape.region(point, new_gradient).slope
        return select(number < 4, noisier, noise._replace(slope_at_zero=slope))

    start = _Noise(jnp.zeros_like(value), jnp.zeros_like(x), region.slope)
    return jax.lax.fori_loop(0, 4 + (at_zero != x).any(), sample, start)

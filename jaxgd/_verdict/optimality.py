"""Decides whether a point is a minimum. docs/verdicts.md gives the reasoning."""

from typing import NamedTuple

import numpy as np

from jaxgd._backend import Array, Scalar, cond, fori_loop, like_xla, namespace, select
from jaxgd._data.shuffle import random_signs
from jaxgd._objective.landscape import Landscape, real_size
from jaxgd._objective.limits import Limits, Region
from jaxgd._objective.loss import Loss
from jaxgd._staging.cache import compiled
from jaxgd._trees import Leaves
from jaxgd._verdict import tolerances
from jaxgd._verdict.gradient_mapping import ProjectedLandscape
from jaxgd._verdict.line_probes import Surroundings, probe
from jaxgd._verdict.quadratic_model import Model, quadratic_model


class Standard(NamedTuple):
    """How close is close enough. It can relax the verdict only as far as `tolerances.loose`."""

    tol: Scalar
    resolutions: list[Scalar]  # each leaf's machine epsilon, as the loss receives it
    start: Leaves  # sets the scale of a parameter that ends near zero
    achieved: Scalar  # how far the loss has fallen from there
    stuck: Scalar  # the loss has not moved for a long time
    exhausted: Scalar  # and no learning rate is to blame for that
    seeks_lower: Scalar  # look for a lower point even if this one has failed already


class Report(NamedTuple):
    is_minimum: Scalar
    found_lower: Scalar
    lower: Leaves


def check(loss: Loss, limits: Limits, point: Leaves, standard: Standard, on_host: bool) -> Report:
    """With `on_host`, `point` is NumPy's; otherwise the whole verdict is one compiled program."""
    with like_xla():
        return (_check if on_host else compiled(_check))(loss, limits, point, standard)


def _check(loss: Loss, limits: Limits, point: Leaves, standard: Standard) -> Report:
    landscape = Landscape(loss.with_trusted_gradient(), limits, point)
    x = landscape.flatten(point)
    with landscape.full_precision():
        if limits.prox is not None:
            landscape = ProjectedLandscape(landscape, x)
        return _examine(landscape, x, standard)


def _examine(landscape: Landscape, x: Array, standard: Standard) -> Report:
    xp, eps, stuck = landscape.xp, landscape.eps, standard.stuck
    start, resolution = landscape.flatten(standard.start), _resolution(landscape, standard)
    tight = tolerances.tight(resolution, xp.asarray(standard.tol, x.dtype))
    loose = tolerances.loose(tight, eps)
    value, gradient = landscape.value_and_gradient(x)
    region = landscape.region(x, gradient)
    model = quadratic_model(landscape, x, value, region)
    scale, curved = model.scale, region.free & ~model.flat
    u = xp.where(curved, x / scale, 0)
    # An absolute size only ever adds a condition, so units cannot make it lie.
    absolute = loose * xp.maximum(abs(x), 1)

    reach = scale * xp.max(xp.where(curved, xp.abs(start) / scale, 0))
    vanishing = abs(x) <= select(standard.exhausted, loose * reach, tight * xp.minimum(reach, 1))
    vanished = _stationary_at_zero(landscape, x, region, curved & vanishing)
    slope = xp.where(vanished, 0, region.slope)

    nudge = 4 * resolution * xp.abs(x) + xp.minimum(4 * eps * scale * xp.sqrt(abs(value)), absolute)
    noise = _rounding_noise(landscape, x, value, gradient, xp.where(curved, nudge, 0))
    negligible = tolerances.negligible_gain(noise.value, value, eps, tight, u)
    when_stuck = tolerances.stuck_gain(standard.achieved.astype(x.dtype), eps, loose, u)
    tolerable = select(stuck, xp.maximum(negligible, when_stuck), negligible)
    nearby = ((select(stuck, loose, tolerances.near(tight, eps)) * u) ** 2).sum()
    prediction = model.predict(slope, xp.minimum(negligible, nearby), tolerable)

    # A constant added to the loss makes any gain negligible, so the parameters must be close too.
    quiet = abs(slope) <= tolerances.NOISE_FACTOR * noise.gradient
    close = abs(scale * slope) * scale <= absolute
    is_close = ((prediction.clear_gain <= nearby) | quiet.all()) & xp.where(
        model.flat, slope == 0, close | quiet
    ).all()
    # A valley too narrow for the precision may go on, far past what is predicted.
    faint = prediction.gain - prediction.clear_gain
    drowned = tolerances.is_drowned(prediction.least_curvature, negligible, value, eps)
    resolved = (faint <= tolerances.faint_gain(value, eps, stuck)) & (~drowned | vanished.any())
    is_predicted = (
        (prediction.gain <= tolerable)
        & is_close
        & (resolved | tolerances.is_zero_loss(value, negligible))
        & (prediction.least_curvature > tolerances.NEGATIVE_CURVATURE)
    )

    # Curvature is blind to plateaus, inflections and losses that fall for ever, so look as well.
    margin = tolerances.margin(tolerable, value, eps, xp.where(vanished, u, 0))
    directions = scale * prediction.softest, xp.where(vanished, 0, x)
    extent = _extent(x, start, model, u)
    around = cond(
        is_predicted | standard.seeks_lower,
        lambda: probe(landscape, x, value, margin, model, directions, extent, region.free),
        lambda: Surroundings(value, x, xp.bool_(False)),
    )
    found_lower = around.lowest_value < value - margin
    is_minimum = is_predicted & xp.isfinite(value) & ~(found_lower | around.is_plateau)
    return Report(is_minimum, found_lower, landscape.unflatten(around.lowest))


def _resolution(landscape: Landscape, standard: Standard) -> Array:
    xp, sizes = landscape.xp, [real_size([leaf]) for leaf in landscape.like]
    by_leaf = xp.maximum(xp.asarray(standard.resolutions, landscape.dtype), landscape.eps)
    return xp.repeat(by_leaf, np.array(sizes))


def _extent(x: Array, start: Array, model: Model, u: Array) -> Array:
    """How far each parameter may plausibly range."""
    xp = namespace(x)
    seen = xp.maximum(abs(x), abs(start))
    return xp.where(seen > 0, seen, xp.maximum(1, model.scale * xp.linalg.norm(u)))


def _stationary_at_zero(landscape: Landscape, x: Array, region: Region, vanishing: Array) -> Array:
    """Nothing is ever relatively close to zero, so what vanishes is tried at zero itself."""
    xp = landscape.xp
    point = xp.clip(xp.where(vanishing, 0, x), region.lower, region.upper)
    there = lambda: landscape.region(point, landscape.value_and_gradient(point)[1]).slope
    return vanishing & (cond((point != x).any(), there, lambda: region.slope) == 0)


class _Noise(NamedTuple):
    value: Scalar
    gradient: Array


def _rounding_noise(
    landscape: Landscape, x: Array, value: Scalar, gradient: Array, nudge: Array
) -> _Noise:
    """How much the loss and gradient change over four moves too small to matter."""
    xp, region = landscape.xp, landscape.region(x, gradient)
    finite = lambda change: xp.where(xp.isfinite(change), abs(change), 0)

    def sample(number: Scalar, noise: _Noise) -> _Noise:
        move = nudge * random_signs(number >> 1, x)
        point = xp.clip(x + select(number & 1 == 0, move, -move), region.lower, region.upper)
        new_value, new_gradient = landscape.value_and_gradient(point)
        return _Noise(
            xp.maximum(noise.value, finite(new_value - value)),
            xp.maximum(noise.gradient, finite(new_gradient - gradient)),
        )

    return fori_loop(0, 4, sample, _Noise(xp.zeros_like(value), xp.zeros_like(x)))

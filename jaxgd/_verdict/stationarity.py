"""What the gradient and Hessian say of a point, weighed against the loss's own rounding noise."""

from typing import NamedTuple

import numpy as np

from jaxgd._backend import Array, Scalar, cond, fori_loop, namespace, select
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Region
from jaxgd._objective.random_vectors import random_signs
from jaxgd._verdict import tolerances
from jaxgd._verdict.line_probes import Site
from jaxgd._verdict.quadratic_model import Model, quadratic_model


class Bar(NamedTuple):
    """A `Standard` for the flattened parameters."""

    tol: Scalar
    resolution: Array
    start: Array
    achieved: Scalar
    stuck: Scalar
    exhausted: Scalar


class LocalView(NamedTuple):
    site: Site
    model: Model
    softest: Array
    least_curvature: Scalar
    vanished: Array  # the parameters that are taken to be zero
    is_stationary: Scalar
    is_saddle: Scalar
    is_resolved: Scalar
    may_be_level: Scalar  # along the softest direction, if that bends; and the loss is not zero


class _Allowance(NamedTuple):
    """What the model may predict of a point that passes."""

    negligible: Scalar  # gain
    tolerable: Scalar  # the same, or more for a stuck run
    nearby: Scalar  # the gain of a Newton step that counts as none
    noise: Scalar  # of the loss
    is_quiet: Scalar  # the whole slope is within its own noise
    each_is_close: Scalar
    vanished: Array


def local_view(landscape: Landscape, x: Array, bar: Bar, pinned: Array) -> LocalView:
    # The work is split up so that few long vectors are held during the model's solves.
    xp = landscape.xp
    value, gradient = landscape.value_and_gradient(x)
    region = landscape.region(x, gradient)
    slope = select(pinned.any(), xp.where(pinned, 0, region.slope), region.slope)
    region = region._replace(slope=slope, free=region.free & ~pinned)
    model = quadratic_model(landscape, x, value, gradient, region)
    # The gradient's noise can only excuse a slope, and the loss alone is quicker to sample.
    if landscape.has_own_value and landscape.has_dense_hessian and xp is np:
        allowed = _allowance(landscape, x, value, None, region, model, bar)
        view = _view(landscape, x, value, region.free, region.slope, model, bar, allowed)
        if view.is_stationary:
            return view
    allowed = _allowance(landscape, x, value, gradient, region, model, bar)
    free, slope = region.free, region.slope
    del gradient, region
    return _view(landscape, x, value, free, slope, model, bar, allowed)


def _view(
    landscape: Landscape,
    x: Array,
    value: Scalar,
    free: Array,
    slope: Array,
    model: Model,
    bar: Bar,
    allowed: _Allowance,
) -> LocalView:
    xp, eps = landscape.xp, landscape.eps
    negligible, tolerable, vanished = allowed.negligible, allowed.tolerable, allowed.vanished
    slope = xp.where(vanished, 0, model.scale * slope)
    is_exact_fit = tolerances.is_zero_loss(value, negligible)
    most_faint = tolerances.faint_gain(value, eps, bar.stuck)
    enough = xp.minimum(negligible, allowed.nearby)
    enough = select(is_exact_fit, enough, xp.minimum(enough, most_faint))
    prediction = model.predict(slope, enough, tolerable)
    # A constant added to the loss makes any gain negligible, so the parameters must be close too.
    is_close = (prediction.clear_gain <= allowed.nearby) | allowed.is_quiet
    is_close &= allowed.each_is_close

    # A valley too narrow for the precision may go on, far past what is predicted.
    faint = prediction.gain - prediction.clear_gain
    drowned = tolerances.is_drowned(prediction.least_curvature, negligible, value, eps)
    resolved = faint <= most_faint
    resolved &= ~drowned | vanished.any()
    u = _in_units(x, model, free)
    fall = abs(value) + bar.achieved
    cancels = tolerances.is_cancelling(u, _in_units(bar.start, model, free), fall)
    resolved |= is_exact_fit & ~cancels
    noisy = tolerances.is_noisy(allowed.noise, value, bar.achieved, bar.resolution, u)

    seen = xp.maximum(abs(x), abs(bar.start))
    site = Site(
        x,
        value,
        free,
        extent=xp.where(seen > 0, seen, xp.maximum(1, model.scale * xp.linalg.norm(u))),
        margin=tolerances.margin(tolerable, value, eps, xp.where(vanished, u, 0)),
        noise_margin=tolerances.margin(allowed.noise, value, eps, xp.where(vanished, u, 0)),
    )
    loose = tolerances.loose(tolerances.tight(bar.resolution, bar.tol), eps)
    is_soft = prediction.least_curvature < -tolerances.negative_curvature(loose)
    return LocalView(
        site,
        model,
        model.scale * prediction.softest,
        prediction.least_curvature,
        vanished,
        is_stationary=(prediction.gain <= tolerable) & is_close,
        is_saddle=~(prediction.least_curvature > tolerances.negative_curvature(loose)),
        is_resolved=resolved & prediction.is_complete & ~noisy,
        may_be_level=is_soft & ~is_exact_fit,
    )


def _in_units(point: Array, model: Model, free: Array) -> Array:
    """Those of the curvature; zero for a parameter that has none."""
    return namespace(point).where(free & ~model.flat, point / model.scale, 0)


def _allowance(
    landscape: Landscape,
    x: Array,
    value: Scalar,
    gradient: Array | None,
    region: Region,
    model: Model,
    bar: Bar,
) -> _Allowance:
    xp, eps, stuck = landscape.xp, landscape.eps, bar.stuck
    tight = tolerances.tight(bar.resolution, bar.tol)
    loose = tolerances.loose(tight, eps)
    scale, curved = model.scale, region.free & ~model.flat
    # An absolute size only ever adds a condition, so units cannot make it lie.
    # A parameter that has kept the size it was given needs none, and on a tail one would be vast.
    has_size = (bar.start != 0) & (2 * xp.abs(x) >= xp.abs(bar.start))
    absolute = lambda: loose * xp.where(has_size, abs(x), xp.maximum(abs(x), 1))

    def vanishing() -> Array:
        reach = scale * xp.max(abs(_in_units(bar.start, model, region.free)))
        return abs(x) <= select(bar.exhausted, loose * reach, tight * xp.minimum(reach, 1))

    vanished = _stationary_at_zero(landscape, x, region, curved & vanishing())
    nudge = xp.minimum(4 * eps * scale * xp.sqrt(abs(value)), absolute())
    nudge = xp.where(curved, 4 * bar.resolution * xp.abs(x) + nudge, 0)
    noise = _rounding_noise(landscape, x, value, gradient, region, nudge)
    del nudge

    slope = xp.where(vanished, 0, abs(region.slope))
    quiet = slope <= tolerances.NOISE_FACTOR * noise.gradient
    is_close = xp.where(model.flat, slope == 0, quiet | (scale * slope * scale <= absolute()))
    u = _in_units(x, model, region.free)
    negligible = tolerances.negligible_gain(noise.value, value, eps, tight, u)
    when_stuck = tolerances.stuck_gain(bar.achieved, eps, loose, u)
    return _Allowance(
        negligible,
        tolerable=select(stuck, xp.maximum(negligible, when_stuck), negligible),
        nearby=((select(stuck, loose, tolerances.near(tight, eps)) * u) ** 2).sum(),
        noise=noise.value,
        is_quiet=quiet.all(),
        each_is_close=is_close.all(),
        vanished=vanished,
    )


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
    landscape: Landscape,
    x: Array,
    value: Scalar,
    gradient: Array | None,
    region: Region,
    nudge: Array,
) -> _Noise:
    """How much the loss and any `gradient` change over four moves too small to matter."""
    xp = landscape.xp
    larger = lambda old, new: xp.where(xp.isfinite(new) & (new > old), new, old)

    def nudged(number: Scalar) -> Array:
        sign = select(number & 1 == 0, 1, -1)
        return xp.clip(random_signs(number >> 1, x) * nudge * sign + x, region.lower, region.upper)

    def sample(number: Scalar, noise: _Noise) -> _Noise:
        if gradient is None:
            new_value, spread = landscape.value(nudged(number)), noise.gradient
        else:
            new_value, spread = landscape.value_and_gradient(nudged(number))
            spread = larger(noise.gradient, xp.abs(spread - gradient))
        return _Noise(larger(noise.value, abs(new_value - value)), spread)

    return fori_loop(0, 4, sample, _Noise(xp.zeros_like(value), xp.zeros(x.shape, x.dtype)))

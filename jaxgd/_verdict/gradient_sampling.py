"""Judges a point on a kink, by the gradients around it (Burke, Lewis and Overton, 2005).

Each gradient gives a plane. If the loss is convex close by, the planes lie under it, and so does
any weighted mean of them. A mean that is level, and that all but touches the loss at the point,
shows a minimum. Where the loss is not convex, saddles have such a mean too. So no kink may bend
downwards, and a search from a little way off must find nothing lower.
"""

import math
from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, fori_loop, select, while_loop
from jaxgd._objective import dilation, kinks
from jaxgd._objective.dilation import Sample, Walk
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.random_vectors import random_signs, random_vector
from jaxgd._verdict import plateaus, tolerances
from jaxgd._verdict.line_probes import Site
from jaxgd._verdict.planes import Mean, Planes, most_level
from jaxgd._verdict.stationarity import Bar

MOST_PARAMETERS = 64  # past this, a level mean takes too many planes
_SOME_WAY_OFF, _FURTHEST = 2**-7, 8  # sizes
_COARSE = 1e-9  # sizes; a walk from there has left any saddle before its moves are this short
_CLOSE_WALKS, _CLOSE_WALKS_IF_STUCK = 2, 6  # a run that still moves will be judged again
_MOVES_PER_PARAMETER = 100  # about twice what a walk takes to find twelve digits
_CHORDS, _POINTS_ON_CHORD = 4, 24  # each chord crosses 19 in 20 of the kinks through the point


class Evidence(NamedTuple):
    is_minimum: Scalar
    is_resolved: Scalar
    found_lower: Scalar
    lower: Array


class _Found(NamedTuple):
    walks: Scalar
    mean: Mean
    valley: Array  # in sizes: the way in which the last close walk was least hemmed in
    best: Sample
    walks_off: Scalar  # that are still to start from some way off
    has_returned: Scalar  # from all those so far


def weigh(landscape: Landscape, x: Array, size: Array, bar: Bar, seeks_lower: Scalar) -> Evidence:
    """With `seeks_lower`, it goes on past the first lower point that it finds, to the lowest."""
    xp, here = landscape.xp, dilation.sample(landscape, x, size)
    noise = _noise(landscape, here, tolerances.tight(bar.resolution, bar.tol) * size)
    margin = tolerances.kink_margin(noise, here.value, landscape.eps)
    site = Site(x, here.value, xp.ones(x.shape, bool), size, margin, margin)
    tries = select(bar.stuck, _CLOSE_WALKS_IF_STUCK, _CLOSE_WALKS)
    found = _search(landscape, site, here, tries, seeks_lower)
    best = cond(
        found.mean.is_level & ~_is_lower(found.best, site),
        lambda: _along_valley(landscape, site, here, found.valley),
        lambda: found.best,
    )
    # A tail is as level as a minimum, so only a loss that has none may be level some way off.
    has_tails = not kinks.is_piecewise_polynomial(landscape.loss, landscape.like)
    holds = found.mean.is_level & ~_is_lower(best, site) & (found.has_returned | (not has_tails))

    def is_sound() -> Scalar:
        dormant = ~found.mean.planes.slopes.any(0)
        suspects = select(dormant.any(), dormant, here.slope == 0)
        wide = site._replace(extent=xp.maximum(size, abs(bar.start)))
        far = plateaus.scatter(landscape, wide, bar.start, suspects)
        is_stranded = far.is_lower | (far.is_felt & dormant.any() & has_tails)
        return ~is_stranded & ~_bends_down(landscape, x, size)

    is_resolved = tolerances.is_kink_resolved(margin, here.value, bar.tol)
    holds = cond(holds & is_resolved, is_sound, lambda: xp.bool_(False))
    return Evidence(holds, is_resolved, _is_lower(best, site) & xp.isfinite(best.value), best.x)


def _is_lower(found: Sample, site: Site) -> Scalar:
    return found.value < site.value - site.margin


def _search(
    landscape: Landscape, site: Site, here: Sample, tries: Scalar, seeks_lower: Scalar
) -> _Found:
    """Walks close by until their planes have a level mean, and then from further off."""
    xp, eps, x, size = landscape.xp, landscape.eps, site.x, site.extent
    finest = xp.asarray([max(eps, tolerances.FINEST) / 64, max(eps, _COARSE)], x.dtype)
    spanning = lambda vector: vector / xp.where(vector.any(), abs(vector).max(), 1)

    is_linear = kinks.is_piecewise_linear(landscape.loss, landscape.like)
    units = size if is_linear else None  # elsewhere, a slight slope may be a tail's

    def again(last: _Found) -> _Found:
        mean, draw = last.mean, random_vector(last.walks + 1, x)
        is_close = ~mean.is_level & (last.walks < tries)
        # Along a smooth valley, a walk may come from one side only. The next starts on the other.
        beyond = kinks.NEARBY / 4 * (draw / 4 - spanning(mean.tilt))
        close = select(last.walks == 0, kinks.shortest_chord(eps) * draw, beyond), finest[0]
        side = select(last.walks_off == 1, last.valley, -last.valley)
        offset, quiet = select(is_close, close, (_SOME_WAY_OFF * (side + draw / 2), finest[1]))
        walk, planes = _walk(landscape, site, offset, quiet, mean.planes, seeks_lower)
        best, is_lower = walk.best, _is_lower(walk.best, site)
        mean = cond(is_close & ~is_lower, lambda: most_level(planes, eps, units), lambda: mean)
        valley = spanning(walk.metric @ spanning(draw @ walk.metric))
        is_unused = (best.gradient == 0) & (here.gradient == 0)
        has_returned = (
            is_close | ((xp.abs(best.x - x) <= _SOME_WAY_OFF / 8 * size) | is_unused).all()
        )
        return _Found(
            last.walks + 1,
            mean,
            select(is_close, valley, last.valley),
            best,
            select(is_lower, 0 * last.walks_off, last.walks_off - (~is_close).astype(xp.int32)),
            last.has_returned & has_returned,
        )

    # Without curvature there is no smooth saddle, which might lead down on one side only.
    walks_off = xp.int32(1 if is_linear else 2)
    unknown = Mean(xp.bool_(False), xp.zeros_like(x), Planes.empty(x))
    first = _Found(xp.int32(0), unknown, xp.zeros_like(x), here, walks_off, xp.bool_(True))
    return while_loop(lambda last: last.walks_off > 0, again, first)


def _walk(
    landscape: Landscape,
    site: Site,
    offset: Array,
    finest: Scalar,
    planes: Planes,
    seeks_lower: Scalar,
) -> tuple[Walk, Planes]:
    xp, size, gap = landscape.xp, site.extent, 2 * site.margin

    def onwards(carry: tuple[Scalar, Walk, Planes]) -> tuple[Scalar, Walk, Planes]:
        moves, walk, planes = carry
        walk, new = dilation.move(landscape, walk, finest)
        return moves - 1, walk, planes.including(new, site, gap)

    def unfinished(carry: tuple[Scalar, Walk, Planes]) -> Scalar:
        moves, walk, _ = carry
        return (seeks_lower | ~_is_lower(walk.best, site)) & ~walk.has_ended & (moves > 0)

    origin = landscape.feasible(site.x + size * offset)
    first = dilation.sample(landscape, origin, size)
    walk = dilation.begin(size, origin, first, xp.abs(offset).max())
    moves = xp.int32(_MOVES_PER_PARAMETER * (len(size) + 4))
    return while_loop(unfinished, onwards, (moves, walk, planes.including(first, site, gap)))[1:]


def _along_valley(landscape: Landscape, site: Site, here: Sample, valley: Array) -> Sample:
    """The lowest point either way before the loss rises. A walk misses a fall of a high order."""

    def one_way(side: Scalar, best: Sample) -> Sample:
        direction = select(side == 0, valley, -valley) * site.extent

        def onwards(carry: tuple[Scalar, Sample]) -> tuple[Scalar, Sample]:
            stride, best = carry
            new = dilation.sample(landscape, site.x + stride * direction, site.extent)
            goes_on = new.value <= site.value + tolerances.CLEAR_RISE * site.margin
            is_best = (new.value < best.value) & landscape.xp.isfinite(new.slope).all()
            return select(goes_on, 2 * stride, stride + _FURTHEST), select(is_best, new, best)

        first = landscape.dtype.type(_SOME_WAY_OFF), best
        return while_loop(lambda carry: carry[0] <= _FURTHEST, onwards, first)[1]

    return fori_loop(0, 2, one_way, here)


def _noise(landscape: Landscape, here: Sample, nudge: Array) -> Scalar:
    """How much the loss changes over four moves too small to matter."""
    xp = landscape.xp

    def larger(number: Scalar, noise: Scalar) -> Scalar:
        point = landscape.feasible(here.x + nudge * random_signs(number, nudge))
        new = dilation.sample(landscape, point, nudge)
        # At a cliff in the loss, the change is no noise.
        most = (xp.abs(new.slope) + xp.abs(here.slope)) @ nudge + tolerances.SOUND * xp.abs(
            here.value
        )
        change = xp.minimum(abs(new.value - here.value), most)
        return xp.where(change > noise, change, noise)

    return fori_loop(0, 4, larger, xp.zeros_like(here.value))


def _bends_down(landscape: Landscape, x: Array, size: Array) -> Scalar:
    """Whether the slope drops anywhere along a few straight chords that pass the point."""
    xp, radius = landscape.xp, kinks.shortest_chord(landscape.eps) * size

    def visit(
        number: Scalar, carry: tuple[Sample, Scalar, Scalar]
    ) -> tuple[Sample, Scalar, Scalar]:
        last, drop, steepest = carry
        chord, place = number // _POINTS_ON_CHORD, number % _POINTS_ON_CHORD
        # Evenly spaced as seen from the point, as the kinks through it are.
        along = xp.tan(math.pi * ((place.astype(x.dtype) + 0.5) / _POINTS_ON_CHORD - 0.5))
        offset = random_vector(2 * chord + 2, x) + along * random_vector(2 * chord + 3, x)
        new = dilation.sample(landscape, landscape.feasible(x + radius * offset), size)
        move = new.x - last.x
        change = (new.slope - last.slope) @ move / abs(move / size).max()
        return new, xp.fmax(drop, -change), xp.fmax(steepest, xp.abs(new.slope * size).max())

    zero = xp.zeros((), x.dtype)
    first = Sample(x, zero, x, xp.full_like(x, xp.nan)), zero, zero  # `fmax` passes over NaN
    _, drop, steepest = fori_loop(0, _CHORDS * _POINTS_ON_CHORD, visit, first)
    return drop > tolerances.CLEAR_BEND * steepest

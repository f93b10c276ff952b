"""Tells a parameter that the loss ignores from one that is stranded on a plateau.

Near the point the two look the same, so this looks far away. What it finds there may be in
another basin, so it is evidence and never a place to go on from.
"""

import math
from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, fori_loop, select, while_loop
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.random_vectors import random_signs, random_vector
from jaxgd._verdict.line_probes import Site, off_bounds
from jaxgd._verdict.tolerances import CLEAR_RISE

_NEARBY = 2**-10  # extents
_SAMPLES = 64
_GROWTH = 4  # of a move, from one try to the next; lines reach twice as far past its end
_FARTHEST = 16  # extents, for a sample
_BEND = 1 / 4  # relative change of a curvature that counts as none; on a tail it is many times


class Scatter(NamedTuple):
    samples: Scalar
    is_lower: Scalar  # somewhere, the loss is lower
    is_felt: Scalar  # somewhere, it is changed or has a slope
    felt: Array  # the parameters that had such a slope


class Flats(NamedTuple):
    """What is known of the parameters that have no curvature."""

    extent: Array  # of every parameter
    awake: Array  # they have a slope close by, as `x` has in `x ** 4` at zero
    felt: Array  # they were seen to change the loss clearly


def survey(landscape: Landscape, site: Site, start: Array, flat: Array) -> Flats:
    sizeless = flat & (site.x == 0) & (start == 0)

    def look(carry: tuple[Scalar, Flats]) -> tuple[Scalar, Flats]:
        """Twice, since a slope may underflow close to a point whose units were only guessed."""
        rounds, flats = carry
        among = (rounds == 1) & (flats.awake | sizeless)
        extent, felt = _measured_extent(landscape, site, among)
        awake = _waking(landscape, site._replace(extent=extent), flat)
        return rounds + 1, Flats(extent, flats.awake | awake, felt)

    nothing = landscape.xp.zeros_like(flat)
    first = landscape.xp.int32(0), Flats(site.extent, nothing, nothing)
    return while_loop(lambda carry: flat.any() & (carry[0] < 2), look, first)[1]


def _waking(landscape: Landscape, site: Site, flat: Array) -> Array:
    xp, x = landscape.xp, site.x
    move = xp.where(flat, _NEARBY * site.extent * random_vector(0, x), 0)

    def look(side: Scalar, awake: Array) -> Array:
        point = landscape.feasible(x + off_bounds(landscape, x, select(side == 0, move, -move)))
        return awake | (flat & (landscape.value_and_gradient(point)[1] != 0))

    return fori_loop(0, 2, look, xp.zeros_like(flat))


def _measured_extent(landscape: Landscape, site: Site, among: Array) -> tuple[Array, Array]:
    """For flat parameters, how far each must move for the loss to show it; and if it ever does.

    They have no curvature to give their units, and at zero no size either. So moves grow from far
    below the guessed extent to far above it, each until its product with its own slope is a clear
    rise. The slope shows that whatever the other parameters, or a constant, add to the loss.
    """
    xp, x, least = landscape.xp, site.x, landscape.eps**2
    # A loss of zero has no margin, and a change near underflow would not show in it.
    clear = xp.maximum(CLEAR_RISE * site.margin, float(xp.finfo(x.dtype).tiny) ** 0.5)
    tries = math.ceil(2 * math.log(1 / least, _GROWTH))

    def grow(carry: tuple[Scalar, Array, Array]) -> tuple[Scalar, Array, Array]:
        number, size, unfelt = carry
        size = xp.where(unfelt, _GROWTH * size, size)
        move = xp.where(among, size * random_signs(number, x), 0)
        point = landscape.feasible(x + off_bounds(landscape, x, move))
        change = abs((point - x) * landscape.value_and_gradient(point)[1])
        is_clear = xp.isfinite(change) & (change > clear)
        return number + 1, size, unfelt & ~is_clear

    unfinished = lambda carry: (carry[0] < tries) & carry[2].any()
    _, size, unfelt = while_loop(unfinished, grow, (xp.int32(0), least * site.extent, among))
    # A parameter's own size is evidence too, whereas the guess for one at zero is none.
    size = xp.where(x == 0, size, xp.maximum(size, site.extent))
    felt = among & ~unfelt
    return xp.where(felt, size, site.extent), felt


def is_quadratic(landscape: Landscape, site: Site, moving: Array) -> Scalar:
    """Whether the `moving` parameters keep one curvature as far out as `scatter` would look.

    Then they are on no tail, but merely small, as the coefficient of a useless column is.
    """
    xp, x = landscape.xp, site.x
    move = xp.where(moving, site.extent * random_signs(0, x), 0)
    places = xp.asarray([[-_FARTHEST], [-1], [1], [_FARTHEST]], x.dtype)
    points = x + places * move
    if not all((landscape.feasible(point) == point).all() for point in points):
        return xp.bool_(False)
    below, near, above = xp.diff(landscape.gradients(points), axis=0) / xp.diff(places, axis=0)
    is_even = xp.maximum(abs(below - near), abs(above - near)) < _BEND * abs(near)
    return (is_even | ~moving).all()


def scatter(landscape: Landscape, site: Site, start: Array, moving: Array) -> Scatter:
    """Tries the `moving` parameters at their start, and at random places of either size."""
    xp, x = landscape.xp, site.x

    def random_point(number: Scalar) -> Array:
        # Half lie evenly between there and zero, and half at 1/4000 to 16 times its size.
        factor = cond(
            number & 1 == 0,
            lambda: abs(random_vector(2 * number, x)),
            lambda: random_signs(2 * number, x) * 2 ** (8 * random_vector(2 * number + 1, x) - 4),
        )
        like = select(number & 2 == 0, start, x)
        place = select(number == 0, start, factor * xp.where(like == 0, site.extent, like))
        return landscape.feasible(xp.where(moving, place, x))

    def sample(found: Scatter) -> Scatter:
        number = found.samples
        height, gradient = landscape.value_and_gradient(random_point(number))
        rise = xp.where(xp.isfinite(height), height - site.value, 0)
        felt = found.felt | (moving & (xp.abs(gradient) > 0))
        is_felt = found.is_felt | felt.any() | (abs(rise) > site.margin)
        return Scatter(number + 1, found.is_lower | (rise < -site.margin), is_felt, felt)

    def unfinished(found: Scatter) -> Scalar:
        return moving.any() & (found.samples < _SAMPLES) & ~found.is_lower

    first = Scatter(xp.int32(0), xp.bool_(False), xp.bool_(False), xp.zeros_like(moving))
    return while_loop(unfinished, sample, first)

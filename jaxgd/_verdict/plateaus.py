"""Tells a parameter that the loss ignores from one that is stranded on a plateau.

Near the point the two look the same, so this looks far away. What it finds there may be in
another basin, so it is evidence and never a place to go on from.
"""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, fori_loop, select, while_loop
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.random_vectors import random_vector
from jaxgd._verdict.line_probes import Site

_NEARBY = 2**-10  # extents
_SAMPLES = 64


class Scatter(NamedTuple):
    samples: Scalar
    is_lower: Scalar  # somewhere, the loss is lower
    is_felt: Scalar  # somewhere, it is changed or has a slope
    felt: Array  # the parameters that had such a slope


def waking(landscape: Landscape, site: Site, flat: Array) -> Array:
    """The flat parameters that have a slope close by, as `x` has in `x ** 4` at zero."""
    xp = landscape.xp
    move = xp.where(flat, _NEARBY * site.extent * random_vector(0, site.x), 0)

    def look(side: Scalar, awake: Array) -> Array:
        point = landscape.feasible(site.x + select(side == 0, move, -move))
        return awake | (flat & (landscape.value_and_gradient(point)[1] != 0))

    return fori_loop(0, select(flat.any(), 2, 0), look, xp.zeros_like(flat))


def scatter(landscape: Landscape, site: Site, start: Array, moving: Array) -> Scatter:
    """Tries the `moving` parameters at their start, and at random places of either size."""
    xp, x = landscape.xp, site.x

    def sample(found: Scatter) -> Scatter:
        number = found.samples
        spread = random_vector(2 * number, x)
        like = select(number & 2 == 0, start, x)
        like = xp.where(like == 0, site.extent, like)
        # Half lie evenly between there and zero, and half at 1/4000 to 16 times its size.
        factor = xp.sign(spread) * 2 ** (8 * random_vector(2 * number + 1, x) - 4)
        place = select(number == 0, start, like * select(number & 1 == 0, xp.abs(spread), factor))
        point = landscape.feasible(xp.where(moving, place, x))
        height, gradient = landscape.value_and_gradient(point)
        rise = xp.where(xp.isfinite(height), height - site.value, 0)
        felt = found.felt | (moving & (xp.abs(gradient) > 0))
        is_felt = found.is_felt | felt.any() | (abs(rise) > site.margin)
        return Scatter(number + 1, found.is_lower | (rise < -site.margin), is_felt, felt)

    def unfinished(found: Scatter) -> Scalar:
        return moving.any() & (found.samples < _SAMPLES) & ~found.is_lower

    first = Scatter(xp.int32(0), xp.bool_(False), xp.bool_(False), xp.zeros_like(moving))
    return while_loop(unfinished, sample, first)

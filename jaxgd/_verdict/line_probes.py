"""Evaluates the loss along lines from a point, to see what its curvature cannot."""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, fori_loop, select, while_loop, with_row
from jaxgd._data.shuffle import random_signs
from jaxgd._objective.landscape import Landscape
from jaxgd._verdict.quadratic_model import Model
from jaxgd._verdict.tolerances import CLEAR_RISE

_FURTHEST = 8  # extents
_LONGEST_FIRST_STRIDE = 2**-6
# The first stride, in moves that would raise the loss by about a margin. A gradient that autodiff
# could not check may be wrong, and only short strides show a slope.
_FIRST_STRIDE, _FIRST_STRIDE_UNCHECKED = 256, 16
_VALLEY, _RAY, _FLAT = range(3)  # each is probed both ways


class Surroundings(NamedTuple):
    lowest_value: Scalar
    lowest: Array
    is_plateau: Scalar


class _Probes(NamedTuple):
    lowest_value: Scalar
    lowest: Array
    rises: Array  # at the end of each line


def probe(
    landscape: Landscape,
    x: Array,
    value: Scalar,
    margin: Scalar,
    model: Model,
    directions: tuple[Array, Array],
    extent: Array,
    free: Array,
) -> Surroundings:
    """Goes both ways in growing strides, until the loss rises.

    It follows `directions` (the softest, and the ray from the origin) and the flat parameters. It
    crosses no ridge, so a lower point that it finds is in the same basin.
    """
    xp, unchecked = landscape.xp, bool(landscape.loss.objective.gradients)
    noticeable = (_FIRST_STRIDE_UNCHECKED if unchecked else _FIRST_STRIDE) * xp.sqrt(margin)

    def within_extent(direction: Array) -> Array:
        span = xp.max(xp.where(free, xp.abs(direction) / extent, 0))
        return direction / xp.where(span > 0, span, 1)

    flat = xp.where(model.flat, xp.where(x == 0, random_signs(0, x), x), 0)
    # The ray stops short of the origin, where a loss that ignores scale is not defined.
    valley, ray, flat = within_extent(directions[0]), 0.9 * directions[1], within_extent(flat)

    def follow(number: Scalar, probes: _Probes) -> _Probes:
        line, backwards = number >> 1, number & 1 == 1
        direction = select(line == _VALLEY, valley, select(line == _RAY, ray, flat))
        direction = xp.where(free, select(backwards, -direction, direction), 0)
        furthest = select((line == _RAY) & backwards, 1, _FURTHEST)
        first = noticeable / xp.linalg.norm(direction / model.scale)
        first = xp.minimum(xp.fmax(first, landscape.eps), _LONGEST_FIRST_STRIDE)
        first = 2 ** xp.floor(xp.log2(first))  # so that a probe inwards visits zero exactly

        def onwards(carry: tuple[Scalar, _Probes]) -> tuple[Scalar, _Probes]:
            stride, probes = carry
            aim = x + stride * direction
            point = landscape.feasible(aim)
            if (settle := model.settle) is not None:  # a narrow valley bends away from any line
                point = cond(line == _VALLEY, lambda: settle(point), lambda: point)
            height = landscape.value(point)
            rise = xp.where(xp.isnan(height), xp.inf, height - value)
            if landscape.limits.constrains:  # a constraint that blocks the way counts as a rise
                blocked = abs(point - aim) > stride * abs(direction) / 2
                rise = xp.where(blocked.any() & (stride >= 1), xp.inf, rise)
            is_lowest = (height < probes.lowest_value) & xp.isfinite(height)
            lowest = select(is_lowest, (height, point), probes[:2])
            longer = stride * select(stride < 2**-3, 8, 2)
            return longer, _Probes(*lowest, with_row(probes.rises, number, rise))

        def unfinished(carry: tuple[Scalar, _Probes]) -> Scalar:
            stride, probes = carry
            is_level = probes.rises[number] <= CLEAR_RISE * margin
            return direction.any() & (stride <= furthest) & is_level

        return while_loop(unfinished, onwards, (first, probes))[1]

    found = fori_loop(0, 6, follow, _Probes(value, x, xp.zeros(6, x.dtype)))
    rises = found.rises.reshape(3, 2)
    low, high = rises[_RAY:].min(1), rises[_RAY:].max(1)
    one_sided = ((low <= margin) & (high > CLEAR_RISE * margin) & xp.isfinite(high)).any()
    featureless = model.flat.any() & ~(free & ~model.flat).any() & (rises[_FLAT] <= margin).any()
    return Surroundings(found.lowest_value, found.lowest, one_sided | featureless)

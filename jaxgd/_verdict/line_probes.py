"""Evaluates the loss along lines from a point, to see what its curvature cannot.

Each line is followed in growing strides until the loss rises. It crosses no ridge, so a lower
point that it finds is in the same basin.
"""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, select, while_loop, with_row
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.random_vectors import random_vector
from jaxgd._verdict.quadratic_model import Model
from jaxgd._verdict.tolerances import CLEAR_RISE

_FURTHEST = 8  # extents
_FAR = 2**-6  # extents; no first stride is longer
# The first stride, in moves that would raise the loss by about a margin. A hand-derived gradient
# that autodiff could not check may be wrong, and only short strides show a slope that it missed.
_FIRST_STRIDE, _FIRST_STRIDE_FOR_SLOPE = 256, 16
# These four are followed both ways, and then up to so many random lines without curvature. Half of
# those lead down from a zero product, so sixteen miss it once in 65,000 times. One more is the
# reverse of the first, since a tail is level only one way.
_VALLEY, _RAY, _RANDOM, _FLAT = range(4)
_PAIRED, _NULL_LINES = 8, 17


class Site(NamedTuple):
    """The point that is judged."""

    x: Array
    value: Scalar
    free: Array
    extent: Array  # how far each parameter may plausibly range
    margin: Scalar  # a smaller change of the loss is none
    noise_margin: Scalar  # the same, without the allowance for the point's own error


class Surroundings(NamedTuple):
    lowest_value: Scalar  # that of the site itself, unless a point is lower beyond doubt
    lowest: Array
    is_one_sided: Scalar  # the loss rises one way, and is level for good another
    is_level: Scalar  # along a line without curvature
    is_straight: Scalar  # the valley is level for good both ways
    has_pole: Scalar  # the valley is level for good one way, and not finite the other


class _Probes(NamedTuple):
    line: Scalar
    lowest_value: Scalar
    lowest: Array
    rises: Array  # at the end of each line; NaN for one that was not followed


def off_bounds(landscape: Landscape, x: Array, move: Array) -> Array:
    """`move`, with each part reversed that a bound would block from the outset."""
    if not landscape.limits.is_box:
        return move
    return landscape.xp.where(landscape.feasible(x + move) == x, -move, move)


def probe(
    landscape: Landscape, site: Site, model: Model, valley: Array, vanished: Array, moving: Array
) -> Surroundings:
    """`valley` is the softest direction. Random lines go along the flat ones that are `moving`."""
    xp, (x, value, free, extent, margin, noise_margin) = landscape.xp, site
    objective = landscape.loss.objective
    settle = model.settle or (lambda point: point)
    floor = cond(model.has_valley, lambda: landscape.value(settle(x)), lambda: value)

    def within_extent(direction: Array) -> Array:
        span = xp.max(abs(direction / extent), where=free, initial=0)
        return direction / xp.where(span > 0, span, 1)

    def direction_of(line: Scalar) -> Array:
        pair, is_reverse = line >> 1, line == _PAIRED + 1
        salt = select(line < _PAIRED, 0, select(is_reverse, _PAIRED, line))
        random = random_vector(salt, x) * select(is_reverse, -1, 1)
        # Only a gradient that may not be the loss's own needs checking along a random line.
        is_doubtful = objective.hides_its_gradient or not objective.is_twice_differentiable
        is_doubtful |= bool(objective.gradients)

        def curved() -> Array:
            across = lambda: model.scale * random * is_doubtful
            return xp.where(model.flat, 0, cond(pair == _VALLEY, lambda: valley, across))

        def null() -> Array:
            # One at zero may have no slope of its own, and yet hold the others' effect at zero.
            moves = model.flat & (moving | ((x == 0) & moving.any()))
            among_flat = off_bounds(landscape, x, xp.where(moves, extent * random, 0))
            return within_extent(among_flat) + within_extent(model.null_part(random))

        inwards = lambda: xp.where(model.flat & ~moving, xp.where(x == 0, random, x), 0)
        chosen = cond(pair <= _RANDOM, curved, lambda: cond(pair == _FLAT, inwards, null))
        # The ray stops short of the origin, where a loss that ignores scale is not defined.
        chosen = select(pair == _RAY, 0.9 * xp.where(vanished, 0, x), within_extent(chosen))
        return xp.where(free, select((line < _PAIRED) & (line & 1 == 1), -1, 1) * chosen, 0)

    def follow(probes: _Probes) -> _Probes:
        line, direction = probes.line, direction_of(probes.line)
        pair = line >> 1
        furthest = select((pair == _RAY) & (line & 1 == 1), 1, _FURTHEST)
        first = xp.sqrt(margin) / xp.linalg.norm(direction / model.scale)
        first = first * (_FIRST_STRIDE_FOR_SLOPE if objective.gradients else _FIRST_STRIDE)
        first = xp.minimum(xp.fmax(first, landscape.eps), _FAR)
        # Nothing tells the units of a flat parameter, so those lines cover every scale.
        first = select(
            (line >= _PAIRED) & moving.any(), xp.full_like(first, landscape.eps**2), first
        )
        first = 2 ** xp.floor(xp.log2(first))  # so that a probe inwards visits zero exactly

        def onwards(carry: tuple[Scalar, _Probes]) -> tuple[Scalar, _Probes]:
            stride, probes = carry
            aim = x + stride * direction
            point = landscape.feasible(aim)
            # A narrow valley bends away from any straight line.
            in_valley = (pair == _VALLEY) & model.has_valley
            point = cond(in_valley, lambda: settle(point), lambda: point)
            height = landscape.value(point)
            rise = xp.where(xp.isnan(height), xp.inf, height - value)
            if landscape.limits.constrains:  # a constraint that blocks the way counts as a rise
                blocked = abs(point - aim) > stride * abs(direction) / 2
                rise = xp.where(blocked.any() & (stride >= 1), xp.inf, rise)
            # No error in the point itself explains a fall that is far along the valley's floor.
            is_further_down = in_valley & (stride >= _FAR) & (height < floor - noise_margin)
            is_lower = ((rise < -margin) | is_further_down) & (height < probes.lowest_value)
            lowest = select(is_lower & xp.isfinite(height), (height, point), probes[1:3])
            longer = stride * select(stride < 2**-3, 8, 2)
            return longer, _Probes(line, *lowest, with_row(probes.rises, line, rise))

        def unfinished(carry: tuple[Scalar, _Probes]) -> Scalar:
            stride, probes = carry
            has_risen = probes.rises[line] > CLEAR_RISE * margin
            return direction.any() & (stride <= furthest) & ~has_risen

        return while_loop(unfinished, onwards, (first, probes))[1]._replace(line=line + 1)

    lines = select(moving.any() | (model.nullity > 1), _PAIRED + _NULL_LINES, _PAIRED)

    def more_lines(probes: _Probes) -> Scalar:
        # If two random lines in a subspace are level, one of them both ways, so is all of it.
        is_redundant = (abs(probes.rises[_PAIRED : _PAIRED + 3]) <= margin).all()
        is_decided = (probes.line >= _PAIRED) & (is_redundant | (probes.lowest_value < value))
        return (probes.line < lines) & ~is_decided

    unknown = xp.full(_PAIRED + _NULL_LINES, xp.nan, x.dtype)
    found = while_loop(more_lines, follow, _Probes(xp.int32(0), value, x, unknown))
    level = found.rises <= margin
    risen = (found.rises > CLEAR_RISE * margin) & xp.isfinite(found.rises)
    groups = (slice(0, 2), slice(2, 4), slice(_PAIRED, None))
    one_sided = xp.stack([level[group].any() & risen[group].any() for group in groups]).any()
    has_pole = level[:2].any() & xp.isinf(found.rises[:2]).any() & (not landscape.limits.constrains)
    is_level = level[_PAIRED:].any()
    is_straight = level[:2].all()
    return Surroundings(
        found.lowest_value, found.lowest, one_sided, is_level, is_straight, has_pole
    )

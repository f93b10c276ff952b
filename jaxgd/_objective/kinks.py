"""Finds kinks: places where the gradient changes by more than the Hessian can explain."""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, finite, fori_loop, map_rows, select, while_loop
from jaxgd._objective.landscape import DENSE_ALWAYS, Landscape
from jaxgd._objective.loss import Loss
from jaxgd._objective.random_vectors import random_signs, random_vector
from jaxgd._staging.smoothness import Dependence, dependence
from jaxgd._trees import Leaves

NEARBY = 2**-10  # sizes
_SIZING_ROUNDS = 3  # the first suits a kinked parameter, and the others a curved one
# Shares of a gradient's change. A smooth loss leaves far less: over the shortest chord, and over
# what is left of a line after its bisections.
_UNEXPLAINED_NEARBY, _UNEXPLAINED_ON_LINE = 1 / 32, 1 / 4
_ROUNDING_UNITS = 16
_BISECTIONS = 10
_FURTHEST = 16  # sizes


def may_have_kinks(loss: Loss, params: Leaves) -> bool:
    return bool(_dependence(loss, params) & (Dependence.KINKS | Dependence.JUMPS))


def is_piecewise_polynomial(loss: Loss, params: Leaves) -> bool:
    """Such a loss has no tails, so where it seems flat it is."""
    return not _dependence(loss, params) & Dependence.FADES


def is_piecewise_linear(loss: Loss, params: Leaves) -> bool:
    """And no mere staircase."""
    kinds = Dependence.SLOPES | Dependence.CURVES | Dependence.FADES
    return _dependence(loss, params) & kinds == Dependence.SLOPES


def _dependence(loss: Loss, params: Leaves) -> Dependence:
    return dependence(next(iter(loss.objective.losses.values())), len(params))


def shortest_chord(eps: float) -> float:
    """In sizes. Rounding is small beside the change of a gradient along it."""
    return max(eps**0.55, 2e-8)


def sizes(landscape: Landscape, x: Array, value: Scalar, start: Array) -> Array:
    """Units for a loss that may have no curvature: like moves in them change it alike.

    None is less than its parameter. Where all are near zero, the loss or the `start` sets them.
    """
    xp, is_linear = landscape.xp, is_piecewise_linear(landscape.loss, landscape.like)
    own, plausible = (
        xp.maximum(xp.abs(x), landscape.eps * xp.abs(start)),
        xp.maximum(xp.abs(start), 1),
    )
    guess = xp.where(own > 0, own, 1)

    def resize(number: Scalar, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        size, earlier = carry
        # Without curvature, slopes far off are as good as those close by, which may cancel.
        move = (1 if is_linear else NEARBY) * size * random_signs(number, x)
        slope_at = lambda point: penalised_gradient(landscape, landscape.feasible(point))
        slopes = xp.abs(map_rows(slope_at, xp.stack([x + move, x - move]))).max(0)
        slopes = xp.maximum(finite(slopes), earlier * is_linear)
        # A constant added to the loss must not make the sizes vast.
        change = xp.maximum(
            (slopes * own).max(), xp.minimum(abs(value), (slopes * plausible).max())
        )
        balanced = change / slopes
        if not is_linear:
            is_rounding = balanced * _ROUNDING_UNITS * landscape.eps > xp.maximum(own, plausible)
            balanced = select(number == 0, balanced, xp.sqrt(balanced) * xp.sqrt(size))
            balanced = xp.where(is_rounding, xp.maximum(own, plausible), balanced)
        is_known = xp.isfinite(balanced) & (balanced > 0)
        return xp.where(is_known, xp.maximum(balanced, own), guess), slopes

    return fori_loop(0, _SIZING_ROUNDS, resize, (guess, xp.zeros_like(x)))[0]


def penalised_gradient(landscape: Landscape, x: Array) -> Array:
    return landscape.value_and_gradient(x)[1] + landscape.penalty_slope(x)


def is_on_kink(landscape: Landscape, x: Array, size: Array) -> Scalar:
    """Of the loss itself. Those of an L1 penalty are the limits' to handle."""
    draw = random_vector(0, x)
    move = shortest_chord(landscape.eps) * size * (draw + landscape.xp.sign(draw))
    return _jumps(landscape, x - move, x + move, size, _UNEXPLAINED_NEARBY)


def is_clearly_smooth(landscape: Landscape, x: Array, start: Array) -> Scalar:
    """A test by three gradients and no Hessian: along a short chord they change evenly."""
    xp, draw = landscape.xp, random_vector(0, x)
    size = xp.maximum(xp.abs(x), xp.abs(start))
    size = xp.where(size > 0, size, 1)
    move = shortest_chord(landscape.eps) * size * (draw + xp.sign(draw))
    # The middle one is off the point itself, where a kink's gradient may be the mean of its sides.
    points = x[None] + xp.asarray([-1, 0.5, 2], x.dtype)[:, None] * move[None]
    slope_at = lambda point: size * landscape.value_and_gradient(landscape.feasible(point))[1]
    first, middle, last = map_rows(slope_at, points)
    uneven = xp.abs(first + last - 2 * middle).max()
    return uneven < _UNEXPLAINED_NEARBY * xp.abs(last - first).max()


def is_smooth_at(landscape: Landscape, x: Array, start: Array) -> Scalar:
    """Whether the Hessian can tell how a minimum at `x` moves with the problem."""
    if not may_have_kinks(landscape.loss, landscape.like):
        return True
    value, gradient = landscape.value_and_gradient(x)
    if is_piecewise_linear(landscape.loss, landscape.like) and not landscape.limits.couples:
        return ~landscape.region(x, gradient).free.any()
    return ~is_on_kink(landscape, x, sizes(landscape, x, value, start))


def is_on_level_stretch(landscape: Landscape, x: Array, size: Array) -> Scalar:
    """Whether some parameters have no slope close by, and meet a rise further off both ways."""
    xp, gradient = landscape.xp, landscape.value_and_gradient(x)[1]
    level = gradient == 0

    def has_ends() -> Scalar:
        strides = xp.asarray([NEARBY, -NEARBY, _FURTHEST, -_FURTHEST], x.dtype)
        points = x[None] + strides[:, None] * xp.where(level, size, 0)[None]
        slope_at = lambda point: landscape.value_and_gradient(landscape.feasible(point))[1]
        after, before, far_after, far_before = map_rows(slope_at, points)
        return (level & (after == 0) & (before == 0) & (far_after > 0) & (far_before < 0)).any()

    return cond(level.any(), has_ends, lambda: xp.bool_(False))


class _Bracket(NamedTuple):
    halvings: Scalar
    low: Scalar
    high: Scalar


def descent_ends_on_kink(landscape: Landscape, x: Array, gradient: Array, size: Array) -> Scalar:
    """Whether the lowest point along the steepest descent is on one."""
    xp, shortest = landscape.xp, landscape.dtype.type(shortest_chord(landscape.eps))
    slope = size * landscape.region(x, gradient).slope
    direction = -size * slope / xp.where(slope.any(), xp.abs(slope).max(), 1)

    def narrow(bracket: _Bracket) -> _Bracket:
        halvings, low, high = bracket
        length = select(xp.isinf(high), xp.maximum(8 * low, shortest), (low + high) / 2)
        aim = x + length * direction
        point = landscape.feasible(aim)
        falls = penalised_gradient(landscape, point) @ xp.where(point == aim, direction, 0) < 0
        return _Bracket(halvings + xp.isfinite(high), *select(falls, (length, high), (low, length)))

    def unfinished(bracket: _Bracket) -> Scalar:
        is_wide = (bracket.high - bracket.low > 2 * shortest) & (bracket.halvings < _BISECTIONS)
        return is_wide & (bracket.low < _FURTHEST)

    _, low, high = while_loop(
        unfinished, narrow, _Bracket(xp.int32(0), -shortest, xp.inf * shortest)
    )
    ends = x + low * direction, x + xp.where(xp.isinf(high), low, high) * direction
    return _jumps(landscape, *ends, size, _UNEXPLAINED_ON_LINE)


def _jumps(landscape: Landscape, first: Array, last: Array, size: Array, share: float) -> Scalar:
    xp = landscape.xp
    ends = xp.stack([landscape.feasible(first), landscape.feasible(last)])
    # A few wasted products cost less than compiling for another count of them.
    count = landscape.size if landscape.size <= DENSE_ALWAYS else 1
    chords = xp.tile(ends[1] - ends[0], (count, 1))
    gradients = map_rows(lambda end: landscape.value_and_gradient(end)[1], ends)
    expected = map_rows(lambda end: landscape.hessian_times(end, chords)[0], ends)
    expected = finite(expected)
    length = lambda change: abs(change * size).max()
    unexplained = length(gradients[1] - gradients[0] - expected.mean(0))
    # The curvature may jump where the gradient does not, as in Huber's loss.
    allowed = length(expected[1] - expected[0]) + share * length(expected.mean(0))
    is_explained = unexplained <= allowed + _ROUNDING_UNITS * landscape.eps * length(gradients[0])
    return ~(is_explained & xp.isfinite(unexplained))  # as at the tip of a norm

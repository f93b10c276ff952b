"""Shor's r-algorithm (Shor and Zhurbenko, 1971), with the adaptive stride of Stetsyuk (2017).

It walks down the gradient, in a metric of its own, until the slope turns upwards. It then shrinks
that metric along the change of the gradient, which at a kink is the way across it, so that later
lines run along the kink. It stops just past each kink and never on one, and steers by gradients
alone, so neither ties nor rounding in the loss can jam it. The loss need not fall at every move.

Both the method for kinked losses and their verdict use it.
"""

import math
from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, finite, fori_loop, namespace, select
from jaxgd._objective.feasible_set import FeasibleSet
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.restoration import nearest_feasible

_DILATION = 3.0  # Shor advises two to four
_SHORTER, _LONGER = 0.9, 1.5  # the stride, after a line of one move and on a long line
_LONG_LINE = 2  # moves
_NORMAL_REACH, _NORMAL_ROUNDS = 2**-5, 2  # sizes; the first round may land on another face
_QUIET_LINES = 4  # one short line may be an accident
_ROUNDING_UNITS = 4  # within so many of the lowest loss, the later point is the better


class Sample(NamedTuple):
    x: Array
    value: Scalar
    gradient: Array  # of the loss alone
    slope: Array  # with the penalty's, and with a push back from any bound that was passed


class Walk(NamedTuple):
    size: Array  # each parameter's unit; `offset`, `metric`, `slope` and `direction` are in these
    origin: Array
    offset: Array  # apart from the origin, so that moves below its rounding still add up
    metric: Array  # a square root of it
    slope: Array  # where the line began
    direction: Array
    stride: Scalar
    moves: Scalar  # on this line
    quiet: Scalar  # lines in a row that were too short to matter
    idle: Scalar  # moves since the loss last fell
    lowest: Scalar
    best: Sample

    @property
    def has_ended(self) -> Scalar:
        patience = 200 + 30 * len(self.size)  # moves; several times what a digit takes
        return (self.quiet >= _QUIET_LINES) | (self.idle >= patience)


def sample(landscape: Landscape, aim: Array, size: Array) -> Sample:
    """At the feasible point nearest to `aim`."""
    if landscape.limits.couples:
        within = FeasibleSet(landscape)
        there, normal = nearest_feasible(within, aim, size)
        found = _pushed_back(landscape, there.x, aim, size, normal)
        return found._replace(value=landscape.xp.where(within.is_met(there), found.value, math.inf))
    xp, x = landscape.xp, landscape.feasible(aim)
    if landscape.limits.prox is not None:
        return _pushed_back(landscape, x, aim, size, _normal(landscape, x, aim, size) * size)
    value, gradient = landscape.value_and_gradient(x)
    slope = xp.where(xp.isfinite(gradient), gradient, xp.nan)
    if not landscape.limits.is_box:
        return Sample(x, value, gradient, slope)
    # Any multiple of a bound's normal may be added to a subgradient there.
    slope = slope + landscape.penalty_slope(x)
    push = xp.sign(aim - x) * abs(slope * size).max() / size
    return Sample(x, value, gradient, xp.where(aim == x, slope, push))


def _normal(landscape: Landscape, x: Array, aim: Array, size: Array) -> Array:
    """Of a projection's set. Close by, `aim - x` is mostly rounding, so it is taken further out."""
    xp, normal, reach = landscape.xp, aim - x, _NORMAL_REACH * size.max()

    def refined(_: Scalar, normal: Array) -> Array:
        outside = x + reach * _unit(normal)
        return outside - landscape.feasible(outside)

    is_close = normal.any() & (xp.abs(normal).max() < reach)
    return cond(is_close, lambda: fori_loop(0, _NORMAL_ROUNDS, refined, normal), lambda: normal)


def _pushed_back(landscape: Landscape, x: Array, aim: Array, size: Array, normal: Array) -> Sample:
    """As by an exact penalty on the distance from `x`, which must outweigh the gradient."""
    xp, (value, gradient) = landscape.xp, landscape.value_and_gradient(x)
    is_outside = xp.abs((aim - x) / size).max() > _ROUNDING_UNITS * landscape.eps
    push = 2 * xp.linalg.norm(gradient * size) * _unit(normal) / size
    slope = xp.where(xp.isfinite(gradient), gradient + is_outside * push, xp.nan)
    return Sample(x, value, gradient, slope)


def begin(size: Array, origin: Array, first: Sample, stride: Scalar) -> Walk:
    """From the sample at `origin`, with a `stride` in sizes."""
    xp, slope = namespace(origin), first.slope * size
    slope, zero = finite(slope), xp.int32(0)
    metric, stride = xp.eye(len(size), dtype=size.dtype), xp.asarray(stride, size.dtype)
    line = slope, -_unit(slope), stride, zero
    return Walk(size, origin, xp.zeros_like(size), metric, *line, zero, zero, first.value, first)


def move(landscape: Landscape, walk: Walk, finest: Scalar) -> tuple[Walk, Sample]:
    """One evaluation further. A line that gains less than a move of `finest` sizes is quiet."""
    xp, offset = landscape.xp, walk.offset + walk.stride * walk.direction
    new = sample(landscape, walk.origin + walk.size * offset, walk.size)
    slope = new.slope * walk.size
    along = slope @ walk.direction
    is_finite = xp.isfinite(new.value + along)

    rounding = _ROUNDING_UNITS * landscape.eps * abs(walk.lowest)
    has_fallen = is_finite & (new.value < walk.lowest - rounding)
    walk = walk._replace(
        idle=select(has_fallen, 0 * walk.idle, walk.idle + 1),
        lowest=select(has_fallen, new.value, walk.lowest),
        best=select(is_finite & (new.value <= walk.lowest + rounding), new, walk.best),
    )

    def onwards() -> Walk:
        stride = select(walk.moves >= _LONG_LINE, _LONGER * walk.stride, walk.stride)
        further = walk._replace(offset=offset, stride=stride, moves=walk.moves + 1)
        # The very tip of a norm has a value and no gradient, and is no reason to draw back.
        return select(xp.isfinite(new.value), further, walk._replace(stride=walk.stride / 4))

    def turn() -> Walk:
        across = _unit((slope - walk.slope) @ walk.metric)
        metric = walk.metric - xp.outer((1 - 1 / _DILATION) * (walk.metric @ across), across)
        direction = -metric @ _unit(slope @ metric)
        is_quiet = -walk.stride * (slope @ direction) <= finest * xp.abs(slope).max()
        return walk._replace(
            offset=offset,
            metric=metric,
            slope=slope,
            direction=direction,
            stride=select(walk.moves == 0, _SHORTER * walk.stride, walk.stride),
            moves=0 * walk.moves,
            quiet=select(is_quiet, walk.quiet + 1, 0 * walk.quiet),
        )

    return cond(is_finite & (along >= 0), turn, onwards), new


def _unit(vector: Array) -> Array:
    """Zero stays zero, and no square overflows."""
    xp = namespace(vector)
    largest = xp.abs(vector).max()
    vector = vector / select(largest > 0, largest, 1 + largest)
    return vector / xp.sqrt(xp.maximum(vector @ vector, 1))

"""A search for the weak Wolfe conditions by bracketing (Lewis and Overton, 2013), within bounds."""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, namespace, select, while_loop
from jaxgd._methods.monotone import Iterate
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Region

_TRIES = 40
_DECREASE, _CURVATURE = 1e-4, 0.9  # Wolfe's constants, as usual for quasi-Newton methods
_ROUNDING_UNITS = 256  # a smaller change of a sum over many rows may be rounding
_CANCELLATION = 0.6  # a power of eps: the noise of a loss that solves or integrates something
_TRIES_IN_ROUNDING = 3  # past these, the gradients are noise too
_MOST_SHRINK, _MOST_GROWTH = 0.01, 100.0  # how far a model of the line is believed
_BLIND_SHRINK = 0.05  # where there is no such model


class _Bracket(NamedTuple):
    tries: Scalar
    length: Scalar
    too_short: Scalar
    too_long: Scalar
    best: Iterate


def line_search(
    landscape: Landscape, here: Iterate, region: Region, direction: Array
) -> tuple[Iterate, Scalar]:
    """A point that meets the conditions, else the best found; and whether that is any lower."""
    xp, (x, value, gradient) = landscape.xp, here

    def attempt(bracket: _Bracket) -> _Bracket:
        length = bracket.length
        point, clipped = x + length * direction, False
        if landscape.limits.is_box:
            unclipped, point = point, xp.clip(point, region.lower, region.upper)
            clipped = (point != unclipped).any()
        new, step = Iterate(point, *landscape.value_and_gradient(point)), point - x
        before = step @ region.slope
        after = before + step @ (new.gradient - gradient)
        # Where rounding hides the change in the loss, the gradients still show it (Hager and
        # Zhang, 2005).
        hidden = abs(new.value - value) <= _ROUNDING_UNITS * landscape.eps * abs(value)
        noise = landscape.eps**_CANCELLATION * abs(value)
        is_flatter = abs(after) <= -_CURVATURE * before
        hidden |= is_flatter & (xp.maximum(abs(new.value - value), -before) <= noise)
        rise = select(hidden, (before + after) / 2, new.value - value)
        lower = (before < 0) & (rise <= _DECREASE * before) & xp.isfinite(rise + after)
        done = (lower & ((after >= _CURVATURE * before) | clipped)) | ~step.any()

        too_short = select(lower, length, bracket.too_short)
        too_long = select(lower, bracket.too_long, length)
        aim = _lowest_along(before, after, rise)
        vertex = -before / (2 * (rise - before))  # of the parabola through the loss alone
        share = select(aim > 0, xp.maximum(aim, _MOST_SHRINK), xp.fmax(vertex, _BLIND_SHRINK))
        shorter = length * xp.minimum(share, 0.5)
        further = length * xp.fmin(xp.fmax(aim, 4), _MOST_GROWTH)
        longer = select(xp.isinf(too_long), further, xp.sqrt(too_short) * xp.sqrt(too_long))
        is_lost = hidden & (abs(before) <= landscape.eps * abs(value)) & xp.isfinite(too_long)
        done |= is_lost & (bracket.tries + 1 >= _TRIES_IN_ROUNDING)
        return _Bracket(
            select(done, _TRIES, bracket.tries + 1),
            select(too_short > 0, longer, shorter),
            too_short,
            too_long,
            select(lower, new, bracket.best),
        )

    zero = xp.zeros((), x.dtype)
    start = _Bracket(xp.int32(0), zero + 1, zero, zero + xp.inf, here)
    found = while_loop(lambda bracket: bracket.tries < _TRIES, attempt, start)
    return found.best, found.too_short > 0


def _lowest_along(before: Scalar, after: Scalar, rise: Scalar) -> Scalar:
    """Where `before * t + c * t**p` is least, if fitted to the rise and slope at `t = 1`; or NaN.

    Unlike a cubic, this follows a steep wall back in one try.
    """
    xp = namespace(before)
    power = xp.clip((after - before) / (rise - before), 2, 4)
    return (-before / (power * (rise - before))) ** (1 / (power - 1))

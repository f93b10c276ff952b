"""A search for the weak Wolfe conditions by bracketing (Lewis and Overton, 2013), within bounds."""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, select, while_loop
from jaxgd._methods.monotone import Iterate
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Region

_TRIES = 40
_DECREASE, _CURVATURE = 1e-4, 0.9  # Wolfe's constants, as usual for quasi-Newton methods
_ROUNDING_UNITS = 256  # a smaller change of a sum over many rows may be rounding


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
            aim, point = point, xp.clip(point, region.lower, region.upper)
            clipped = (point != aim).any()
        new, step = Iterate(point, *landscape.value_and_gradient(point)), point - x
        before = step @ region.slope
        after = before + step @ (new.gradient - gradient)
        # Where rounding hides the change in the loss, the gradients still show it (Hager and
        # Zhang, 2005).
        hidden = abs(new.value - value) <= _ROUNDING_UNITS * landscape.eps * abs(value)
        rise = select(hidden, (before + after) / 2, new.value - value)
        lower = (before < 0) & (rise <= _DECREASE * before) & xp.isfinite(rise + after)
        done = (lower & ((after >= _CURVATURE * before) | clipped)) | ~step.any()

        too_short = select(lower, length, bracket.too_short)
        too_long = select(lower, bracket.too_long, length)
        vertex = -before / (2 * (rise - before))  # of the parabola through what is known
        shorter = length * xp.minimum(xp.fmax(vertex, 0.05), 0.5)
        longer = select(xp.isinf(too_long), 4 * length, (too_short + too_long) / 2)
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

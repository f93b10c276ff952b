"""The tangent planes of a loss near a point, and the weighted mean of them that is most level."""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, eigh, finite, namespace, select, with_row
from jaxgd._objective.dilation import Sample
from jaxgd._objective.kinks import NEARBY
from jaxgd._objective.nonnegative import nonnegative_least_squares
from jaxgd._verdict import tolerances
from jaxgd._verdict.line_probes import Site

_WIDEST = 2**-6  # sizes; further off, the loss cannot be taken to be convex


class Planes(NamedTuple):
    """First those that made up the last mean, and then the latest, in a ring."""

    count: Scalar  # that have gone into the ring
    slopes: Array
    is_filled: Array

    @classmethod
    def empty(cls, x: Array) -> "Planes":
        xp, places = namespace(x), 32 + 12 * len(x)  # a walk gains a digit in about half of them
        return cls(xp.int32(0), xp.zeros((places, len(x)), x.dtype), xp.zeros(places, bool))

    def including(self, new: Sample, site: Site, gap: Scalar) -> "Planes":
        """If its plane is a new one, and passes within `gap` of the loss at the site."""
        xp = namespace(site.x)
        move, kept = new.x - site.x, len(site.x) + 1  # a mean needs no more (Carathéodory)
        place = kept + self.count % (len(self.slopes) - kept)
        is_usable = abs(site.value - new.value + new.slope @ move) <= gap
        # A constant added to the loss can hide any gap, and then the plane must come from closer.
        is_hidden = NEARBY * xp.abs(new.slope * site.extent).max() <= gap
        is_usable &= (xp.abs(move) <= select(is_hidden, NEARBY, _WIDEST) * site.extent).all()
        is_usable &= ~(self.is_filled & (self.slopes == new.slope[None]).all(1)).any()
        return Planes(
            self.count + is_usable,
            with_row(self.slopes, place, select(is_usable, new.slope, self.slopes[place])),
            with_row(self.is_filled, place, is_usable | self.is_filled[place]),
        )


class Mean(NamedTuple):
    is_level: Scalar
    tilt: Array  # as a share of each parameter's steepest slope
    planes: Planes  # with those that it is made of first


def most_level(planes: Planes, eps: float, size: Array | None) -> Mean:
    """The shortest vector in a convex hull (Wolfe, 1976), by non-negative least squares.

    With a `size` for each parameter, one's slope may be taken for rounding beside the others'.
    """
    xp, level = namespace(planes), tolerances.level_slope(eps)
    steepest = xp.abs(planes.slopes).max(0)
    steepest = steepest if size is None else (steepest * size).max() / size
    slopes = planes.slopes / xp.where(steepest > 0, steepest, 1)[None]
    # Slopes along a valley are slight beside those across it, and the solver would lose them.
    spreads, axes = eigh(slopes.T @ slopes / len(slopes))
    whitened = slopes @ axes / xp.sqrt(xp.maximum(spreads, level))[None]
    rows = [whitened.T / len(steepest) ** 0.5, planes.is_filled[None].astype(slopes.dtype)]
    target = (xp.arange(len(steepest) + 1) == len(steepest)).astype(slopes.dtype)
    weights = nonnegative_least_squares(xp.concat(rows), target)
    tilt = weights @ slopes / weights.sum()  # NaN without any plane
    order = xp.argsort(weights <= 0, stable=True)
    reordered = Planes(0 * planes.count, planes.slopes[order], planes.is_filled[order])
    return Mean(abs(tilt).max() <= level, finite(tilt), reordered)

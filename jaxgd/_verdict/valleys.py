"""Tells a redundant parameter from one that has run away until the loss no longer shows it.

Both leave a level valley that bends away from any line. But a symmetry, as of `a * b`, is level
for ever, whereas a runaway's valley rises where it came from. So its floor is followed both ways
by predictor-corrector continuation (Allgower and Georg, 1990), with a fresh Hessian at each move.
"""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, fori_loop, namespace, select, while_loop
from jaxgd._objective import kinks
from jaxgd._objective.curvature import equilibrated_eigen
from jaxgd._objective.landscape import DENSE_ALWAYS, Landscape
from jaxgd._verdict.line_probes import Site
from jaxgd._verdict.stationarity import LocalView
from jaxgd._verdict.tolerances import CLEAR_CURVATURE, CLEAR_RISE

_STRIDE = 1 / 3  # of the parameter that it changes most
_MOST_STRIDES = 32  # enough to undo a growth of 400,000 times
_MOST_CORRECTIONS = 5
_FURTHEST = 8  # extents
_LEVEL_STRIDES = 4  # over which a parameter triples
_RISE = 8  # margins: well past the error in finding the floor


class _Walk(NamedTuple):
    x: Array
    heading: Array
    strides: Scalar
    corrections: Scalar  # since the last stride
    has_been_level: Scalar
    has_risen: Scalar


def can_follow(landscape: Landscape) -> bool:
    """With kinks, a true minimum may be a level stretch that has ends."""
    loss, limits = landscape.loss, landscape.limits
    is_plain = loss.objective.is_twice_differentiable and not limits.couples and limits.prox is None
    is_small = 1 < landscape.size <= DENSE_ALWAYS
    return is_plain and is_small and not kinks.may_have_kinks(loss, landscape.like)


def is_shallow(view: LocalView) -> Scalar:
    """Whether its curvature predicts so little rise over a stride that it may be all error."""
    stride = _stride(view.site, view.site.x, view.model.scale, view.softest) / view.model.scale
    return view.least_curvature * (stride @ stride) / 2 <= CLEAR_RISE * view.site.margin


def _stride(site: Site, x: Array, scale: Array, heading: Array) -> Array:
    """A parameter near zero gets the size of a move that would show clearly in the loss."""
    xp = namespace(x)
    sizes = xp.maximum(xp.abs(x), scale * xp.sqrt(xp.abs(site.value)) / 4)
    return _STRIDE * heading / xp.abs(heading / sizes).max()


def is_tail(landscape: Landscape, site: Site, valley: Array) -> Scalar:
    """Whether the floor of the valley is level for some way, and yet rises somewhere."""
    plain = Landscape(landscape.loss, landscape.limits, landscape.like)
    xp, no = plain.xp, plain.xp.bool_(False)

    def unfinished(walk: _Walk) -> Scalar:
        is_near = (xp.abs(walk.x) <= _FURTHEST * site.extent).all()
        has_tries = (walk.strides <= _MOST_STRIDES) & (walk.corrections <= _MOST_CORRECTIONS)
        return is_near & has_tries & ~walk.has_risen

    def one_way(side: Scalar, seen: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        first = _Walk(site.x, select(side == 0, valley, -valley), xp.int32(0), xp.int32(0), no, no)
        last = while_loop(unfinished, lambda walk: _moved(plain, site, walk), first)
        return seen[0] | last.has_been_level, seen[1] | last.has_risen

    has_been_level, has_risen = fori_loop(0, 2, one_way, (no, no))
    return has_been_level & has_risen


def _moved(landscape: Landscape, site: Site, walk: _Walk) -> _Walk:
    """Along the floor if it is on it, and otherwise by a Newton step towards it."""
    xp, x = landscape.xp, walk.x
    value, gradient = landscape.value_and_gradient(x)
    eigen = equilibrated_eigen(landscape, x, site.free)
    axes, curvatures = eigen.axes(site.free), eigen.curvatures
    is_steep = curvatures > CLEAR_CURVATURE * eigen.rounding(landscape.eps)
    is_steep &= xp.arange(len(x)) < len(x) - 1
    slopes = landscape.region(x, gradient).slope @ axes
    moves = xp.where(is_steep, -slopes / curvatures, 0)
    rise, gain = value - site.value, -(slopes @ moves) / 2
    is_on_floor = (gain <= site.margin + abs(rise) / 16) & xp.isfinite(value)
    is_high = rise > _RISE * site.margin
    is_level = (rise - gain <= site.margin) & (walk.strides >= _LEVEL_STRIDES)

    heading = axes @ xp.where(is_steep, 0, (walk.heading / eigen.scale) @ eigen.basis)
    heading = _stride(site, x, eigen.scale, heading)
    aim = x + axes @ moves + select(is_on_floor, heading, 0 * x)
    point = landscape.feasible(aim)
    corrections = select(is_on_floor, 0 * walk.corrections, walk.corrections + 1)
    return _Walk(
        point,
        select(is_on_floor, heading, walk.heading),
        walk.strides + is_on_floor,
        corrections + (point != aim).any() * xp.int32(_MOST_CORRECTIONS + 1),  # a bound ends it
        walk.has_been_level | (is_on_floor & is_level),
        is_on_floor & is_high,
    )

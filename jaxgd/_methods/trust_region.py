"""One step of a trust-region method, on a quadratic model whose eigenvectors are known.

The outline is algorithm 4.1 of Nocedal and Wright (2006), in the norm that equilibrates the
Hessian. A trial point is judged by the ratio of the loss's fall to the fall that the model
predicts, and the region shrinks until one is accepted.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxgd._backend import Array, Scalar, namespace, select, while_loop
from jaxgd._methods.monotone import Iterate
from jaxgd._objective.curvature import Eigen
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Region

_TRIES = 50  # each quarters the radius, so these span thirty decades
_BLIND_SHRINK = 64  # of a step that failed, though it promised only rounding
ACCEPT, KEEP, GROW = 0.1, 0.25, 0.75  # ratios of actual to predicted fall
_AIMED_ERROR = 0.05  # of the ratio; it grows with the step, so a better model is trusted further
_SECULAR_STEPS = 6  # Newton steps on the damping; the radius needs no more than a few digits
_SADDLE = 1e3  # times a curvature's rounding error: negative beyond doubt
# A relative change of the loss is taken for rounding if it is within so many units of that; or,
# where the gradients bear the model out, within what cancellation inside the loss could cause.
_ROUNDING_UNITS, _CANCELLATION = 8, 1e-5


class Quadratic(NamedTuple):
    """The model, along the columns of `axes`."""

    eigen: Eigen
    axes: Array
    slopes: Array
    curvatures: Array

    @classmethod
    def of(cls, eigen: Eigen, region: Region, value: Scalar, eps: float) -> "Quadratic":
        xp, axes = namespace(eigen), eigen.axes(region.free)
        slopes = region.slope @ axes
        redundant = eigen.redundant(slopes, value, eps)
        return cls(
            eigen, axes, xp.where(redundant, 0, slopes), xp.where(redundant, 1, eigen.curvatures)
        )

    def first_radius(self, value: Scalar, eps: float) -> Scalar:
        """The step of steepest descent at a curvature of one."""
        radius = (self.slopes @ self.slopes) ** 0.5
        return select(radius > 0, radius, abs(value) ** 0.5 + eps)


class Trial(NamedTuple):
    tries: Scalar
    radius: Scalar  # for the next
    point: Iterate
    ratio: Scalar

    @property
    def accepted(self) -> Scalar:
        return self.ratio > ACCEPT


# (trial point, its moves along the axes, their damping, a value that would be good) -> a better one
Correction = Callable[[Iterate, Array, Scalar, Scalar], Iterate]


def trust_region_search(
    landscape: Landscape,
    here: Iterate,
    region: Region,
    model: Quadratic,
    radius: Scalar,
    correct: Correction = lambda point, *_: point,
    fastest_growth: float = 2,
) -> Trial:
    """If no trial is accepted, the result is `here` with a radius of zero."""
    xp, eps, (x, value, gradient) = landscape.xp, landscape.eps, here
    (eigen, axes, slopes, curvatures), rounding = model, model.eigen.rounding(eps)

    def attempt(trial: Trial) -> Trial:
        moves, damping = trust_region_step(slopes, curvatures, trial.radius, rounding)
        point, length = x + axes @ moves, xp.sqrt(moves @ moves)
        if landscape.limits.is_box:
            aim, point = point, xp.clip(point, region.lower, region.upper)
            taken = ((point - x) / eigen.scale) @ eigen.basis
            moves = xp.where((point == aim).all(), moves, taken)
        predicted = -moves @ (slopes + curvatures * moves / 2)
        new = Iterate(point, *landscape.value_and_gradient(point))
        good = value - KEEP * predicted + _ROUNDING_UNITS * eps * abs(value)
        is_visible = predicted > _ROUNDING_UNITS * eps * abs(value)
        new = correct(new, moves, damping, select(is_visible, good, xp.inf))
        # Where rounding hides the change in the loss, the gradients still show it.
        by_gradients = (x - new.x) @ (region.slope + (new.gradient - gradient) / 2)
        as_predicted = abs(by_gradients - predicted) <= ACCEPT * predicted
        noise = select(as_predicted, _CANCELLATION, _ROUNDING_UNITS * eps) * abs(value)
        fall = select(abs(new.value - value) <= noise, by_gradients, value - new.value)
        usable = (predicted > 0) & xp.isfinite(new.value) & xp.isfinite(new.gradient).all()
        ratio = select(usable, fall / predicted, zero)
        growth = xp.clip(_AIMED_ERROR / abs(1 - ratio), 2, fastest_growth)
        radius = select(ratio > GROW, xp.maximum(trial.radius, growth * length), trial.radius)
        radius = select(ratio > KEEP, radius, length / select(is_visible, 4, _BLIND_SHRINK))
        return Trial(select((point == x).all(), _TRIES, trial.tries + 1), radius, new, ratio)

    zero = xp.zeros((), x.dtype)
    unfinished = lambda trial: ~trial.accepted & (trial.tries < _TRIES)
    trial = while_loop(unfinished, attempt, Trial(xp.int32(0), radius, here, zero))
    return select(trial.accepted, trial, Trial(trial.tries, zero, here, zero))


def trust_region_step(
    slopes: Array, curvatures: Array, radius: Scalar, rounding: Scalar
) -> tuple[Array, Scalar]:
    """The damped Newton step within `radius`, in the Hessian's eigenbasis; and its damping.

    The damping solves the secular equation of Moré and Sorensen (1983). Negative curvatures count
    by their size, as in saddle-free Newton (Dauphin and others, 2014): following them to the edge,
    as the exact solution does, more often leaves the basin that the user started in.
    """
    xp, sizes = namespace(slopes), abs(curvatures)
    sizes = xp.where(slopes == 0, 1, sizes)  # so that no slope over no curvature is no move

    def refine(carry: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        # Newton's method on 1 / length, which is nearly linear in the damping and never overshoots.
        count, damping = carry
        squares = (slopes / (sizes + damping) / radius) ** 2
        length, rate = xp.sqrt(squares.sum()), (squares / (sizes + damping)).sum()
        raised = count + 1, damping + (length - 1) * length**2 / rate
        return select(length > 1, raised, (xp.int32(_SECULAR_STEPS), damping))

    least = xp.maximum(abs(slopes) / radius - sizes, 0).max()
    _, damping = while_loop(lambda carry: carry[0] < _SECULAR_STEPS, refine, (xp.int32(0), least))
    step = -slopes / (sizes + damping)
    # At a saddle the gradient says nothing of the way down, but the curvature does.
    lowest = curvatures.argmin()
    at_saddle = (curvatures[lowest] < -_SADDLE * rounding) & (step[lowest] == 0)
    spare = xp.sqrt(xp.maximum(radius**2 - step @ step, 0))
    return xp.where(at_saddle & (xp.arange(len(step)) == lowest), spare, step), damping

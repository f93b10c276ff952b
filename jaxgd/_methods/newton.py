"""Trust-region Newton, for problems small enough to form the Hessian at every step.

The outline is algorithm 4.1 of Nocedal and Wright (2006), in the norm that equilibrates the
Hessian. A trial point is judged by the ratio of the loss's fall to the fall that the quadratic
model predicts, and the region shrinks until one is accepted.
"""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, namespace, select, while_loop
from jaxgd._methods.monotone import Iterate, Monotone, MonotoneState
from jaxgd._objective.curvature import Eigen, decompose
from jaxgd._objective.landscape import Landscape
from jaxgd._trees import pytree

_TRIES = 50  # each quarters the radius, so these span thirty decades
_ACCEPT, _KEEP, _GROW = 0.1, 0.25, 0.75  # ratios of actual to predicted fall
_SECULAR_STEPS = 6  # Newton steps on the damping; the radius needs no more than a few digits
_SADDLE = 1e3  # times a curvature's rounding error: negative beyond doubt
# A relative change of the loss is taken for rounding if it is within so many units of that; or,
# where the gradients bear the model out, within what cancellation inside the loss could cause.
_ROUNDING_UNITS, _CANCELLATION = 8, 1e-5


class NewtonState(NamedTuple):
    eigen: Eigen
    radius: Scalar  # zero: start afresh


class _Trial(NamedTuple):
    tries: Scalar
    radius: Scalar
    point: Iterate
    accepted: Scalar


@pytree
class Newton(Monotone):
    def begin(self, landscape: Landscape, x: Array) -> NewtonState:
        return NewtonState(Eigen.unknown(x), landscape.xp.zeros((), x.dtype))

    def is_exhausted(self, state: MonotoneState) -> Scalar:
        return state.search.radius == 0

    def search(
        self, state: NewtonState, landscape: Landscape, here: Iterate
    ) -> tuple[Iterate, NewtonState]:
        xp, eps, (x, value, gradient) = landscape.xp, landscape.eps, here
        region, afresh = landscape.region(x, gradient), state.radius == 0
        eigen = decompose(landscape, x, value, region, state.eigen, afresh)
        axes, rounding = eigen.axes(region.free), eigen.rounding(eps)
        slopes = region.slope @ axes
        redundant = eigen.redundant(slopes, value, eps)
        slopes = xp.where(redundant, 0, slopes)
        curvatures = xp.where(redundant, 1, eigen.curvatures)

        def attempt(trial: _Trial) -> _Trial:
            moves = trust_region_step(slopes, curvatures, trial.radius, rounding)
            point, length = x + axes @ moves, xp.sqrt(moves @ moves)
            if landscape.limits.is_box:
                aim, point = point, xp.clip(point, region.lower, region.upper)
                taken = ((point - x) / eigen.scale) @ eigen.basis
                moves = xp.where((point == aim).all(), moves, taken)
            predicted = -moves @ (slopes + curvatures * moves / 2)
            new = Iterate(point, *landscape.value_and_gradient(point))
            # Where rounding hides the change in the loss, the gradients still show it.
            by_gradients = (x - point) @ (region.slope + (new.gradient - gradient) / 2)
            as_predicted = abs(by_gradients - predicted) <= _ACCEPT * predicted
            noise = select(as_predicted, _CANCELLATION, _ROUNDING_UNITS * eps) * abs(value)
            fall = select(abs(new.value - value) <= noise, by_gradients, value - new.value)
            ratio = fall / predicted
            usable = (predicted > 0) & xp.isfinite(new.value) & xp.isfinite(new.gradient).all()
            accepted = usable & (ratio > _ACCEPT)
            radius = select(ratio > _GROW, xp.maximum(trial.radius, 2 * length), trial.radius)
            radius = select(accepted & (ratio > _KEEP), radius, length / 4)
            tries = select((point == x).all(), _TRIES, trial.tries + 1)
            return _Trial(tries, radius, new, accepted)

        first_radius = xp.sqrt(slopes @ slopes)
        first_radius = select(first_radius > 0, first_radius, xp.sqrt(abs(value)) + eps)
        trial = while_loop(
            lambda trial: ~trial.accepted & (trial.tries < _TRIES),
            attempt,
            _Trial(xp.int32(0), select(afresh, first_radius, state.radius), here, xp.bool_(False)),
        )
        radius = select(trial.accepted, trial.radius, 0)
        return select(trial.accepted, trial.point, here), NewtonState(eigen, radius)


def trust_region_step(slopes: Array, curvatures: Array, radius: Scalar, rounding: Scalar) -> Array:
    """The damped Newton step within `radius`, in the Hessian's eigenbasis.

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
    return xp.where(at_saddle & (xp.arange(len(step)) == lowest), spare, step)

"""Levenberg-Marquardt, as a trust-region Gauss-Newton method (Moré, 1978).

The model's Hessian is JᵀJ. A parameter that barely affects the residuals would get a vast scale,
and be sent far out on a plateau. So its first scale is at most its own size, and as in MINPACK the
scale then never grows, unless the parameter has. Two things are added:

- A step along a curved valley leaves its floor, which is all that makes it poor. Damped
  Gauss-Newton steps on the old Jacobian bring it back. The first is geodesic acceleration
  (Transtrum and Sethna, 2012), by a difference as long as the step.
- Where the residuals stay large, JᵀJ is not the Hessian and convergence is only linear. So while
  the loss barely falls and the model is off, it uses the Hessian (Fletcher and Xu, 1987).
"""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, select, while_loop
from jaxgd._methods.monotone import Finish, Iterate, Monotone, MonotoneState
from jaxgd._methods.trust_region import Quadratic, trust_region_search
from jaxgd._objective.curvature import Eigen, decompose
from jaxgd._objective.gauss_newton import GaussNewtonLandscape
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Region
from jaxgd._trees import pytree

_CORRECTIONS = 3  # to one step; a fourth seldom saves a Jacobian
_LONGEST_CORRECTION = 0.5  # of the step; past this the step itself was too long
_SLOW_FALL = 1e-2  # of the loss, in one step
_GOOD_MODEL = 0.1  # how far the ratio of falls may be from one: also the rate of convergence
_SETTLED_FALL = 1e-2  # of the loss; after a good step this small, the same matrix serves again
_REUSES = 4  # enough for the last digits
_UNSEEN_GAIN = 16  # units of the loss's rounding; a good model leaves a hundredth of it
_UNTRIED_MOVE = 2**-6  # of each parameter; on a plateau, a slight gain goes with a long move
_FASTEST_GROWTH = 16  # of the radius, which may have started from a parameter that is tiny
_GROWN = 2.1  # times its size; a smaller change of scale would not be taken up


class GaussNewtonState(NamedTuple):
    eigen: Eigen
    radius: Scalar  # zero: start afresh
    sizes: Array  # of the parameters, when their scales were last let grow
    wants_hessian: Scalar
    reuses: Scalar  # of this matrix, if the next step is to be one; else zero


@pytree
class GaussNewton(Monotone):
    def begin(self, landscape: Landscape, x: Array) -> GaussNewtonState:
        xp, zero = landscape.xp, landscape.xp.zeros((), x.dtype)
        return GaussNewtonState(Eigen.unknown(x), zero, xp.abs(x), xp.bool_(False), xp.int32(0))

    def compile_ahead(self, landscape: Landscape) -> None:
        landscape.compile_ahead()
        GaussNewtonLandscape.of(landscape).compile_products_ahead(landscape.size)

    def is_exhausted(self, state: MonotoneState) -> Scalar:
        return state.search.radius == 0

    def finish(self, state: GaussNewtonState, landscape: Landscape, here: Iterate) -> Finish:
        xp, (x, value, gradient), eigen = landscape.xp, here, state.eigen
        region = landscape.region(x, gradient)
        slopes = (eigen.scale * region.slope) @ eigen.basis
        moves = -slopes / eigen.curvatures
        point = x + eigen.scale * (eigen.basis @ moves)
        is_slight = xp.abs(slopes * moves).sum() / 2 <= _UNSEEN_GAIN * landscape.eps * value
        is_inside = (region.free & (region.lower < point) & (point < region.upper)).all()
        is_trusted = (state.reuses > 0) & (xp.abs(point - x) <= _UNTRIED_MOVE * xp.abs(x)).all()
        return Finish(is_slight & is_inside & is_trusted, point, state._replace(reuses=xp.int32(0)))

    def search(
        self, state: GaussNewtonState, landscape: Landscape, here: Iterate
    ) -> tuple[Iterate, GaussNewtonState]:
        xp, (x, value, gradient) = landscape.xp, here
        linear, region = GaussNewtonLandscape.of(landscape), landscape.region(x, gradient)
        afresh, is_free = state.radius == 0, region.free.all()
        has_grown = xp.abs(x) > _GROWN * state.sizes

        def measured() -> Eigen:
            # After a failure the sizes are not trusted: they may be what held it back.
            own = xp.where((x == 0) | state.wants_hessian, xp.inf, xp.abs(x) / xp.sqrt(value))
            growth = xp.where(has_grown, xp.abs(x) / state.sizes, 1)
            largest = select(afresh, own, growth * state.eigen.scale)
            on = lambda source: decompose(source, x, value, region, state.eigen, afresh, largest)
            if not landscape.loss.objective.is_twice_differentiable:
                return on(linear)
            return cond(state.wants_hessian, lambda: on(landscape), lambda: on(linear))

        is_reused = (state.reuses > 0) & is_free & ~has_grown.any()
        eigen = cond(is_reused, lambda: state.eigen, measured)
        model = Quadratic.of(eigen, region, value, landscape.eps)
        first, size = model.first_radius(value, landscape.eps), xp.linalg.norm(x / eigen.scale)
        radius = select(afresh, select(size > 0, xp.minimum(first, size), first), state.radius)
        correct = lambda *trial: _corrected(linear, here, region, model, *trial)
        trial = trust_region_search(
            landscape, here, region, model, radius, correct, _FASTEST_GROWTH
        )

        fall, is_good = 1 - trial.point.value / value, abs(trial.ratio - 1) <= _GOOD_MODEL
        # In a curved valley the model is off too, but there it promises a large fall.
        is_near = (model.slopes**2 / xp.abs(model.curvatures)).sum() / 2 < _SLOW_FALL * value
        is_slow = state.wants_hessian | (is_near & ~is_good) | ~trial.accepted
        is_settled = (fall < _SETTLED_FALL) & is_near & is_good & is_free & (trial.tries == 1)
        return trial.point, GaussNewtonState(
            eigen,
            trial.radius,
            sizes=xp.where(has_grown, xp.abs(x), state.sizes),
            wants_hessian=(fall < _SLOW_FALL) & is_slow,
            reuses=select(is_settled & (state.reuses < _REUSES), state.reuses + 1, xp.int32(0)),
        )


class _Corrected(NamedTuple):
    count: Scalar
    point: Iterate
    total: Array  # of the corrections, along the model's axes


def _corrected(
    landscape: GaussNewtonLandscape,
    here: Iterate,
    region: Region,
    model: Quadratic,
    trial: Iterate,
    moves: Array,
    damping: Scalar,
    good: Scalar,
) -> Iterate:
    """`trial`, moved towards the residuals that the model predicted for it."""
    xp, longest = landscape.xp, _LONGEST_CORRECTION**2 * (moves @ moves)

    def correct(last: _Corrected) -> _Corrected:
        change = (landscape.pulled_back(here.x, last.point.x) - here.gradient) @ model.axes
        excess = change - model.curvatures * moves + damping * last.total
        correction = -excess / (abs(model.curvatures) + damping)
        correction = xp.where(model.slopes == 0, 0, correction)
        total = last.total + correction
        point = xp.clip(last.point.x + model.axes @ correction, region.lower, region.upper)
        evaluate = lambda: Iterate(point, *landscape.value_and_gradient(point))
        new = cond(total @ total <= longest, evaluate, lambda: last.point)
        given_up = last._replace(count=xp.int32(_CORRECTIONS))
        return select(
            new.value < last.point.value, _Corrected(last.count + 1, new, total), given_up
        )

    def is_poor(last: _Corrected) -> Scalar:
        return (last.count < _CORRECTIONS) & (last.point.value > good) & xp.isfinite(trial.value)

    return while_loop(is_poor, correct, _Corrected(xp.int32(0), trial, xp.zeros_like(moves))).point

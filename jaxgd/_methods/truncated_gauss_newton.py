"""Levenberg-Marquardt for many parameters, with no matrix (Wright and Holt, 1985).

Conjugate gradients solve (JᵀJ + damping) step = -gradient, in units that equilibrate JᵀJ, and only
as exactly as the last step bore its model out (Eisenstat and Walker, 1996). A line search then
keeps to the bounds, and makes use of a poor step where a trust region would solve again.
"""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, select
from jaxgd._methods.line_search import line_search
from jaxgd._methods.monotone import MOST_FAILURES, Iterate, Retrying
from jaxgd._methods.trust_region import GROW, KEEP
from jaxgd._objective.conjugate_gradients import conjugate_gradients
from jaxgd._objective.gauss_newton import GaussNewtonLandscape
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.preconditioner import Preconditioner, precondition
from jaxgd._trees import pytree

_ROUGHEST, _FINEST = 0.1, 1e-4  # relative residuals of a solve
_FIRST_DAMPING = 1e-4  # beside curvatures near one
_FIRST_REMEASURE = 4  # steps; probing takes 28 products, as many as a few steps


class TruncatedState(NamedTuple):
    age: Scalar  # steps since the last fresh start
    failures: Scalar
    damping: Scalar
    model_error: Scalar  # of the last step, relative to its fall
    preconditioner: Preconditioner


@pytree
class TruncatedGaussNewton(Retrying):
    def begin(self, landscape: Landscape, x: Array) -> TruncatedState:
        xp, size, zero = landscape.xp, landscape.size, landscape.xp.zeros((), x.dtype)
        inverse = xp.zeros((size, size), x.dtype) if landscape.has_dense_sample else None
        return TruncatedState(xp.int32(0), xp.int32(0), zero, zero, Preconditioner(x, inverse))

    def search(
        self, state: TruncatedState, landscape: Landscape, here: Iterate
    ) -> tuple[Iterate, TruncatedState]:
        trying = state.failures < MOST_FAILURES
        return cond(trying, lambda: _search(state, landscape, here), lambda: (here, state))


def _search(
    state: TruncatedState, landscape: Landscape, here: Iterate
) -> tuple[Iterate, TruncatedState]:
    xp, (x, value, gradient), age = landscape.xp, here, state.age
    linear, region = GaussNewtonLandscape.of(landscape), landscape.region(x, gradient)
    due = (age & (age - 1) == 0) & ((age == 0) | (age >= _FIRST_REMEASURE))
    measure = lambda: precondition(linear, x, value, region.slope, region.free)
    preconditioner = cond(due, measure, lambda: state.preconditioner)
    scale = xp.where(region.free, preconditioner.scale, 0)
    damping = select(age == 0, xp.full_like(value, _FIRST_DAMPING), state.damping)

    slope = scale * region.slope
    tolerance = xp.clip(
        select(age == 0, xp.ones_like(value), state.model_error), _FINEST, _ROUGHEST
    )
    enough = tolerance**2 * (slope @ slope)
    is_done = lambda solve: solve.residual @ solve.residual <= enough
    times = lambda vector: scale * linear.hessian_times(x, scale * vector) + damping * vector
    within = lambda vector: xp.where(region.free, preconditioner.solve_scaled(vector), 0)
    solve = conjugate_gradients(times, within, slope, is_done, keeps_solution=True)
    new, moved = line_search(landscape, here, region, region.inwards(x, -scale * solve.solution))

    predicted = solve.gain + damping * (solve.solution @ solve.solution) / 2
    is_hidden = predicted <= landscape.eps**0.75 * value  # by the loss's rounding
    ratio = select(is_hidden, xp.ones_like(value), (value - new.value) / predicted)
    damping = select(ratio > GROW, damping / 10, select(ratio < KEEP, 4 * damping, damping))
    return new, TruncatedState(
        age=select(moved, age + 1, 0),
        failures=select(moved, 0, state.failures + 1),
        damping=xp.maximum(damping, landscape.eps),
        model_error=select(is_hidden, xp.ones_like(value), abs(1 - ratio)),
        preconditioner=preconditioner,
    )

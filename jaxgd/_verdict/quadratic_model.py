"""How much lower the local quadratic model says the loss could go: half the Newton decrement."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, eigh, fori_loop, select, while_loop
from jaxgd._objective.conjugate_gradients import Solve, conjugate_gradients
from jaxgd._objective.curvature import Eigen, decompose, eigen_by_differences
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Region
from jaxgd._objective.preconditioner import precondition
from jaxgd._objective.random_vectors import random_vector
from jaxgd._verdict import corners
from jaxgd._verdict.tolerances import CLEAR_CURVATURE

# Conjugate gradients never shrink a residual's part along a negative curvature, and that of a
# random vector is below this once in a thousand times.
_EXPLORED = 1e-3
_VALLEY_STEPS = 3  # Newton steps back to a valley's floor


class Prediction(NamedTuple):
    gain: Scalar
    clear_gain: Scalar  # only along directions whose curvature is well above rounding
    softest: Array  # the direction of least curvature, in scaled units
    least_curvature: Scalar
    is_complete: Scalar  # the search for negative curvature ran to its end


class Model(NamedTuple):
    scale: Array  # a move of this size has a curvature near one
    flat: Array  # parameters with no curvature at all
    # (slope times scale, a gain small enough, a gain too large) -> what the model predicts
    predict: Callable[[Array, Scalar, Scalar], Prediction]
    # (vector) -> its part along the directions, flat parameters aside, that have no curvature
    null_part: Callable[[Array], Array]
    nullity: Scalar  # how many of those there are
    has_valley: Scalar  # the softest direction is so soft that no straight line can follow it
    # (point near the softest direction) -> the floor of that valley, if the model can find it
    settle: Callable[[Array], Array] | None = None


def quadratic_model(
    landscape: Landscape, x: Array, value: Scalar, gradient: Array, region: Region
) -> Model:
    if landscape.has_dense_hessian:
        return _dense_model(landscape, x, value, gradient, region)
    return _iterative_model(landscape, x, value, region)


def _dense_model(
    landscape: Landscape, x: Array, value: Scalar, gradient: Array, region: Region
) -> Model:
    xp, eps = landscape.xp, landscape.eps

    def unresolved(carry: tuple[Scalar, Eigen]) -> Scalar:
        rounds, eigen = carry
        faint = eigen.curvatures[-1] < 4 * CLEAR_CURVATURE * eigen.rounding(eps)
        return (rounds == 0) | ((rounds == 1) & faint)

    def refine(carry: tuple[Scalar, Eigen]) -> tuple[Scalar, Eigen]:
        rounds, eigen = carry
        return rounds + 1, decompose(landscape, x, value, region, eigen, rounds == 0)

    first = xp.int32(0), Eigen.unknown(x)
    if landscape.has_dear_hessian:  # a clear minimum shows without its exact products
        rough, error = eigen_by_differences(landscape, x, gradient, region)
        is_clear = rough.curvatures[-1] > CLEAR_CURVATURE * (error + rough.rounding(eps))
        first = select(is_clear, (xp.int32(2), rough), first)
    _, eigen = while_loop(unresolved, refine, first)
    scale, basis, curvatures, flat = eigen
    clear = curvatures > CLEAR_CURVATURE * eigen.rounding(eps)

    def predict(slope: Array, enough: Scalar, too_much: Scalar) -> Prediction:
        slopes = slope @ basis
        gains = slopes**2 / (2 * xp.maximum(abs(curvatures), eps**2))
        gains = xp.where(eigen.redundant(slopes, value, eps), 0, gains)
        softest = basis[:, -1], curvatures[-1]
        if landscape.limits.is_box:
            softest = cond(
                softest[1] < 0, lambda: _softest_inwards(eigen, x, region), lambda: softest
            )
        return Prediction(gains.sum(), xp.where(clear, gains, 0).sum(), *softest, xp.bool_(True))

    def settle(point: Array) -> Array:
        axes, steep = eigen.axes(region.free), clear & (curvatures > 16 * curvatures[-1])

        def newton_step(_: Scalar, point: Array) -> Array:
            slope = landscape.region(point, landscape.value_and_gradient(point)[1]).slope
            return landscape.feasible(point - axes @ xp.where(steep, slope @ axes / curvatures, 0))

        return fori_loop(0, _VALLEY_STEPS, newton_step, point)

    def null_part(vector: Array) -> Array:
        return xp.where(flat, 0, eigen.axes(region.free) @ xp.where(clear, 0, vector))

    has_valley = (curvatures[-1] < eps**0.5) & (len(x) > 1)
    nullity = (~clear).sum() - flat.sum()
    return Model(scale, flat, predict, null_part, nullity, has_valley, settle)


def _softest_inwards(eigen: Eigen, x: Array, region: Region) -> tuple[Array, Scalar]:
    """The softest direction and a floor on the curvature, over the moves that bounds allow."""
    hessian = (eigen.basis * eigen.curvatures[None]) @ eigen.basis.T
    curvatures, basis = eigh(hessian - corners.helpful(hessian, corners.inwards(x, region)))
    softest = basis[:, 0], curvatures[0]
    return select(
        softest[1] > eigen.curvatures[-1], softest, (eigen.basis[:, -1], eigen.curvatures[-1])
    )


def _iterative_model(landscape: Landscape, x: Array, value: Scalar, region: Region) -> Model:
    xp, preconditioner = landscape.xp, precondition(landscape, x, value, region.slope, region.free)
    scale, free = preconditioner.scale, region.free
    shift = CLEAR_CURVATURE * landscape.eps  # makes a singular Hessian positive definite

    def times(vector: Array) -> Array:
        image = landscape.hessian_times(x, xp.where(free, scale, 0) * vector, scale)
        return xp.where(free, scale, 0) * image

    random = lambda among: xp.where(among, random_vector(1, x), 0)
    flat = free & (times(random(free)) == 0)
    inwards = corners.inwards(x, region) * (free & ~flat)

    def unseen(solve: Solve) -> Scalar:
        """The most that conjugate gradients can have missed so far."""
        return solve.residual @ solve.residual / (2 * shift)

    def unseen_by_sample(solve: Solve) -> Scalar:
        if preconditioner.inverse is None:
            return unseen(solve)
        # The sample's own rows give the whole at least their share of its curvature.
        share = (landscape.sample_rows or 1) / landscape.loss.rows.count
        return xp.minimum(unseen(solve), solve.residual_product / (2 * share))

    def predict(slope: Array, enough: Scalar, too_much: Scalar) -> Prediction:
        def predicted(times: Callable[[Array], Array], is_whole: Scalar) -> Prediction:
            """`is_whole`: `times` multiplies by the Hessian itself."""
            shifted = lambda vector: times(vector) + shift * vector
            solved = functools.partial(conjugate_gradients, shifted, preconditioner.solve_scaled)
            rest_of = lambda solve: select(is_whole, unseen_by_sample(solve), unseen(solve))

            def is_decided(solve: Solve) -> Scalar:
                gain, rest = solve.gain, rest_of(solve)
                return (gain + rest <= enough) | (gain > too_much) | (rest <= gain / 10)

            solve = solved(slope, is_decided)
            gain = solve.gain + rest_of(solve)
            found = Prediction(gain, solve.gain, solve.softest, solve.least_curvature, False)
            del solve

            # The gradient may have no part along a way down, as at a saddle; a random vector has.
            def is_explored(search: Solve) -> Scalar:
                return (search.residual @ search.residual <= _EXPLORED**2) | (gain > too_much)

            search = solved(random(free & ~flat), is_explored)
            # It ends early at a curvature that is not positive, which the probes then follow.
            is_complete = is_explored(search) | (search.least_curvature <= 0)
            found = found._replace(is_complete=is_complete)
            softer = found._replace(softest=search.softest, least_curvature=search.least_curvature)
            return select(softer.least_curvature < found.least_curvature, softer, found)

        if not landscape.limits.is_box:
            return predicted(times, True)

        def attempt(carry: tuple[Scalar, Prediction]) -> tuple[Scalar, Prediction]:
            """First with the whole Hessian, and then, if that curves down, as the bounds allow."""
            rounds, first = carry
            signs = inwards * (rounds > 0)
            dropped = corners.helpful_product(
                times, signs, xp.abs(first.softest), landscape.eps**0.5
            )
            found = predicted(lambda vector: times(vector) - dropped(vector), rounds == 0)
            is_better = (rounds == 0) | (found.least_curvature > 0)
            return rounds + 1, select(is_better, found, first)

        def unfinished(carry: tuple[Scalar, Prediction]) -> Scalar:
            rounds, first = carry
            is_cornered = (first.least_curvature <= 0) & ((inwards != 0).sum() > 1)
            return (rounds == 0) | ((rounds == 1) & is_cornered & (first.clear_gain <= too_much))

        zero = xp.zeros((), x.dtype)
        unknown = Prediction(zero, zero, xp.zeros_like(x), zero, xp.bool_(False))
        return while_loop(unfinished, attempt, (xp.int32(0), unknown))[1]

    return Model(scale, flat, predict, xp.zeros_like, xp.int32(0), xp.bool_(False))

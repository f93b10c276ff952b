"""How much lower the local quadratic model says the loss could go: half the Newton decrement."""

from collections.abc import Callable
from typing import NamedTuple

from jaxgd._backend import Array, Scalar, fori_loop, select, while_loop
from jaxgd._data.shuffle import random_signs
from jaxgd._objective.curvature import Eigen, decompose
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Region
from jaxgd._objective.preconditioner import precondition
from jaxgd._verdict.conjugate_gradients import Solve, conjugate_gradients
from jaxgd._verdict.tolerances import CLEAR_CURVATURE

_MOST_SEARCH_PRODUCTS = 100  # in the search for negative curvature
_VALLEY_STEPS = 3  # Newton steps back to a valley's floor


class Prediction(NamedTuple):
    gain: Scalar
    clear_gain: Scalar  # only along directions whose curvature is well above rounding
    softest: Array  # the direction of least curvature, in scaled units
    least_curvature: Scalar


class Model(NamedTuple):
    scale: Array  # a move of this size has a curvature near one
    flat: Array  # parameters with no curvature at all
    # (slope, a gain small enough, a gain too large) -> what the model predicts
    predict: Callable[[Array, Scalar, Scalar], Prediction]
    # (point near the softest direction) -> the floor of that valley, if the model can find it
    settle: Callable[[Array], Array] | None = None


def quadratic_model(landscape: Landscape, x: Array, value: Scalar, region: Region) -> Model:
    build = _dense_model if landscape.has_dense_hessian else _iterative_model
    return build(landscape, x, value, region)


def _dense_model(landscape: Landscape, x: Array, value: Scalar, region: Region) -> Model:
    xp, eps = landscape.xp, landscape.eps

    def unresolved(carry: tuple[Scalar, Eigen]) -> Scalar:
        rounds, eigen = carry
        faint = eigen.curvatures[-1] < 4 * CLEAR_CURVATURE * eigen.rounding(eps)
        return (rounds == 0) | ((rounds == 1) & faint)

    def refine(carry: tuple[Scalar, Eigen]) -> tuple[Scalar, Eigen]:
        rounds, eigen = carry
        return rounds + 1, decompose(landscape, x, value, region, eigen, rounds == 0)

    _, eigen = while_loop(unresolved, refine, (xp.int32(0), Eigen.unknown(x)))
    scale, basis, curvatures, flat = eigen
    clear = curvatures > CLEAR_CURVATURE * eigen.rounding(eps)

    def predict(slope: Array, enough: Scalar, too_much: Scalar) -> Prediction:
        slopes = (scale * slope) @ basis
        gains = slopes**2 / (2 * xp.maximum(abs(curvatures), eps**2))
        gains = xp.where(eigen.redundant(slopes, value, eps), 0, gains)
        return Prediction(
            gains.sum(), xp.where(clear, gains, 0).sum(), basis[:, -1], curvatures[-1]
        )

    def settle(point: Array) -> Array:
        axes, steep = eigen.axes(region.free), clear & (curvatures > 16 * curvatures[-1])

        def newton_step(_: Scalar, point: Array) -> Array:
            slope = landscape.region(point, landscape.value_and_gradient(point)[1]).slope
            return landscape.feasible(point - axes @ xp.where(steep, slope @ axes / curvatures, 0))

        return fori_loop(0, select(curvatures[-1] < eps**0.5, _VALLEY_STEPS, 0), newton_step, point)

    return Model(scale, flat, predict, settle if len(x) > 1 else None)


def _iterative_model(landscape: Landscape, x: Array, value: Scalar, region: Region) -> Model:
    xp, preconditioner = landscape.xp, precondition(landscape, x, value, region.slope, region.free)
    scale = xp.where(region.free, preconditioner.scale, 0)
    shift = CLEAR_CURVATURE * landscape.eps  # makes a singular Hessian positive definite
    times = lambda vector: scale * landscape.hessian_times(x, scale * vector)
    image = times(random_signs(1, x))

    def solved(vector: Array, done: Callable[[Solve], Scalar]) -> Solve:
        shifted = lambda vector: times(vector) + shift * vector
        return conjugate_gradients(shifted, preconditioner.solve_scaled, vector, done)

    def unseen(solve: Solve) -> Scalar:
        """The most that conjugate gradients can have missed so far."""
        bound = solve.residual @ solve.residual / (2 * shift)
        if preconditioner.inverse is None:
            return bound
        # The sample's own rows give the whole at least their share of its curvature.
        share = (landscape.sample_rows or 1) / landscape.loss.rows.count
        return xp.minimum(bound, solve.residual_product / (2 * share))

    def predict(slope: Array, enough: Scalar, too_much: Scalar) -> Prediction:
        def is_decided(solve: Solve) -> Scalar:
            rest = unseen(solve)
            return (
                (solve.gain + rest <= enough) | (solve.gain > too_much) | (rest <= solve.gain / 10)
            )

        solve = solved(scale * slope, is_decided)
        gain = solve.gain + unseen(solve)

        # The gradient may have no part along a way down, as at a saddle; a random vector has.
        def is_explored(search: Solve) -> Scalar:
            small = search.residual @ search.residual <= 1e-4 * (image @ image) / len(x)
            return small | (search.products >= _MOST_SEARCH_PRODUCTS) | (gain > too_much)

        search = solved(image, is_explored)
        softer = select(search.least_curvature < solve.least_curvature, search, solve)
        return Prediction(gain, solve.gain, softer.softest, softer.least_curvature)

    return Model(preconditioner.scale, region.free & (image == 0), predict)

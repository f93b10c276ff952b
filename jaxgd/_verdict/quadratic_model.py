"""How much lower the local quadratic model says the loss could go."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._data.shuffle import random_signs
from jaxgd._objective.curvature import (
    Eigen,
    Preconditioner,
    decompose,
    has_cheap_hessian,
    precondition,
    sample_rows,
)
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Region
from jaxgd._trees import select


class Model(NamedTuple):
    scale: jax.Array  # a move of this size has a curvature near one
    flat: jax.Array  # parameters with no curvature at all
    # (slope, a gain small enough, a gain too large) -> what the model predicts
    predict: Callable[[jax.Array, jax.Array, jax.Array], "Prediction"]
    # (point near the softest direction) -> the floor of that valley, if the model can find it
    settle: Callable[[jax.Array], jax.Array] | None = None


class Prediction(NamedTuple):
    gain: jax.Array
    clear_gain: jax.Array  # only along directions whose curvature is well above rounding
    softest: jax.Array  # the direction of least curvature, in scaled units
    least_curvature: jax.Array


def local_model(landscape: Landscape, x: jax.Array, value: jax.Array, region: Region) -> Model:
    build = _dense_model if has_cheap_hessian(landscape) else _iterative_model
    return build(landscape, x, value, region)


def _dense_model(landscape: Landscape, x: jax.Array, value: jax.Array, region: Region) -> Model:
    eps = landscape.eps

    def unresolved(carry: tuple[jax.Array, Eigen]) -> jax.Array:
        rounds, eigen = carry
        return (rounds == 0) | ((rounds == 1) & (eigen.curvatures[-1] < 64 * eigen.rounding(eps)))

    def refine(carry: tuple[jax.Array, Eigen]) -> tuple[jax.Array, Eigen]:
        rounds, eigen = carry
        return rounds + 1, decompose(landscape, x, value, region, eigen, rounds == 0)

    _, eigen = jax.lax.while_loop(unresolved, refine, (jnp.int32(0), Eigen.unknown(x)))
    scale, basis, curvatures, flat = eigen

    def predict(slope: jax.Array, enough: jax.Array, too_much: jax.Array) -> Prediction:
        slopes = (scale * slope) @ basis
        gains = slopes**2 / (2 * jnp.maximum(jnp.abs(curvatures), eps**2))
        gains = jnp.where(eigen.redundant(slopes, value, eps), 0, gains)
        clear = jnp.where(curvatures > 16 * eigen.rounding(eps), gains, 0)
        return Prediction(gains.sum(), clear.sum(), basis[:, -1], curvatures[-1])

    def settle(point: jax.Array) -> jax.Array:
        axes = jnp.where(region.free, scale, 0)[:, None] * basis
        steep = curvatures > jnp.maximum(16 * eigen.rounding(eps), 16 * curvatures[-1])

        def newton_step(_: jax.Array, point: jax.Array) -> jax.Array:
            slope = landscape.region(point, landscape.value_and_gradient(point)[1]).slope
            return landscape.feasible(point - axes @ jnp.where(steep, slope @ axes / curvatures, 0))

        return jax.lax.fori_loop(0, jnp.where(curvatures[-1] < eps**0.5, 3, 0), newton_step, point)

    return Model(scale, flat, predict, settle if len(x) > 1 else None)


class _Solve(NamedTuple):
    products: jax.Array
    residual: jax.Array
    direction: jax.Array
    energy: jax.Array
    gain: jax.Array
    softest: jax.Array
    least_curvature: jax.Array


def _iterative_model(landscape: Landscape, x: jax.Array, value: jax.Array, region: Region) -> Model:
    preconditioner = precondition(landscape, x, value, region.slope, region.free)
    scale = jnp.where(region.free, preconditioner.scale, 0)
    shift = 16 * landscape.eps
    signs = random_signs(1, x.shape, x.dtype)
    hessian_times = jax.jit(lambda vector: scale * landscape.hessian_times(x, scale * vector))
    image = hessian_times(signs)

    def predict(slope: jax.Array, enough: jax.Array, too_much: jax.Array) -> Prediction:
        def unseen(solve: _Solve) -> jax.Array:
            """The most that conjugate gradients can have missed so far."""
            bound = solve.residual @ solve.residual / (2 * shift)
            if preconditioner.inverse is None:
                return bound
            # The sample's own rows give the whole at least their share of its curvature.
            share = (sample_rows(landscape) or 1) / landscape.loss.rows.count
            return jnp.minimum(bound, solve.energy / (2 * share))

        decided = lambda solve: (solve.gain + unseen(solve) <= enough) | (solve.gain > too_much)
        settled = lambda solve: decided(solve) | (unseen(solve) <= solve.gain / 10)
        solve = _conjugate_gradients(hessian_times, shift, preconditioner, scale * slope, settled)
        gain = solve.gain + unseen(solve)

        # The gradient may have no part along a way down, as at a saddle; a random vector has.
        def explored(probe: _Solve) -> jax.Array:
            small = probe.residual @ probe.residual <= 1e-4 * (image @ image) / len(x)
            return small | (probe.products >= 100) | (gain > too_much)

        probe = _conjugate_gradients(hessian_times, shift, preconditioner, image, explored)
        softer = select(probe.least_curvature < solve.least_curvature, probe, solve)
        return Prediction(gain, solve.gain, softer.softest, softer.least_curvature)

    return Model(preconditioner.scale, region.free & (image == 0), predict)


def _conjugate_gradients(
    hessian_times: Callable[[jax.Array], jax.Array],
    shift: float,
    preconditioner: Preconditioner,
    vector: jax.Array,
    done: Callable[[_Solve], jax.Array],
) -> _Solve:
    def iterate(solve: _Solve) -> _Solve:
        length = jnp.linalg.norm(solve.direction)
        unit = solve.direction / length
        image = hessian_times(unit) + shift * unit
        curvature = unit @ image
        distance = jnp.where(curvature > 0, solve.energy / length / curvature, 0)
        residual = solve.residual - distance * image
        preconditioned = preconditioner.solve_scaled(residual)
        energy = residual @ preconditioned
        return _Solve(
            solve.products + 1,
            residual,
            preconditioned + energy / solve.energy * solve.direction,
            energy,
            solve.gain + distance * solve.energy / length / 2,
            jnp.where(curvature < solve.least_curvature, unit, solve.softest),
            jnp.minimum(curvature, solve.least_curvature),
        )

    def unfinished(solve: _Solve) -> jax.Array:
        return (
            (solve.products < 2000)
            & (solve.energy > 0)
            & (solve.least_curvature > 0)
            & ~done(solve)
        )

    direction, zero = preconditioner.solve_scaled(vector), jnp.zeros((), vector.dtype)
    start = _Solve(
        jnp.int32(0), vector, direction, vector @ direction, zero, 0 * vector, zero + jnp.inf
    )
    return jax.lax.while_loop(unfinished, iterate, start)

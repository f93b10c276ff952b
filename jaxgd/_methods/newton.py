"""Trust-region Newton, for problems small enough to form the Hessian at every step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._objective.curvature import Eigen, decompose
from jaxgd._objective.landscape import Landscape

_TRIES = 50


class NewtonState(NamedTuple):
    eigen: Eigen
    radius: jax.Array  # zero: start afresh


class _Trial(NamedTuple):
    tries: jax.Array
    radius: jax.Array
    step: jax.Array
    accepted: jax.Array


def newton() -> optax.GradientTransformationExtraArgs:
    def init(x: Any) -> NewtonState:
        return NewtonState(Eigen.unknown(x), jnp.zeros((), x.dtype))

    return optax.GradientTransformationExtraArgs(init, _update)  # type: ignore[arg-type]


def _update(
    gradient: jax.Array, state: NewtonState, x: jax.Array, value: jax.Array, landscape: Landscape
) -> tuple[jax.Array, NewtonState]:
    region, eps = landscape.region(x, gradient), landscape.eps
    afresh = state.radius == 0
    eigen = decompose(landscape, x, value, region, state.eigen, afresh)
    scale, basis, curvatures, _ = eigen
    axes = jnp.where(region.free, scale, 0)[:, None] * basis
    slopes, rounding = region.slope @ axes, eigen.rounding(eps)
    redundant = eigen.redundant(slopes, value, eps)
    slopes, curvatures = jnp.where(redundant, 0, slopes), jnp.where(redundant, 1, curvatures)

    def attempt(trial: _Trial) -> _Trial:
        moves = _within_radius(slopes, curvatures, trial.radius, rounding)
        step, length = axes @ moves, jnp.linalg.norm(moves)
        point = jnp.clip(x + step, region.lower, region.upper)
        if landscape.limits.is_box:
            moves = jnp.where((point == x + step).all(), moves, ((point - x) / scale) @ basis)
        predicted = -moves @ (slopes + curvatures * moves / 2)
        new_value, new_gradient = landscape.value_and_gradient(point)
        # Where rounding hides the change in the loss, the gradients still show it.
        by_gradients = -(point - x) @ (region.slope + (new_gradient - gradient) / 2)
        as_predicted = jnp.abs(by_gradients - predicted) <= 0.1 * predicted
        hidden = jnp.abs(new_value - value) <= jnp.where(as_predicted, 1e-5, 8 * eps) * jnp.abs(
            value
        )
        quality = jnp.where(hidden, by_gradients, value - new_value) / predicted
        usable = (predicted > 0) & jnp.isfinite(new_value) & jnp.isfinite(new_gradient).all()
        accepted = usable & (quality > 0.1)
        radius = jnp.where(quality > 0.75, jnp.maximum(trial.radius, 2 * length), trial.radius)
        radius = jnp.where(accepted & (quality > 0.25), radius, length / 4)
        tries = jnp.where((point == x).all(), _TRIES, trial.tries + 1)
        return _Trial(tries, radius, step, accepted)

    first_radius = jnp.linalg.norm(slopes)
    first_radius = jnp.where(first_radius > 0, first_radius, jnp.sqrt(jnp.abs(value)) + eps)
    radius = jnp.where(afresh, first_radius, state.radius)
    trial = jax.lax.while_loop(
        lambda trial: ~trial.accepted & (trial.tries < _TRIES),
        attempt,
        _Trial(jnp.int32(0), radius, jnp.zeros_like(x), jnp.array(False)),
    )
    step, radius = (jnp.where(trial.accepted, part, 0) for part in (trial.step, trial.radius))
    return step, NewtonState(eigen, radius)


def _within_radius(
    slopes: jax.Array, curvatures: jax.Array, radius: jax.Array, rounding: jax.Array
) -> jax.Array:
    """The damped Newton step within `radius`, in the Hessian's eigenbasis.

    Negative curvatures count by their size. Following them to the edge of the region, as the exact
    solution does, more often leaves the basin that the user started in.
    """
    lowest = jnp.argmin(curvatures)
    bends = jnp.abs(curvatures)

    def moves(damping: jax.Array) -> jax.Array:
        return jnp.where(slopes == 0, 0, -slopes / (bends + damping))

    def refine(_: int, damping: jax.Array) -> jax.Array:
        # Newton's method on 1 / length, which is nearly linear in the damping and never overshoots.
        squares = (moves(damping) / radius) ** 2
        length = jnp.sqrt(squares.sum())
        rate = jnp.where(squares > 0, squares / (bends + damping), 0).sum()
        return jnp.where(length > 1, damping + (length - 1) * length**2 / rate, damping)

    least = jnp.maximum(jnp.abs(slopes) / radius - bends, 0).max()
    step = moves(jax.lax.fori_loop(0, 6, refine, least))
    # At a saddle the gradient says nothing of the way down, but the curvature does.
    spare = jnp.sqrt(jnp.maximum(radius**2 - step @ step, 0))
    at_saddle = (curvatures[lowest] < -1e3 * rounding) & (step[lowest] == 0)
    return step + jnp.where(at_saddle & (jnp.arange(len(step)) == lowest), spare, 0)

"""Preconditioned L-BFGS, for problems too large to form the Hessian at every step.

Unlike optax's, it starts each update from a measured preconditioner, which is what makes it
indifferent to the units of each parameter, and it keeps to bounds.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._objective.curvature import Preconditioner, precondition
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Region
from jaxgd._trees import select

_MEMORY, _TRIES = 10, 40


class QuasiNewtonState(NamedTuple):
    age: jax.Array  # steps since the last fresh start
    pairs: jax.Array
    failures: jax.Array
    steps: jax.Array
    changes: jax.Array
    preconditioner: Preconditioner
    # The line search's last evaluation, which spares the loop its own. `evaluated`: it is current.
    value: jax.Array
    gradient: jax.Array
    evaluated: jax.Array


class _Search(NamedTuple):
    tries: jax.Array
    length: jax.Array
    too_short: jax.Array
    too_long: jax.Array
    best: tuple[jax.Array, jax.Array, jax.Array]  # length, value, gradient


def quasi_newton(dense: bool) -> optax.GradientTransformationExtraArgs:
    def init(x: Any) -> QuasiNewtonState:
        zero, memory = jnp.int32(0), jnp.zeros((_MEMORY, len(x)), x.dtype)
        inverse = jnp.zeros((len(x), len(x)), x.dtype) if dense else None
        evaluation = (jnp.zeros((), x.dtype), jnp.zeros_like(x), jnp.array(False))
        return QuasiNewtonState(
            zero, zero, zero, memory, memory, Preconditioner(x, inverse), *evaluation
        )

    return optax.GradientTransformationExtraArgs(init, _update)  # type: ignore[arg-type]


def _update(
    gradient: jax.Array,
    state: QuasiNewtonState,
    x: jax.Array,
    value: jax.Array,
    landscape: Landscape,
) -> tuple[jax.Array, QuasiNewtonState]:
    region, count = landscape.region(x, gradient), state.age
    trying = state.failures < 2
    dense = state.preconditioner.inverse is not None
    # Curvature changes most at first. A dense model is cheap beside a pass over the data.
    due = (count & (count - 1) == 0) & (dense | (count == 0) | (count >= 16))
    measure = lambda: precondition(landscape, x, value, region.slope, region.free)
    preconditioner = jax.lax.cond(trying & due, measure, lambda: state.preconditioner)
    pairs = jnp.where((count == 0) | (due & dense & (count <= 4)), 0, state.pairs)
    state = state._replace(preconditioner=preconditioner, pairs=pairs)

    direction = _direction(state, region)
    outwards = ((x <= region.lower) & (direction < 0)) | ((x >= region.upper) & (direction > 0))
    direction = jnp.where(outwards, 0, direction)
    length, new_value, new_gradient = _line_search(
        landscape, x, value, gradient, region, direction, trying
    )

    moved = length > 0
    step = jnp.where(moved, length * direction, 0)
    taken, change = jnp.clip(x + step, region.lower, region.upper) - x, new_gradient - gradient
    slot = pairs % _MEMORY
    return step, QuasiNewtonState(
        age=jnp.where(moved, count + 1, 0),
        pairs=pairs + 1,
        failures=jnp.where(moved, 0, jnp.minimum(state.failures + 1, 2)),
        steps=state.steps.at[slot].set(taken),
        changes=state.changes.at[slot].set(change),
        preconditioner=preconditioner,
        value=new_value,
        gradient=new_gradient,
        evaluated=jnp.array(True),
    )


def _direction(state: QuasiNewtonState, region: Region) -> jax.Array:
    """The two-loop recursion, over the parameters that are not pinned."""
    stored = jnp.minimum(state.pairs, _MEMORY)
    keep = lambda vector: jnp.where(region.free, vector, 0)

    def pair(age: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        slot = (state.pairs - 1 - age) % _MEMORY
        step, change = keep(state.steps[slot]), keep(state.changes[slot])
        bend = step @ change
        return step, change, jnp.where((bend > 0) & jnp.isfinite(1 / bend), 1 / bend, 0)

    def backwards(age: jax.Array, carry: Any) -> Any:
        (vector, weights), (step, change, inverse_bend) = carry, pair(age)
        weight = inverse_bend * (step @ vector)
        return vector - weight * change, weights.at[age].set(weight)

    def forwards(number: jax.Array, vector: jax.Array) -> jax.Array:
        age = stored - 1 - number
        step, change, inverse_bend = pair(age)
        return vector + (weights[age] - inverse_bend * (change @ vector)) * step

    weights = jnp.zeros(_MEMORY, region.slope.dtype)
    vector, weights = jax.lax.fori_loop(0, stored, backwards, (region.slope, weights))
    _, change, inverse_bend = pair(0)
    size = 1 / (inverse_bend * (change @ state.preconditioner.solve(change)))
    size = jnp.where((stored > 0) & jnp.isfinite(size), size, 1)
    return -jax.lax.fori_loop(0, stored, forwards, size * keep(state.preconditioner.solve(vector)))


def _line_search(
    landscape: Landscape,
    x: jax.Array,
    value: jax.Array,
    gradient: jax.Array,
    region: Region,
    direction: jax.Array,
    trying: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A length that meets the weak Wolfe conditions, else the best found, else zero."""

    def attempt(search: _Search) -> _Search:
        length = search.length
        point = jnp.clip(x + length * direction, region.lower, region.upper)
        new_value, new_gradient = landscape.value_and_gradient(point)
        before = (point - x) @ region.slope
        after = before + (point - x) @ (new_gradient - gradient)
        # Where rounding hides the change in the loss, the gradients still show it.
        hidden = jnp.abs(new_value - value) <= 256 * landscape.eps * jnp.abs(value)
        rise = jnp.where(hidden, (before + after) / 2, new_value - value)
        lower = (before < 0) & (rise <= 1e-4 * before) & jnp.isfinite(rise + after)
        clipped = (point != x + length * direction).any() if landscape.limits.is_box else False
        done = (lower & ((after >= 0.9 * before) | clipped)) | (point == x).all()

        too_short = jnp.where(lower, length, search.too_short)
        too_long = jnp.where(lower, search.too_long, length)
        parabola = jnp.nan_to_num(-before / (2 * (rise - before)))
        shorter = length * jnp.clip(parabola, 0.05, 0.5)
        longer = jnp.where(jnp.isinf(too_long), 4 * length, (too_short + too_long) / 2)
        return _Search(
            jnp.where(done, _TRIES, search.tries + 1),
            jnp.where(too_short > 0, longer, shorter),
            too_short,
            too_long,
            select(lower, (length, new_value, new_gradient), search.best),
        )

    zero = jnp.zeros((), x.dtype)
    tries = jnp.where(trying, 0, _TRIES).astype(jnp.int32)
    start = _Search(tries, zero + 1, zero, zero + jnp.inf, (zero, value, gradient))
    return jax.lax.while_loop(lambda search: search.tries < _TRIES, attempt, start).best

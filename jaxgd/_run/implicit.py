"""Derivatives of a fit, by the implicit function theorem rather than through its steps."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._loop.state import Problem, State, Status
from jaxgd._objective.curvature import equilibrated_eigen, precondition
from jaxgd._objective.landscape import Landscape
from jaxgd._run.finish import Outcome, run_whole
from jaxgd._staging.cache import compiled
from jaxgd._trees import Tree, total

_DENSE_AT_MOST = 512


@compiled
def run_differentiably(problem: Problem, state: State, end: jax.Array) -> tuple[State, Outcome]:
    return _run(problem, state, end)


_run = jax.custom_jvp(run_whole)


@_run.defjvp
def _derivative(primals: Any, tangents: Any) -> tuple[Tree, Tree]:
    (problem, _, _), (change, _, _) = primals, tangents
    if problem.limits.prox is not None:
        raise NotImplementedError(
            "A fit with project= or prox= cannot be differentiated. Bounds, l1 and positive can."
        )
    state, outcome = _run(*primals)

    def landscape_of(problem: Problem) -> Landscape:
        return Landscape(
            problem.loss(state).with_trusted_gradient(), problem.limits, outcome.params
        )

    landscape = landscape_of(problem)
    x = landscape.flatten(outcome.params)
    value, gradient = landscape.value_and_gradient(x)
    here = landscape.region(x, gradient)

    def stationarity(problem: Problem, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The slope, which stays zero along free parameters, and where the pinned ones sit."""
        moved = landscape_of(problem)
        region = moved.region(x, moved.value_and_gradient(x)[1])
        return region.slope, jnp.where(x <= here.lower, region.lower, region.upper)

    with landscape.full_precision():
        bound_move = jax.jvp(lambda problem: stationarity(problem, x)[1], (problem,), (change,))[1]
        move = jnp.where(here.free, 0, bound_move)
        push = jax.jvp(stationarity, (problem, x), (change, move))[1][0]
        move += _solve(landscape, x, value, here.free, jnp.where(here.free, -push, 0))
    # The theorem says nothing about a point that is not a minimum.
    moves = landscape.unflatten(move * jnp.where(outcome.status == Status.CONVERGED, 1, jnp.nan))
    measure = lambda problem, params: problem.measure(state, params)
    loss_change = jax.jvp(measure, (problem, outcome.params), (change, moves))[1]

    undefined = jnp.nan * total([move])

    def no_derivative(leaf: jax.Array) -> Any:
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            return jnp.broadcast_to(undefined, leaf.shape).astype(leaf.dtype)
        return np.zeros(leaf.shape, jax.float0)

    of_state, of_outcome = jax.tree.map(no_derivative, (state, outcome))
    return (state, outcome), (of_state, of_outcome._replace(params=moves, loss=loss_change))


def _solve(
    landscape: Landscape, x: jax.Array, value: jax.Array, free: jax.Array, push: jax.Array
) -> jax.Array:
    """The Hessian's inverse times `push`; NaN where that does not exist."""
    if landscape.size <= _DENSE_AT_MOST:
        scale, basis, curvatures, _ = equilibrated_eigen(landscape, x, free)
        unique = curvatures[-1] > 8 * landscape.eps * curvatures[0]
        inverse = jnp.where(unique, (basis / curvatures) @ basis.T, jnp.nan)
        return scale * (inverse @ (scale * push))

    scale = jnp.where(free, precondition(landscape, x, value, jnp.zeros_like(x), free).scale, 0)
    times = lambda v: scale * landscape.hessian_times(x, scale * v) + jnp.where(free, 0, v)

    def solve(times: Any, vector: jax.Array) -> jax.Array:
        answer, _ = jax.scipy.sparse.linalg.cg(times, vector, tol=landscape.eps**0.75, maxiter=5000)
        error = jnp.linalg.norm(times(answer) - vector)
        return jnp.where(error <= landscape.eps**0.5 * jnp.linalg.norm(vector), answer, jnp.nan)

    return scale * jax.lax.custom_linear_solve(times, scale * push, solve, symmetric=True)

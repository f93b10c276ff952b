"""Derivatives of a fit, by the implicit function theorem rather than through its steps."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Array, Scalar
from jaxgd._loop.problem import Problem
from jaxgd._loop.state import Point, State
from jaxgd._objective import kinks
from jaxgd._objective.curvature import equilibrated_eigen
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.preconditioner import precondition
from jaxgd._result.record import Outcome
from jaxgd._run.driver import run_whole
from jaxgd._staging.cache import compiled
from jaxgd._status import Status
from jaxgd._trees import Tree, total

_DENSE_AT_MOST = 512


@compiled
def run_differentiably(problem: Problem, state: State, end: Scalar) -> tuple[State, Outcome]:
    return _run(problem, state, end)


_run = jax.custom_jvp(run_whole)


@_run.defjvp
def _derivative(primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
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

    def stationarity(problem: Problem, x: Array) -> tuple[Array, Array]:
        """The slope, which stays zero along free parameters, and where the pinned ones sit."""
        moved = landscape_of(problem)
        region = moved.region(x, moved.value_and_gradient(x)[1])
        return region.slope, jnp.where(x <= here.lower, region.lower, region.upper)

    with landscape.full_precision():
        bound_move = jax.jvp(lambda problem: stationarity(problem, x)[1], (problem,), (change,))[1]
        move = jnp.where(here.free, 0, bound_move)
        push = jax.jvp(stationarity, (problem, x), (change, move))[1][0]
        move += _solve(landscape, x, value, here.free, jnp.where(here.free, -push, 0))
        start = landscape.flatten(state.origin.params)
        is_smooth = kinks.is_smooth_at(landscape, x, here.free, start)
    # The theorem says nothing about a point that is not a minimum, or that is on a kink.
    applies = (outcome.status == Status.CONVERGED) & is_smooth
    moves = landscape.unflatten(move * jnp.where(applies, 1, jnp.nan))
    measure = lambda problem, params: problem.measure(state, Point(params, outcome.model))
    loss_change = jax.jvp(measure, (problem, outcome.params), (change, moves))[1]

    undefined = jnp.nan * total([move])

    def no_derivative(leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            return jnp.broadcast_to(undefined, leaf.shape).astype(leaf.dtype)
        return np.zeros(leaf.shape, jax.float0)

    of_state, of_outcome = jax.tree.map(no_derivative, (state, outcome))
    return (state, outcome), (of_state, of_outcome._replace(params=moves, loss=loss_change))


def _solve(landscape: Landscape, x: Array, value: Array, free: Array, push: Array) -> Array:
    """The Hessian's inverse times `push`; NaN where that does not exist."""
    if landscape.size <= _DENSE_AT_MOST:
        scale, basis, curvatures, _ = equilibrated_eigen(landscape, x, free)
        unique = curvatures[-1] > 8 * landscape.eps * curvatures[0]
        inverse = jnp.where(unique, (basis / curvatures) @ basis.T, jnp.nan)
        return scale * (inverse @ (scale * push))

    scale = jnp.where(free, precondition(landscape, x, value, jnp.zeros_like(x), free).scale, 0)
    times = lambda v: scale * landscape.hessian_times(x, scale * v) + jnp.where(free, 0, v)

    def solve(times: Callable[[Array], Array], vector: Array) -> Array:
        answer, _ = jax.scipy.sparse.linalg.cg(times, vector, tol=landscape.eps**0.75, maxiter=5000)
        error = jnp.linalg.norm(times(answer) - vector)
        return jnp.where(error <= landscape.eps**0.5 * jnp.linalg.norm(vector), answer, jnp.nan)

    return scale * jax.lax.custom_linear_solve(times, scale * push, solve, symmetric=True)

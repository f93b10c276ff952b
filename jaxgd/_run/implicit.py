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
from jaxgd._objective.feasible_set import FeasibleSet
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.preconditioner import precondition
from jaxgd._objective.reduced import ReducedLandscape
from jaxgd._result.record import Outcome
from jaxgd._run.driver import run_whole
from jaxgd._staging.cache import compiled
from jaxgd._status import Status
from jaxgd._trees import Tree, total

_DENSE_AT_MOST = 512

# How a function of the landscape and the point changes with the problem, and with a move.
Response = Callable[[Callable[[Landscape, Array], Array], Array], Array]


@compiled
def run_differentiably(problem: Problem, state: State, end: Scalar) -> tuple[State, Outcome]:
    return _run(problem, state, end)


_run = jax.custom_jvp(run_whole)


@_run.defjvp
def _derivative(primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
    (problem, _, _), (change, _, _) = primals, tangents
    if problem.limits.prox is not None:
        raise NotImplementedError(
            "A fit with project= or prox= cannot be differentiated. One with any other constraint"
            " can: use bounds, l1, simplex, equality or inequality."
        )
    state, outcome = _run(*primals)

    def landscape_of(problem: Problem) -> Landscape:
        return Landscape(
            problem.loss(state).with_trusted_gradient(), problem.limits, outcome.params
        )

    landscape = landscape_of(problem)
    x = landscape.flatten(outcome.params)

    def response(function: Callable[[Landscape, Array], Array], move: Array) -> Array:
        changed = lambda problem, x: function(landscape_of(problem), x)
        return jax.jvp(changed, (problem, x), (change, move))[1]

    with landscape.full_precision():
        follow = _move_on_constraints if problem.limits.couples else _move_within_bounds
        move = follow(landscape, x, response)
        is_smooth = kinks.is_smooth_at(landscape, x, landscape.flatten(state.origin.params))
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


def _move_within_bounds(landscape: Landscape, x: Array, response: Response) -> Array:
    """The slope stays zero along free parameters, and the pinned ones follow their bounds."""
    value, gradient = landscape.value_and_gradient(x)
    here = landscape.region(x, gradient)
    region = lambda moved, x: moved.region(x, moved.value_and_gradient(x)[1])

    def reached(moved: Landscape, x: Array) -> Array:
        there = region(moved, x)
        return jnp.where(x <= here.lower, there.lower, there.upper)

    move = jnp.where(here.free, 0, response(reached, jnp.zeros_like(x)))
    push = response(lambda moved, x: region(moved, x).slope, move)
    return move + _solve(landscape, x, value, here.free, jnp.where(here.free, -push, 0))


def _move_on_constraints(landscape: Landscape, x: Array, response: Response) -> Array:
    """The KKT system by the null-space method: across the active constraints, then along them."""
    reduced = ReducedLandscape(landscape, x)
    lagrangian, face, scale = reduced.lagrangian, reduced.face, reduced.lagrangian.scale

    def reached(moved: Landscape, x: Array) -> Array:
        within = FeasibleSet(moved)
        return jnp.where(x <= within.lower, within.lower, within.upper)

    def slope(moved: Landscape, x: Array) -> Array:
        jacobian = FeasibleSet(moved).at(x).jacobian
        return moved.value_and_gradient(x)[1] - lagrangian.multipliers @ jacobian

    move = jnp.where(face.free, 0, response(reached, jnp.zeros_like(x)))
    move = scale * face.polyhedron.rebalanced(face.free, move / scale)
    drift = response(lambda moved, x: FeasibleSet(moved).at(x).values, move)
    move -= scale * face.across(drift / lagrangian.lengths)
    push = face.along(scale * response(slope, move)) / scale
    return move + _solve(reduced, x, landscape.value(x), face.free, -push)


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

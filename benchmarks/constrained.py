"""Constrained fits with nothing tuned, beside SciPy's SLSQP over jitted exact derivatives."""

import collections
import statistics
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxgd
from benchmarks.problems import hock_schittkowski as hs

_SAME = 1e-5  # of the least value, and of a constraint's terms
_NEARBY = 1e-2  # of each parameter's size, or of one


def _as_vector(function):
    return function and (lambda x: jnp.ravel(jnp.array(function(*x))))


def jaxgd_solver(problem):
    constraints = jaxgd.Constraints(
        equality=_as_vector(problem.equality),
        inequality=_as_vector(problem.inequality),
        lower=np.array(problem.lower),
        upper=np.array(problem.upper),
    )

    def solve(start):
        with warnings.catch_warnings(action="ignore"):  # every failure is counted instead
            found = jaxgd.minimize(lambda x: problem.loss(*x), start, constraints=constraints)
        return np.asarray(found.params), found.converged

    return solve


def slsqp_solver(problem):
    both = jax.jit(jax.value_and_grad(lambda x: problem.loss(*x)))
    kinds = {"eq": _as_vector(problem.equality), "ineq": _as_vector(problem.inequality)}
    constraints = [
        {"type": kind, "fun": jax.jit(function), "jac": jax.jit(jax.jacobian(function))}
        for kind, function in kinds.items()
        if function
    ]

    def solve(start, reach=np.inf):
        lower = np.maximum(problem.lower, start - reach)
        bounds = scipy.optimize.Bounds(lower, np.minimum(problem.upper, start + reach))
        found = scipy.optimize.minimize(
            lambda x: tuple(map(np.array, both(x))),
            start,
            jac=True,
            method="SLSQP",
            bounds=bounds,
            constraints=constraints,
            options={"ftol": 1e-10, "maxiter": 1000},
        )
        return found.x, found.success

    return solve


def is_feasible(problem, x):
    equalities, inequalities = (
        np.ravel(function(*x)) if function else np.zeros(1)
        for function in (problem.equality, problem.inequality)
    )
    return max(*abs(equalities), *-inequalities) <= _SAME * max(1, *abs(x))


def is_solved(problem, x):
    excess = float(problem.loss(*x)) - problem.least
    return is_feasible(problem, x) and abs(excess) <= _SAME * max(1, abs(problem.least))


def is_local_minimum(problem, x):
    """No search from a point nearby, kept nearby, finds a clearly lower feasible one."""
    solve, rng, reach = slsqp_solver(problem), np.random.default_rng(0), _NEARBY * (1 + abs(x))
    value = float(problem.loss(*x))
    for _ in range(8):
        start = np.clip(x + reach * rng.uniform(-1, 1, len(x)), problem.lower, problem.upper)
        found = solve(start, 2 * reach)[0]
        if is_feasible(problem, found) and problem.loss(*found) < value - _SAME * (1 + abs(value)):
            return False
    return is_feasible(problem, x)


def _row(name, numbers, solver):
    counts, firsts, repeats, missed = collections.Counter(), [], [], []
    for number in numbers:
        problem = hs.PROBLEMS[number]
        solve, start = solver(problem), np.array(problem.start, float)
        for seconds in (firsts, repeats):
            began = time.perf_counter()
            point, claimed = solve(start)
            seconds.append(time.perf_counter() - began)
        solved = is_solved(problem, point)
        counts["solved"] += bool(solved)
        counts["solved and said so"] += bool(solved and claimed)
        is_minimum = solved or (claimed and is_local_minimum(problem, point))
        counts["another minimum"] += bool(is_minimum and not solved)
        counts["false"] += bool(claimed and not is_minimum)
        if not solved:
            missed.append(str(number))
    times = {"first (s)": statistics.median(firsts), "repeat (s)": statistics.median(repeats)}
    return {"solver": name, "fits": len(numbers), **counts, **times, "missed": " ".join(missed)}


def constrained(scale):
    with jax.enable_x64(True):
        for problems, numbers in {"tuning": hs.TUNING, "held out": hs.HELD_OUT}.items():
            for name, solver in {"jaxgd": jaxgd_solver, "SciPy SLSQP": slsqp_solver}.items():
                yield {"problems": problems} | _row(name, numbers[::scale], solver)

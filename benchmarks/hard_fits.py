"""Least squares, and fits whose Hessian is dear, against SciPy and Optimistix."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxgd
from benchmarks import first_calls, rivals
from benchmarks.answers import tally
from benchmarks.problems import curves, mgh, nist
from benchmarks.timing import race


def _jaxgd(residuals):
    def solve(start):
        result = jaxgd.minimize(jaxgd.least_squares(residuals), start)
        return np.asarray(result.params), result.converged

    return solve


def _scipy(**options):
    def solver(residuals):
        value, jacobian = (_on_host(jax.jit(f)) for f in (residuals, jax.jacfwd(residuals)))

        def solve(start):
            try:
                found = scipy.optimize.least_squares(value, start, jacobian, **options)
            except ValueError:  # on meeting NaN
                return start, False
            return found.x, found.success

        return solve

    return solver


def _on_host(function, *data):
    return lambda p: np.asarray(function(p, *data))


def _optimistix(residuals):
    import optimistix

    fit, success = rivals.optimistix_fit(residuals), optimistix.RESULTS.successful
    return lambda start: (np.asarray((found := fit(start)).value), bool(found.result == success))


def curve_fits(scale):
    """The rivals have exact Jacobians."""
    solvers = {
        "jaxgd": _jaxgd,
        "SciPy least_squares": _scipy(),
        "the same, tolerances 1e-15": _scipy(ftol=1e-15, xtol=1e-15, gtol=1e-15, max_nfev=10_000),
        "the same, MINPACK": _scipy(method="lm"),
        "Optimistix Levenberg-Marquardt": _optimistix,
    }
    with jax.enable_x64(True):
        sets = {
            "NIST, tuned": list(map(nist.nonlinear, nist.MODELS)),
            "Moré, Garbow and Hillstrom, tuned": list(mgh.FUNCTIONS.values())[:19],
            "curves from far starts, held out": [curves.from_far(c, 10) for c in curves.CURVES],
        }
        for label, problems in sets.items():
            for name, solver in solvers.items():
                counts = collections.Counter()
                try:
                    for problem in problems[::scale]:
                        solve = solver(problem.residuals)
                        for start in problem.starts:
                            tally(counts, problem, *solve(start))
                except ModuleNotFoundError as error:
                    counts = {"note": f"skipped: {error.name} is not installed"}
                yield {"problems": label, "method": name, **counts}
                jax.clear_caches()


def _curve_race(name, rows):
    model, true, (t, y) = curves.simulated(name, rows, np.random.default_rng(0))
    start = true * np.resize([1.2, 0.9], len(true))
    residuals = jax.jit(lambda p, t, y: model(jnp, p, t) - y)
    data, loss = jax.device_put((t, y)), jaxgd.least_squares(residuals)
    exact = _on_host(residuals, *data), start, _on_host(jax.jit(jax.jacfwd(residuals)), *data)
    by_scipy = lambda *args, **options: scipy.optimize.least_squares(*args, **options).cost / rows
    default = "SciPy least_squares, defaults"
    against = {
        default: lambda: by_scipy(lambda p: model(np, p, t) - y, start),
        "the same, jitted Jacobian, best method": [
            lambda method=method: by_scipy(*exact, method=method) for method in ("trf", "lm")
        ],
        "Optimistix Levenberg-Marquardt": rivals.levenberg_marquardt(residuals, start, data),
    }
    ours = lambda: first_calls.converged_loss(jaxgd.minimize(loss, start, data))
    return race(f"{name}, {rows:,} rows", ours, against, dict.fromkeys(against, 2), rtol=1e-6)


def least_squares_speed(scale):
    with jax.enable_x64(True):
        for rows in (10_000, 100_000, 1_000_000 // scale):
            for name in ("Gompertz", "damped wave", "two peaks"):
                yield from _curve_race(name, rows)


def dear_hessians(scale):
    """The first call in a fresh process, and then a repeat."""
    for work, make in list(first_calls.DEAR.items())[::scale]:
        yield first_calls.compared(work, 3) | {"call": "first"}
        with jax.enable_x64(True):
            ours, rival = first_calls.against_l_bfgs_b(make)
            target = {rivals.L_BFGS_B: first_calls.DEAR_TARGET}
            for row in race(work, ours, {rivals.L_BFGS_B: rival}, target, rtol=1e-6):
                yield row | {"call": "repeat"}

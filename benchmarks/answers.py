"""Whether, and how soon, the automatic methods reach the answer."""

import collections
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, SGDClassifier, SGDRegressor
from sklearn.metrics import log_loss, mean_squared_error

import jaxgd
from benchmarks import by_hand
from benchmarks.problems import known_kinds, mgh, nist, training
from benchmarks.problems.judge import can_descend, rescaled_fit
from benchmarks.speed import shape
from benchmarks.timing import race, timed
from jaxgd.estimators import GDClassifier, GDRegressor

warnings.simplefilter("ignore")  # every failure is counted instead


def _scipy(method):
    def solver(loss):
        both = jax.jit(jax.value_and_grad(loss))
        hessian = {"hess": jax.jit(jax.hessian(loss))} if method == "trust-exact" else {}

        def solve(start):
            try:
                found = scipy.optimize.minimize(both, start, jac=True, method=method, **hessian)
            except ValueError:  # trust-exact on meeting NaN
                return start, False
            return found.x, found.success

        return solve

    return solver


def _optimistix(loss):
    import optimistix

    method, function = optimistix.BFGS(1e-8, 1e-8), lambda x, _: loss(x)

    def solve(start):
        found = optimistix.minimise(
            function, method, jnp.asarray(start), max_steps=10_000, throw=False
        )
        return np.asarray(found.value), bool(found.result == optimistix.RESULTS.successful)

    return solve


def _jaxgd(loss):
    return lambda start: (
        np.asarray((found := jaxgd.minimize(loss, start)).params),
        found.converged,
    )


def tally(counts, problem, point, claimed):
    solved = problem.is_solved(point)
    counts.update({"fits": 1, "solved": int(solved), "solved and said so": int(solved and claimed)})
    counts["false"] += bool(claimed and not solved and can_descend(problem.residuals, point))


def nist_peers(scale):
    solvers = {"jaxgd": _jaxgd, "Optimistix BFGS, tolerances 1e-8": _optimistix}
    solvers |= {f"SciPy {method}": _scipy(method) for method in ("BFGS", "trust-exact", "L-BFGS-B")}
    problems = list(map(nist.nonlinear, nist.MODELS))[::scale]
    for name, solver in solvers.items():
        counts = collections.Counter()
        try:
            with jax.enable_x64(True):
                for problem in problems:
                    solve = solver(problem.loss)
                    for start in problem.starts:
                        tally(counts, problem, *solve(start))
        except ModuleNotFoundError as error:
            counts = {"note": f"skipped: {error.name} is not installed"}
        yield {"method": name, **counts}
        jax.clear_caches()


def other_problems(scale):
    """Each as given, and rescaled by 1e6 and by 1e-6."""
    for name, problems in {
        "NIST linear": lambda: map(nist.linear, nist.LINEAR),
        "Moré, Garbow and Hillstrom": mgh.FUNCTIONS.values,
        "tutorial regressions": lambda: map(nist.tutorial, ("data.txt", "ex1data2.txt")),
    }.items():
        counts = collections.Counter()
        with jax.enable_x64(True):
            for problem in list(problems())[::scale]:
                for start in problem.starts:
                    for factor in (1, 1e6, 1e-6):
                        point, result = rescaled_fit(problem.residuals, start, factor)
                        tally(counts, problem, point, result.converged)
        yield {"problems": name, **counts}
        jax.clear_caches()


def verdicts(scale):
    """Forty draws of each kind, over sizes, derivative rules, precisions and methods."""
    rng = np.random.default_rng(0)
    for kind in known_kinds.KINDS:
        counts = collections.Counter()
        for seed in range(40 // scale):
            size, rule = int(rng.choice(known_kinds.SIZES)), rng.choice(known_kinds.RULES)
            with jax.enable_x64(seed % 2 == 0):
                claimed, is_minimum = known_kinds.trial(kind, size, rule, seed, seed % 4 < 2)
            counts.update({"runs": 1, "ended at a minimum": int(is_minimum)})
            counts["false no"] += bool(is_minimum and not claimed)
            counts["false claims"] += bool(claimed and not is_minimum)
        yield {"kind": kind, **counts}
        jax.clear_caches()


def untuned_mini_batches(scale):
    for name in list(training.TASKS)[::scale]:
        task = training.TASKS[name]()
        first, best = (
            float(task.loss(task.params, *task.data).mean()),
            float(training.best_of_adam(task)),
        )
        runs = (
            lambda task=task: task.fit().loss,
            lambda task=task: task.fit(optimizer=optax.adam(1e-3)).loss,
        )
        (row,) = race(name, runs[0], {"Adam": runs[1]})
        loss = timed(runs[0])[1]
        yield {
            "problem": name,
            "jaxgd's loss": loss,
            "best Adam's": best,
            "share of the reduction": (first - loss) / (first - best),
            "time ÷ one Adam run": 1 / row["ratio"],
        }


def to_the_optimum(scale):
    """Rivals are told the optimum, and stop as soon as they are within 1e-6 of it."""
    rng, rows = np.random.default_rng(0), 1_000_000 // scale
    x = rng.standard_normal((rows, 100)) + rng.standard_normal((rows, 1))
    y = 1.0 * (x @ rng.normal(0, 0.1, 100) + rng.logistic(size=rows) > 0)
    x *= np.geomspace(0.2, 5, 100)
    evaluate = lambda v, **options: by_hand.logistic(np, {"w": v[1:], "b": v[0]}, x, y, **options)
    of_model = lambda model: evaluate(np.r_[model.intercept_, model.coef_[0]], value_only=True)
    newton = lambda: of_model(
        LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-7).fit(x, y)
    )
    goal, iterations = newton() + 1e-6, []

    def by_scipy():
        def both(v):
            value, gradient = evaluate(v)
            return value, np.r_[gradient["b"], gradient["w"]]

        def watch(intermediate_result):
            if intermediate_result.fun <= goal:
                raise StopIteration

        found = scipy.optimize.minimize(
            both, np.zeros(101), jac=True, method="L-BFGS-B", callback=watch, tol=0
        )
        iterations.append(found.nit)
        return found.fun

    def ours():
        with jax.enable_x64(True):
            return jaxgd.minimize(
                jaxgd.per_example(training.logistic), {"w": np.zeros(100), "b": 0}, (x, y)
            ).loss

    against = {
        "SciPy L-BFGS-B, by hand": by_scipy,
        "scikit-learn lbfgs": lambda: of_model(
            LogisticRegression(alpha=0, tol=0, max_iter=iterations[0]).fit(x, y)
        ),
        "scikit-learn newton-cholesky": newton,
    }
    yield from race(
        f"logistic, {shape(rows, 100)}, float64",
        ours,
        against,
        dict.fromkeys(list(against)[:2], 2),
        rounds=3,
        rtol=3e-6,
    )


def estimators(scale):
    """On standardised columns, without which scikit-learn's SGD diverges."""
    rng, rows = np.random.default_rng(0), 1_000_000 // scale
    x = rng.standard_normal((rows, 100))
    z = x @ rng.normal(0, 0.1, 100) + rng.logistic(size=rows)
    for kind, rival, y, score in (
        (
            GDRegressor,
            SGDRegressor(penalty=None, random_state=0),
            z,
            lambda m, y: mean_squared_error(y, x @ m.coef_ + m.intercept_),
        ),
        (
            GDClassifier,
            SGDClassifier("log_loss", penalty=None, random_state=0),
            z > 0,
            lambda m, y: log_loss(y, expit(x @ m.coef_[0] + m.intercept_)),
        ),
    ):
        for label, model in (("", kind()), ("epochs=2", kind(epochs=2))):
            ours, theirs = (lambda m=m, y=y: m.fit(x, y).n_features_in_ for m in (model, rival))
            (row,) = race(
                f"{kind.__name__}({label}), {shape(rows, 100)}",
                ours,
                {type(rival).__name__: theirs},
                {type(rival).__name__: 2},
                rounds=2,
            )
            yield row | {
                "jaxgd's loss": f"{score(model, y):.5f}",
                "rival's": f"{score(rival, y):.5f}",
            }

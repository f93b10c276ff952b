"""Standard errors: their digits on NIST's sets, and their time for one fit and for many."""

import statistics
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxgd
from benchmarks.problems import nist, pixels

warnings.simplefilter("ignore")  # every failure is counted instead


def _seconds(call):
    began = time.perf_counter()
    found = call()
    return time.perf_counter() - began, found


def _by_jaxgd(fit):
    loss = jaxgd.least_squares(lambda b, x, y: fit.model(b, x) - y)
    result = jaxgd.minimize(loss, fit.starts[1], (fit.x, fit.y))
    return jaxgd.uncertainty(loss, result, (fit.x, fit.y)).standard_errors


def _by_curve_fit(fit):
    """With the exact Jacobian and tight tolerances."""
    model, jacobian = jax.jit(fit.model), jax.jit(jax.jacfwd(fit.model))
    on_host = lambda function: lambda _, *b: np.asarray(function(np.array(b), fit.x))
    options = {"jac": on_host(jacobian), "ftol": 1e-15, "xtol": 1e-15, "maxfev": 10_000}
    found = scipy.optimize.curve_fit(on_host(model), None, fit.y, fit.starts[1], **options)
    return np.sqrt(np.diag(found[1]))


def _certified_digits(names):
    fits = [(nist.nonlinear(name), nist.deviations(name)) for name in names]
    for method, errors in {"jaxgd": _by_jaxgd, "SciPy curve_fit": _by_curve_fit}.items():
        digits = [-np.log10(abs(errors(fit) / certified - 1).max()) for fit, certified in fits]
        yield {
            "work": f"NIST's {len(fits)} nonlinear sets",
            "method": method,
            "with three digits": int(sum(count >= 3 for count in digits)),
            "fewest digits": round(float(min(digits)), 1),
            "median digits": round(float(statistics.median(digits)), 1),
        }


def _many_runs(count):
    model, start, t, curves, _ = pixels.pixels("decay", count)
    loss = jaxgd.least_squares(lambda p, t, y: model(p, t, jnp) - y)
    datasets = np.broadcast_to(t, curves.shape), curves
    results = jaxgd.sweep(loss, start, datasets=datasets)

    def ours():
        found = jaxgd.uncertainty(loss, results, datasets=datasets)
        return found.standard_errors, found.failed

    @jax.jit
    @jax.vmap
    def normal_equations(p, y):
        jacobian, errors = jax.jacfwd(model)(p, t, jnp), model(p, t, jnp) - y
        return jacobian.T @ jacobian * (len(t) - len(p)) / (errors @ errors)

    def by_hand():
        matrices = np.nan_to_num(normal_equations(results.params, curves))
        return np.sqrt(np.linalg.pinv(matrices, hermitian=True).diagonal(0, 1, 2)), None

    for method, call in {"jaxgd": ours, "vmapped normal equations, unchecked": by_hand}.items():
        (first, _), (repeat, (_, failed)) = _seconds(call), _seconds(call)
        row = {"work": f"{count:,} curves", "method": method, "first (s)": first}
        yield (
            row | {"repeat (s)": repeat} | ({} if failed is None else {"marked": int(failed.sum())})
        )


def _many_rows(rows, features=20):
    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    x, groups = rng.normal(size=(rows, features)), rng.integers(0, 1000, rows)
    y = (rng.logistic(size=rows) < x.sum(1) / 4).astype(float)
    loss = jaxgd.per_example(lambda w, x, y: jax.nn.softplus(x @ w) - y * (x @ w))
    result, model = jaxgd.minimize(loss, np.zeros(features), (x, y)), sm.Logit(y, x)
    point = np.asarray(result.params)

    def theirs():
        parts = model.score_obs(point), np.linalg.inv(model.hessian(point))
        return sm.stats.sandwich_covariance.cov_cluster(parts, groups)

    ours = lambda: jaxgd.uncertainty(loss, result, (x, y), clusters=groups).covariance
    for method, call in {"jaxgd": ours, "statsmodels": theirs}.items():
        times = {"first (s)": _seconds(call)[0], "repeat (s)": _seconds(call)[0]}
        yield {"work": f"clustered logit, {rows:,} x {features}", "method": method} | times


def uncertainty(scale):
    with jax.enable_x64(True):
        if nist.REFERENCE.is_dir():
            yield from _certified_digits(list(nist.MODELS)[::scale])
        yield from _many_runs(40_000 // scale)
        yield from _many_rows(1_000_000 // scale)

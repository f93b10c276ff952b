"""Absolute, pinball, hinge and Chebyshev fits, against the linear programme's loss."""

import statistics
import time
import warnings

import jax
import numpy as np
import scipy.optimize

from benchmarks.problems import kinked

warnings.simplefilter("ignore")  # every failure is counted instead

FIVE_DIGITS = 1e-5
_QUANTILES = {kinked.absolute: 0.5, kinked.pinball: kinked.TAU}
_GRADIENTS = {loss: jax.jit(jax.value_and_grad(loss)) for loss in kinked.LOSSES}


def _jaxgd(fit):
    result = fit.solve()
    return result.params, result.converged


def _bfgs(fit):
    """With columns scaled, from the least-squares fit, and restarted for as long as it gains."""
    units = abs(fit.x).max(0)
    data = jax.device_put((fit.x / units, fit.y))
    both = lambda w: tuple(map(np.asarray, _GRADIENTS[fit.loss](w, *data)))
    point, lowest = np.linalg.lstsq(fit.x / units, fit.y)[0], np.inf
    while True:
        found = scipy.optimize.minimize(both, point, jac=True, method="BFGS", options={"gtol": 0})
        if not found.fun < lowest * (1 - 1e-9):
            return point / units, None
        point, lowest = found.x, found.fun


def _quantreg(fit):
    from statsmodels.regression.quantile_regression import QuantReg

    units = abs(fit.x).max(0)
    return QuantReg(fit.y, fit.x / units).fit(
        _QUANTILES[fit.loss], max_iter=5000
    ).params / units, None


def _tally(solve, fits):
    errors, claims, seconds = [], [], []
    for fit in fits:
        began = time.perf_counter()
        point, claimed = solve(fit)
        seconds.append(time.perf_counter() - began)
        errors.append(fit.error(point))
        claims.append(claimed)
    solved = np.array(errors) < FIVE_DIGITS
    row = {"fits": len(fits), "solved": int(solved.sum()), "worst error": float(max(errors))}
    if None not in claims:
        row["confirmed"] = int((solved & claims).sum())
        row["confirmed short of five digits"] = int((~solved & claims).sum())
    return row | {"median (s)": statistics.median(seconds)}  # which passes over the compiles


def kinks(scale):
    for name, problems in {"tuning": kinked.tuning, "held out": kinked.held_out}.items():
        try:
            fits = problems()[::scale]
        except ModuleNotFoundError as error:
            yield {"set": name, "note": f"skipped: {error.name} is not installed"}
            continue
        plain = [fit for fit in fits if fit.is_plain]
        quantiles = [fit for fit in plain if fit.loss in _QUANTILES]
        for method, solve, among, is_float64 in [
            ("jaxgd, float32", _jaxgd, fits, False),
            ("jaxgd", _jaxgd, fits, True),
            ("SciPy BFGS, without bounds or l1", _bfgs, plain, True),
            ("statsmodels QuantReg, quantiles only", _quantreg, quantiles, True),
            ("SciPy linprog, written as one by hand", lambda fit: (fit.vertex(), None), fits, True),
        ]:
            try:
                with jax.enable_x64(is_float64):
                    row = _tally(solve, among) if among else {}
            except ModuleNotFoundError as error:
                row = {"note": f"skipped: {error.name} is not installed"}
            yield {"set": name, "method": method, **row}

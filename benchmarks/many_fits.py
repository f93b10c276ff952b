"""A curve fit for each of many pixels, against a loop over SciPy's `leastsq`.

Each row is timed in a fresh process, so that the first call includes all tracing and compiling.
"""

import sys
import time
import warnings

import numpy as np

from benchmarks.problems.pixels import CURVES, pixels
from benchmarks.processes import in_fresh_process, peak

PIXELS, SAME_LOSS = 40_000, 1e-3
# The model, the form of the loss, the bits, and whether the pure noise is kept.
CASES = [
    *((name, "least_squares", 32, 1) for name in CURVES),
    ("decay", "least_squares", 64, 1),
    ("decay", "scalar", 32, 1),
    ("decay", "least_squares", 32, 0),
]


def many_fits(scale):
    for name, form, bits, with_noise in CASES:
        first, repeat, scipy, worse, better, unconverged, memory = in_fresh_process(
            "benchmarks.many_fits", name, form, bits, with_noise, PIXELS // scale
        )
        yield {
            "work": f"{name}, {form}, float{bits}, {'5%' if with_noise else 'no'} noise",
            "leastsq (s)": scipy / 1e6,
            "first call (s)": first / 1e6,
            "repeat (s)": repeat / 1e6,
            "first ratio (target 2)": scipy / first,
            "repeat ratio (target 10)": scipy / repeat,
            "higher losses": worse,
            "lower losses": better,
            "signals not converged": unconverged,
            "peak memory (MB)": memory // 2**20,
        }


def _timed(call):
    began = time.perf_counter()
    result = call()
    return int(1e6 * (time.perf_counter() - began)), result


def _measure(name, form, bits, with_noise, count):
    import jax
    import jax.numpy as jnp
    from scipy.optimize import leastsq

    import jaxgd

    jax.config.update("jax_enable_x64", bits == 64)
    jax.devices()  # starting the backend is part of the import
    model, start, t, curves, hopeless = pixels(name, count, seed=1)
    if not with_noise:
        curves, hopeless = curves[~hopeless], hopeless[~hopeless]
    residuals = lambda p, t, y: model(p, t, jnp) - y
    scalar = lambda p, t, y: jnp.mean(residuals(p, t, y) ** 2) / 2
    loss = scalar if form == "scalar" else jaxgd.least_squares(residuals)
    datasets = np.broadcast_to(t, curves.shape), curves
    ours = lambda: jaxgd.sweep(loss, start, datasets=datasets, progress=False)
    first, runs = _timed(ours)
    repeat, memory = min(_timed(ours)[0] for _ in range(2)), peak()

    on_host = lambda p, y: model(p, t, np) - y
    with warnings.catch_warnings(action="ignore"):
        scipy, fits = _timed(lambda: [leastsq(on_host, start, (y,))[0] for y in curves])
        loss_at = lambda p: np.mean(on_host(np.asarray(p, float).T[..., None], curves) ** 2, 1)
        excess = loss_at(runs.params) / loss_at(fits) - 1
    worse, better = (~(excess <= SAME_LOSS)).sum(), (excess < -SAME_LOSS).sum()
    return first, repeat, scipy, worse, better, (~runs.converged & ~hopeless).sum(), memory


if __name__ == "__main__":
    print(*_measure(*sys.argv[1:3], *map(int, sys.argv[3:])))

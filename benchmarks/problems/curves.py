"""Curves from several fields, with simulated data. No constant was chosen on them."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from benchmarks.problems.nist import Fit

# The model, its true parameters, and the range of its variable.
CURVES = {
    "dose and response": (
        lambda xp, p, t: p[0] + p[1] / (1 + (t / p[2]) ** p[3]),
        [5, 90, 3e-7, 1.3],
        (1e-9, 1e-4),
    ),
    "Michaelis and Menten": (lambda xp, p, t: p[0] * t / (p[1] + t), [210, 0.06], (0.01, 1.1)),
    "Gompertz": (
        lambda xp, p, t: p[0] * xp.exp(-p[1] * xp.exp(-p[2] * t)),
        [4e3, 6, 0.05],
        (1, 150),
    ),
    "Lorentzian on a slope": (
        lambda xp, p, t: p[0] / (1 + ((t - p[1]) / p[2]) ** 2) + p[3] + p[4] * t,
        [40, 6, 1.5, 10, 0.4],
        (1, 20),
    ),
    "stretched exponential": (
        lambda xp, p, t: p[0] * xp.exp(-((t / p[1]) ** p[2])) + p[3],
        [1, 2e-3, 0.6, 0.05],
        (1e-5, 1e-1),
    ),
    "power law with a floor": (
        lambda xp, p, t: p[0] * t ** -p[1] + p[2],
        [400, 0.34, 1.7],
        (1e3, 1e9),
    ),
    "absorption and elimination": (
        lambda xp, p, t: p[0] * (xp.exp(-p[1] * t) - xp.exp(-p[2] * t)),
        [10, 0.09, 1.5],
        (0.1, 30),
    ),
    "Vogel, Fulcher and Tammann": (
        lambda xp, p, t: p[1] / (t - p[2]) - p[0],
        [2.5, 4500, 250],
        (700, 1800),
    ),
    "damped wave": (
        lambda xp, p, t: p[0] * xp.exp(-p[1] * t) * xp.cos(p[2] * t + p[3]) + p[4],
        [2, 0.3, 1.5, 0.4, 1],
        (0.05, 10),
    ),
    "two peaks": (
        lambda xp, p, t: (
            sum(p[i] * xp.exp(-(((t - p[i + 1]) / p[i + 2]) ** 2)) for i in (0, 3)) + p[6]
        ),
        [5, 4, 1.5, 3, 11, 3, 0.5],
        (1, 20),
    ),
}


def simulated(name, rows, rng):
    """The model for any array module, its true parameters, and data with 2% of noise."""
    model, true, ends = CURVES[name]
    t = np.geomspace(*ends, rows)
    y = model(np, np.array(true, float), t)
    return model, np.array(true, float), (t, y + rng.normal(0, 0.02 * y.std(), rows))


def from_far(name, starts):
    """Each start is off by a factor of about 1.6. The answer is SciPy's from the true values."""
    rng = np.random.default_rng(0)
    model, true, (t, y) = simulated(name, 60, rng)
    residuals = lambda p: model(jnp, p, t) - y
    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "x_scale": "jac"}
    best = scipy.optimize.least_squares(
        jax.jit(residuals), true, jax.jit(jax.jacfwd(residuals)), **tight
    )
    far = true * rng.lognormal(0, 0.5, (starts, len(true)))
    return Fit(lambda p, t: model(jnp, p, t), t, y, far, best.x, 2 * best.cost)

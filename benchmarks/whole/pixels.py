"""A recovery curve of three parameters for each pixel of a 256 × 256 image, 3% of them noise."""

import sys
import warnings

import numpy as np

PIXELS, TIMES, START = 256 * 256, np.linspace(0.1, 6, 24), np.array([1.0, 1.5, 1.0])


def model(xp, p, t):
    return p[0] - p[1] * xp.exp(-p[2] * t)


rng = np.random.default_rng(5)
TRUE = rng.uniform([0.5, 1, 0.5], [2, 3, 2.5], (PIXELS, 3))
HAS_SIGNAL = rng.random(PIXELS) > 0.03
CURVES = HAS_SIGNAL[:, None] * model(np, TRUE.T[..., None], TIMES)
CURVES += rng.normal(0, 0.04, CURVES.shape)


def by_jaxgd():
    import jax.numpy as jnp

    import jaxgd

    loss = jaxgd.least_squares(lambda p, t, y: model(jnp, p, t) - y)
    datasets = np.broadcast_to(TIMES, CURVES.shape), CURVES
    return jaxgd.sweep(loss, START, datasets=datasets).params


def fit_one(y):
    from scipy.optimize import leastsq

    with warnings.catch_warnings(action="ignore"):
        return leastsq(lambda p: model(np, p, TIMES) - y, START)[0]


def by_scipy():
    return [fit_one(y) for y in CURVES]


def by_pool():
    import multiprocessing

    with multiprocessing.get_context("fork").Pool() as pool:
        return pool.map(fit_one, CURVES, 512)


found = np.asarray(globals()[f"by_{sys.argv[1]}"](), float)[HAS_SIGNAL]
print(np.mean((model(np, found.T[..., None], TIMES) - CURVES[HAS_SIGNAL]) ** 2))

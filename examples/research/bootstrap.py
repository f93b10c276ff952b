"""A bootstrap of a nonlinear fit: 2,000 resamples in one call.

Engel's survey of Belgian households in 1857, which statsmodels ships. Spending on food is a power
of income. Its spread grows with income, which the usual standard errors of a curve fit ignore.
"""

import jax.numpy as jnp
import numpy as np
from statsmodels.datasets import engel

import jaxgd

HOUSEHOLDS = engel.load_pandas().data
DATA = HOUSEHOLDS["income"].to_numpy(), HOUSEHOLDS["foodexp"].to_numpy()
START = {"at_1000": 500.0, "elasticity": 1.0}


@jaxgd.least_squares
def loss(p, income, food):
    return p["at_1000"] * jnp.power(income / 1000, p["elasticity"]) - food


def resamples(count=2000):
    rows = np.random.default_rng(0).integers(len(HOUSEHOLDS), size=(count, len(HOUSEHOLDS)))
    return tuple(column[rows] for column in DATA)


def bootstrap():
    fit = jaxgd.minimize(loss, START, DATA)
    return fit, jaxgd.sweep(loss, fit.params, datasets=resamples())


if __name__ == "__main__":
    fit, runs = bootstrap()
    print(runs.message)
    for name, values in runs[runs.converged].params.items():
        low, high = np.percentile(values, [2.5, 97.5])
        print(
            f"{name}: {fit.params[name]:.4g}, standard error {values.std():.2g},"
            f" 95% interval {low:.4g} to {high:.4g}"
        )

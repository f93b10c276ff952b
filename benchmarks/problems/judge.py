"""Runs a least-squares problem as a scalar loss, and judges claims of success independently."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import least_squares

import jaxgd


def rescaled_fit(residuals, start, factor=1.0):
    """With the loss multiplied by `factor`, and parameters by it and its inverse in turn."""
    units = np.float64(factor) ** ((-1.0) ** np.arange(len(start)))
    size = jnp.array([factor], float)
    result = jaxgd.minimize(lambda x: jnp.sum(size * residuals(x / units) ** 2), start * units)
    return np.asarray(result.params, float) / units, result


def can_descend(residuals, point):
    """Whether Gauss-Newton descent from `point` lowers the loss by more than 1%."""
    before = float(jnp.sum(residuals(point) ** 2))
    if not np.isfinite(before):
        return True
    tight = {"ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14, "x_scale": "jac", "max_nfev": 2000}
    found = least_squares(jax.jit(residuals), point, jax.jit(jax.jacfwd(residuals)), **tight)
    return 2 * found.cost < 0.99 * before

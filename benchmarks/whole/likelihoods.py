"""Logit, probit, Poisson and negative binomial regressions, each with standard errors."""

import sys

import numpy as np

ROWS, COLUMNS = 7000, 9
rng = np.random.default_rng(5)
X = np.c_[np.ones(ROWS), rng.normal(size=(ROWS, COLUMNS - 1)) + rng.normal(size=(ROWS, 1))]
Z = X @ rng.normal(0, 0.25, COLUMNS)
Y = {
    "logit": 1.0 * (Z + rng.logistic(size=ROWS) > 0),
    "probit": 1.0 * (Z + rng.normal(size=ROWS) > 0),
    "poisson": 1.0 * rng.poisson(np.exp(Z)),
    "negative binomial": 1.0 * rng.negative_binomial(2, 2 / (2 + np.exp(Z))),
}


def models():
    """Each negative log likelihood, with its start and data."""
    import jax
    import jax.numpy as jnp
    from jax.scipy.special import gammaln, log_ndtr

    jax.config.update("jax_enable_x64", True)

    def negative_binomial(p, x, y):
        size, z = jnp.exp(p[-1]), x @ p[:-1] - p[-1]
        counts = gammaln(size) + gammaln(y + 1) - gammaln(y + size)
        return jnp.sum(counts - y * z + (y + size) * jnp.logaddexp(0, z))

    losses = {
        "logit": lambda p, x, y: jnp.sum(jnp.logaddexp(0, x @ p) - y * (x @ p)),
        "probit": lambda p, x, y: -jnp.sum(log_ndtr((2 * y - 1) * (x @ p))),
        "poisson": lambda p, x, y: jnp.sum(jnp.exp(x @ p) - y * (x @ p) + gammaln(y + 1)),
        "negative binomial": negative_binomial,
    }
    for name, loss in losses.items():
        yield loss, np.zeros(COLUMNS + (loss is negative_binomial)), (X, Y[name])


def by_jaxgd():
    import jaxgd

    for loss, start, data in models():
        result = jaxgd.minimize(loss, start, data)
        errors = jaxgd.uncertainty(loss, result, data, kind="likelihood", reduction="sum")
        yield from (result.loss, errors.standard_errors[0])


def by_scipy():
    import jax
    import scipy.optimize

    for loss, start, data in models():
        found = scipy.optimize.minimize(jax.jit(jax.value_and_grad(loss)), start, data, jac=True)
        yield from (
            found.fun,
            np.linalg.inv(jax.jit(jax.hessian(loss))(found.x, *data))[0, 0] ** 0.5,
        )


def by_statsmodels():
    from statsmodels.discrete.discrete_model import Logit, NegativeBinomial, Poisson, Probit

    for model, y in zip((Logit, Probit, Poisson, NegativeBinomial), Y.values()):
        found = model(y, X).fit(disp=False, maxiter=200)
        yield from (-found.llf, found.bse[0])


print(*globals()[f"by_{sys.argv[1]}"]())

"""The six lengths, the amplitude and the noise of a Gaussian process, by maximum likelihood."""

import sys

import numpy as np

POINTS, INPUTS = 1100, 6
rng = np.random.default_rng(5)
X = rng.normal(size=(POINTS, INPUTS))
Y = np.sin(X @ rng.normal(0, 0.5, (INPUTS, 3))).sum(1) + rng.normal(0, 0.2, POINTS)
START = np.zeros(INPUTS + 2)


def make_loss():
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def loss(p, x, y):
        z = x * jnp.exp(-p[:-2])
        squares = (z * z).sum(1)
        signal = jnp.exp(p[-2] + z @ z.T - (squares[:, None] + squares[None]) / 2)
        root = jnp.linalg.cholesky(signal + jnp.exp(p[-1]) * jnp.eye(POINTS))
        white = jax.scipy.linalg.solve_triangular(root, y, lower=True)
        return white @ white / 2 + jnp.log(jnp.diag(root)).sum() + POINTS * np.log(2 * np.pi) / 2

    return loss


def by_jaxgd():
    import jaxgd

    result = jaxgd.minimize(make_loss(), START, (X, Y))
    assert result.converged
    return result.loss


def by_scipy():
    import jax
    import scipy.optimize

    both = jax.jit(jax.value_and_grad(make_loss()))
    return scipy.optimize.minimize(both, START, (X, Y), "L-BFGS-B", jac=True).fun


def by_sklearn():
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = kernels.ConstantKernel() * kernels.RBF(np.ones(INPUTS)) + kernels.WhiteKernel()
    return -GaussianProcessRegressor(kernel).fit(X, Y).log_marginal_likelihood_value_


print(globals()[f"by_{sys.argv[1]}"]())

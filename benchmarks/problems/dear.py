"""Small fits whose gradients are dear, so that what counts is how many they take."""

import jax
import jax.numpy as jnp
import numpy as np


def gaussian_process(seed, points=60, inputs=8):
    """The negative log likelihood, in the logarithms of the lengths, amplitude and noise."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(points, inputs))
    squares = (x[:, None] - x[None]) ** 2
    kernel = np.exp(-squares @ rng.uniform(1.5, 4, inputs) ** -2 / 2) + 0.01 * np.eye(points)
    y = np.linalg.cholesky(kernel) @ rng.normal(size=points)

    def loss(p):
        signal = jnp.exp(2 * p[-2] - squares @ jnp.exp(-2 * p[:-2]) / 2)
        root = jnp.linalg.cholesky(signal + jnp.exp(2 * p[-1]) * jnp.eye(points))
        white = jax.scipy.linalg.solve_triangular(root, y, lower=True)
        return white @ white / 2 + jnp.log(jnp.diag(root)).sum() + p @ p / 18

    return loss, np.zeros(inputs + 2)


def predator_and_prey(seed):
    """Lotka and Volterra's four rates, fitted through the midpoint rule."""
    rng = np.random.default_rng(seed)

    def path(p):
        rate = lambda z: z * jnp.stack([p[0] - p[1] * z[1], p[2] * z[0] - p[3]])
        step = lambda z, _: (z + 0.05 * rate(z + 0.025 * rate(z)), z)
        return jax.lax.scan(step, jnp.array([2.0, 1.0]), length=120)[1]

    true = np.array([1.1, 0.6, 0.4, 0.9])
    seen = np.asarray(path(true)) + 0.05 * rng.normal(size=(120, 2))
    return lambda p: jnp.mean((path(p) - seen) ** 2), true * rng.uniform(0.7, 1.3, 4)


def negative_binomial(seed, features=12):
    rng, gammaln = np.random.default_rng(seed), jax.scipy.special.gammaln
    x = np.c_[np.ones(400), rng.normal(size=(400, features)) + rng.normal(size=(400, 1))]
    y = rng.negative_binomial(3, 3 / (3 + np.exp(1 + x @ rng.normal(0, 0.2, features + 1))))

    def loss(p):
        z, size = x @ p[1:] - p[0], jnp.exp(p[0])
        return jnp.mean(
            gammaln(size) - gammaln(y + size) - y * z + (y + size) * jnp.logaddexp(0, z)
        )

    return loss, np.zeros(features + 2)

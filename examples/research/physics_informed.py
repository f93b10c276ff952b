"""A network that solves u'' = -pi^2 sin(pi x) with u(0) = u(1) = 0, whose solution is sin(pi x).

Adam works on freshly sampled points, and L-BFGS then polishes on a fixed grid.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd

rng = np.random.default_rng(0)
START = {"in": rng.normal(0, 2, 16), "shift": rng.normal(size=16), "out": np.zeros(16)}
GRID = np.linspace(0, 1, 128)


def u(p, x):
    return x * (1 - x) * (jnp.tanh(x * p["in"] + p["shift"]) @ p["out"])


@jaxgd.per_example
def residual(p, x):
    bend = jax.grad(jax.grad(u, 1), 1)(p, x)
    return (bend + jnp.pi**2 * jnp.sin(jnp.pi * x)) ** 2


def on_fresh_points(p, key):
    return residual(p, jax.random.uniform(key, (64,))).mean()


def fit():
    fresh = jaxgd.Extras(key=True)
    rough = jaxgd.minimize(
        on_fresh_points, START, optimizer=optax.adam(0.01), max_steps=3000, extras=fresh
    )
    return jaxgd.minimize(
        residual, rough.params, GRID, optimizer=optax.lbfgs(), max_steps=100, stop=None
    )


def error(params):
    return abs(jax.vmap(u, (None, 0))(params, GRID) - np.sin(np.pi * GRID)).max()


if __name__ == "__main__":
    print(f"largest error: {error(fit().params):.1e}")

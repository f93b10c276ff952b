"""A network of 921 parameters for a reaction and diffusion equation, trained to a set loss."""

import sys
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_enable_x64", True)
WIDTHS, TARGET = (2, 20, 20, 20, 1), 3e-6
rng = np.random.default_rng(5)
INSIDE, EDGE = rng.random((700, 2)), rng.random((120, 2))
EDGE[np.arange(120), np.arange(120) % 2] = np.arange(120) // 60
START = np.concatenate(
    [np.r_[rng.normal(0, (2 / (a + b)) ** 0.5, a * b), np.zeros(b)] for a, b in pairwise(WIDTHS)]
)


def exact(x):
    return jnp.sin(3 * x[:, 0] + x[:, 1]) * jnp.cos(4 * x[:, 1])


def network(params, x):
    x, at = 2 * x - 1, 0
    for a, b in pairwise(WIDTHS):
        layer = params[at : at + (a + 1) * b].reshape(a + 1, b)
        x, at = (jnp.tanh(x) if at else x) @ layer[:-1] + layer[-1:], at + layer.size
    return x[:, 0]


def operator(u, x):
    along = lambda u, axis: lambda x: jax.jvp(u, (x,), (jnp.zeros_like(x).at[:, axis].set(1),))[1]
    return sum(along(along(u, axis), axis)(x) for axis in (0, 1)) / 20 - u(x) ** 3


DATA = jax.jit(lambda inside, edge: (operator(exact, inside), exact(edge)))(INSIDE, EDGE)


def loss(params):
    u = lambda x: network(params, x)
    return jnp.mean((operator(u, INSIDE) - DATA[0]) ** 2) + jnp.mean((u(EDGE) - DATA[1]) ** 2)


def by_jaxgd():
    import jaxgd

    return jaxgd.minimize(loss, START, stop=jaxgd.stop.target_loss(TARGET), max_steps=50_000).loss


def by_scipy(method="L-BFGS-B", **options):
    import scipy.optimize

    def callback(intermediate_result):
        if intermediate_result.fun <= TARGET:
            raise StopIteration

    options = {"gtol": 0} | (options or {"ftol": 0, "maxcor": 50, "maxfun": 50_000})
    both = jax.jit(jax.value_and_grad(loss))
    return scipy.optimize.minimize(
        both, START, method=method, jac=True, callback=callback, options=options
    ).fun


def by_bfgs():
    return by_scipy("BFGS", maxiter=50_000)


print(globals()[f"by_{sys.argv[1]}"]())

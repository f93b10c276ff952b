"""Random problems whose start is a stationary point of a known kind, for testing the verdict.

Each is a bowl in most parameters and has its kind in the last two, in units that differ by up to
eight decades. `is_minimum(params)` is the independent answer, from the formula.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd

SIZES = (2, 24, 25, 256, 257)  # on both sides of each size at which the verdict changes its way
RULES = ("autodiff", "custom_jvp", "custom_vjp", "callback")


class Kind(NamedTuple):
    term: Callable  # of the last two parameters
    start: tuple[float, float]
    is_minimum: Callable


_near = lambda a, b: abs(a - b) < 0.02
MINIMA = {
    "minimum": Kind(
        lambda a, b: (a - 1) ** 2 + jnp.cosh(a - b),
        (1, 1),
        lambda a, b: _near(a, 1) and _near(b, 1),
    ),
    "minimum at zero": Kind(
        lambda a, b: a**2 + (a - 2 * b) ** 2, (0, 0), lambda a, b: _near(a, 0) and _near(b, 0)
    ),
    "redundant sum": Kind(lambda a, b: (a + b - 3) ** 2, (1, 2), lambda a, b: _near(a + b, 3)),
    "unused": Kind(lambda a, b: (a - 1) ** 2, (1, 2), lambda a, b: _near(a, 1)),
}
OTHERS = {
    "saddle": Kind(
        lambda a, b: (a + b - 2) ** 2 + 0.02 * jnp.cos(a - b),
        (1, 1),
        lambda a, b: _near(a + b, 2) and np.cos(a - b) < -0.99,
    ),
    "zero product": Kind(
        lambda a, b: ((a * b) ** 2 - 1) ** 2, (0, 0), lambda a, b: _near(abs(a * b), 1)
    ),
    "inflection": Kind(
        lambda a, b: (a - 1) ** 2 + jnp.tanh(b - 1) ** 3, (1, 1), lambda a, b: False
    ),
    "plateau": Kind(
        lambda a, b: (a - 1) ** 2 + (jnp.clip(b, 0, 1) - 0.5) ** 2,
        (1, 4),
        lambda a, b: _near(a, 1) and _near(b, 0.5),
    ),
    "far tail": Kind(
        lambda a, b: (a - 1) ** 2 - jnp.exp(-((b - 1) ** 2)),
        (1, 7),
        lambda a, b: _near(a, 1) and _near(b, 1),
    ),
    "no minimum": Kind(lambda a, b: (a - 1) ** 2 + jnp.exp(-b), (1, 30), lambda a, b: False),
}
KINDS = MINIMA | OTHERS


def _through_the_host(value):
    """As 32-bit words, since the callback's thread may not be in 64-bit mode."""
    words = jax.lax.bitcast_convert_type(value, jnp.uint32)
    return jax.lax.bitcast_convert_type(jax.pure_callback(np.copy, words, words), value.dtype)


def _behind(rule, loss):
    """The loss and any `grad=` that hide its derivatives in the way that `rule` names."""
    slope = jax.grad(loss)
    if rule == "custom_jvp":
        hidden = jax.custom_jvp(loss)
        hidden.defjvp(lambda x, t: (loss(*x), slope(*x) @ t[0]))
        return hidden, None
    if rule == "custom_vjp":
        hidden = jax.custom_vjp(loss)
        hidden.defvjp(lambda x: (loss(x), slope(x)), lambda gradient, bar: (bar * gradient,))
        return hidden, None
    if rule == "callback":
        return lambda x: _through_the_host(loss(x)), slope
    return loss, None


def trial(kind, size, rule, seed, searching):
    """Whether jaxgd claims a minimum, and whether its point is one.

    With `searching`, its own method goes on from near the start. Otherwise the start is judged.
    """
    rng, (term, last, is_minimum) = np.random.default_rng(seed), KINDS[kind]
    units, height = 10 ** rng.uniform(-4, 4, size), 10 ** rng.uniform(-4, 4)
    centre, offset = rng.uniform(0.5, 2, size - 2), rng.choice([0, 1])

    def loss(x):
        z = x / units
        error = z[:-2] - centre
        bowl = jnp.sum(error**2) + jnp.sum(jnp.diff(error) ** 2)
        return height * (bowl + term(z[-2], z[-1]) + offset)

    start = np.r_[centre + searching * rng.normal(0, 0.3, size - 2), last] * units
    hidden, grad = _behind(rule, loss)
    steps = 60 if rule in RULES[:2] else 400  # without a Hessian, each step is far cheaper
    budget = {"max_steps": steps} if searching else {"learning_rate": 0.0, "max_steps": 12}
    result = jaxgd.minimize(hidden, start, grad=grad, **budget)
    z = np.asarray(result.params, float) / units
    return result.converged, bool(np.all(_near(z[:-2], centre)) and is_minimum(*z[-2:]))

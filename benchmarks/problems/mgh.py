"""Test functions of Moré, Garbow and Hillstrom (1981), as sums of squared residuals."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.numpy import array, cos, exp, sin


class Function(NamedTuple):
    residuals: Callable
    start: list
    minima: tuple = (0.0,)  # the published values, local minima included

    @property
    def starts(self):
        return np.array([self.start], float)

    def loss(self, x):
        return jnp.sum(self.residuals(x) ** 2)

    def is_solved(self, x):
        return bool(np.isclose(self.loss(x), self.minima, rtol=1e-5, atol=1e-18).any())


def _to(n):
    return np.arange(1.0, n + 1)


def _rosenbrock(x):
    return jnp.concat([10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]])


def _freudenstein_roth(x):
    a, b = x
    return array([a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b])


def _helical_valley(x):
    turns = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + jnp.where(x[0] < 0, 0.5, 0)
    return array([10 * (x[2] - 10 * turns), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2]])


def _gulf(x, t=_to(20) / 100):  # noqa: B008
    return exp(-(jnp.abs(25 + (-50 * np.log(t)) ** (2 / 3) - x[1]) ** x[2]) / x[0]) - t


def _box(x):
    t = _to(10) / 10
    return exp(-t * x[0]) - exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


def _powell_singular(x):
    a, b, c, d = x.reshape(-1, 4).T
    return jnp.concat([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


def _wood(x):
    a, b, c, d = x
    valleys = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return array([*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


def _brown_dennis(x):
    t = _to(20) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


def _biggs(x):
    t = _to(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return x[2] * exp(-t * x[0]) - x[3] * exp(-t * x[1]) + x[5] * exp(-t * x[4]) - y


def _watson(x):
    powers = (_to(29) / 29)[:, None] ** np.arange(len(x))
    fit = powers[:, :-1] @ (_to(len(x) - 1) * x[1:]) - (powers @ x) ** 2 - 1
    return jnp.r_[fit, x[0], x[1] - x[0] ** 2 - 1]


def _variably_dimensioned(x):
    weighted = _to(len(x)) @ (x - 1)
    return jnp.r_[x - 1, weighted, weighted**2]


def _boundary_value(x):
    h, padded = 1 / (len(x) + 1), jnp.pad(x, 1)
    return 2 * x - padded[:-2] - padded[2:] + h**2 * (x + h * _to(len(x)) + 1) ** 3 / 2


def _broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


FUNCTIONS = {
    "Rosenbrock": Function(_rosenbrock, [-1.2, 1]),
    "Freudenstein and Roth": Function(_freudenstein_roth, [0.5, -2], (0, 48.9842)),
    "Powell badly scaled": Function(
        lambda x: array([1e4 * x[0] * x[1] - 1, exp(-x).sum() - 1.0001]), [0, 1]
    ),
    "Brown badly scaled": Function(
        lambda x: array([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2]), [1, 1]
    ),
    "Beale": Function(
        lambda x: np.array([1.5, 2.25, 2.625]) - x[0] * (1 - array([x[1], x[1] ** 2, x[1] ** 3])),
        [1, 1],
    ),
    "Jennrich and Sampson": Function(
        lambda x: 2 + 2 * _to(10) - exp(_to(10) * x[0]) - exp(_to(10) * x[1]),
        [0.3, 0.4],
        (124.362,),
    ),
    "Helical valley": Function(_helical_valley, [-1, 0, 0]),
    "Gulf research": Function(_gulf, [5, 2.5, 0.15]),
    "Box three-dimensional": Function(_box, [0, 10, 20]),
    "Powell singular": Function(_powell_singular, [3, -1, 0, 1]),
    "Wood": Function(_wood, [-3, -1, -3, -1]),
    "Brown and Dennis": Function(_brown_dennis, [25, 5, -5, -1], (85822.2,)),
    "Biggs EXP6": Function(_biggs, [1, 2, 1, 1, 1, 1], (0, 5.65565e-3)),
    "Watson": Function(_watson, [0] * 9, (1.39976e-6,)),
    "Penalty I": Function(
        lambda x: jnp.r_[1e-5**0.5 * (x - 1), x @ x - 0.25], list(_to(10)), (7.08765e-5,)
    ),
    "Variably dimensioned": Function(_variably_dimensioned, list(1 - _to(10) / 10)),
    "Trigonometric": Function(
        lambda x: 10 - cos(x).sum() + _to(10) * (1 - cos(x)) - sin(x), [0.1] * 10, (0, 2.79506e-5)
    ),
    "Brown almost-linear": Function(
        lambda x: jnp.r_[x[:-1] + x.sum() - 11, x.prod() - 1], [0.5] * 10, (0, 1)
    ),
    "Discrete boundary value": Function(_boundary_value, list(_to(10) / 11 * (_to(10) / 11 - 1))),
    "Extended Rosenbrock (1,000)": Function(_rosenbrock, [-1.2, 1] * 500),
    "Extended Powell singular (400)": Function(_powell_singular, [3, -1, 0, 1] * 100),
    "Broyden tridiagonal (500)": Function(_broyden_tridiagonal, [-1] * 500),
}

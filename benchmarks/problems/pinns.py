"""Physics-informed networks (Raissi, Perdikaris and Karniadakis, 2019) with known solutions.

Each solves `operator(u) = operator(solution)` in the unit cube, and matches the solution on the
faces, less the last one where an axis is time.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.numpy import exp, pi, sin, tanh
from scipy.stats import qmc


def _along(u, axis):
    return lambda x: jax.jvp(u, (x,), (jnp.zeros_like(x).at[:, axis].set(1),))[1]


def _twice(u, axis):
    return _along(_along(u, axis), axis)


class Network(NamedTuple):
    operator: Callable
    solution: Callable
    widths: tuple
    points: int
    has_time: bool = False

    @property
    def size(self):
        return sum((a + 1) * b for a, b in pairwise(self.widths))

    def start(self, seed=0):
        rng, parts = np.random.default_rng(seed), []
        for a, b in pairwise(self.widths):
            parts += [rng.normal(0, (2 / (a + b)) ** 0.5, a * b), np.zeros(b)]
        return np.concatenate(parts)

    def predict(self, params, x):
        x, at = 2 * x - 1, 0
        for a, b in pairwise(self.widths):
            layer = params[at : at + (a + 1) * b].reshape(a + 1, b)
            x, at = (tanh(x) if at else x) @ layer[:-1] + layer[-1:], at + layer.size
        return x[:, 0]

    def make_loss(self):
        axes = self.widths[0]
        inside = qmc.Halton(axes, scramble=False).random(self.points + 1)[1:]
        few = inside[: 1 if axes == 1 else 32]
        faces = [np.where(np.arange(axes) == a, end, few) for a in range(axes) for end in (0, 1)]
        edge = np.concatenate(faces[:-1] if self.has_time else faces)
        source = np.asarray(self.operator(self.solution, jnp.asarray(inside)))
        known = np.asarray(self.solution(edge))

        def loss(params):
            u = lambda x: self.predict(params, x)
            residual = (self.operator(u, jnp.asarray(inside)) - source) / max(1, source.std())
            return jnp.mean(residual**2) + jnp.mean((u(edge) - known) ** 2)

        return loss

    def error(self, params):
        """Relative, in the root mean square, at points that it was not trained on."""
        x = np.random.default_rng(1).random((2000, self.widths[0]))
        exact = self.solution(x)
        return float(np.linalg.norm(self.predict(params, x) - exact) / np.linalg.norm(exact))


def _burgers(u, x):
    return _along(u, 1)(x) + u(x) * _along(u, 0)(x) - 0.02 * _twice(u, 0)(x)


TUNED = {
    "Poisson, one dimension": Network(
        lambda u, x: _twice(u, 0)(x),
        lambda x: sin(2 * pi * x[:, 0]) + 0.3 * sin(9 * pi * x[:, 0]),
        (1, 22, 22, 1),
        128,
    ),
    "Burgers": Network(
        _burgers,
        lambda x: 0.5 - 0.4 * tanh(10 * (x[:, 0] - 0.5 * x[:, 1] - 0.25)),
        (2, 20, 20, 20, 1),
        400,
        has_time=True,
    ),
}
HELD_OUT = {
    "Allen and Cahn": Network(
        lambda u, x: _along(u, 1)(x) - 0.01 * _twice(u, 0)(x) + u(x) ** 3 - u(x),
        lambda x: sin(2 * pi * x[:, 0]) * exp(-x[:, 1]) + x[:, 0] * x[:, 1],
        (2, 21, 21, 1),
        400,
        has_time=True,
    ),
    "Helmholtz": Network(
        lambda u, x: _twice(u, 0)(x) + _twice(u, 1)(x) + u(x),
        lambda x: sin(pi * x[:, 0]) * sin(3 * pi * x[:, 1]),
        (2, 25, 25, 25, 1),
        500,
    ),
    "Poisson, two dimensions": Network(
        lambda u, x: _twice(u, 0)(x) + _twice(u, 1)(x),
        lambda x: exp(-10 * ((x[:, 0] - 0.4) ** 2 + (x[:, 1] - 0.6) ** 2)),
        (2, 36, 36, 36, 1),
        600,
    ),
}

"""Standard functions of many parameters, from Moré, Garbow and Hillstrom (1981) and CUTEst.

Each entry has a function, a start, and bounds or `None`. Names in capitals are CUTEst's.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.numpy import cos, exp, sin

from benchmarks.problems import mgh


class Function(NamedTuple):
    loss: Callable
    start: np.ndarray
    bounds: tuple | None = None


def _to(x):
    return np.arange(1.0, len(x) + 1)


def _squares(name):
    return mgh.FUNCTIONS[name].loss


def zakharov(x):
    weighted = _to(x) @ x / 2
    return x @ x + weighted**2 + weighted**4


def _trigonometric(x):
    return jnp.sum((len(x) - cos(x).sum() + _to(x) * (1 - cos(x)) - sin(x)) ** 2)


def _chained_rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def _broyden_banded(x):
    band = jnp.convolve(x * (1 + x), np.array([1.0, 0, 1, 1, 1, 1, 1]))[1 : len(x) + 1]
    return jnp.sum((x * (2 + 5 * x**2) + 1 - band) ** 2)


def _bdqrtic(x):
    inner = sum((k + 1) * x[k : k - 4] ** 2 for k in range(4)) + 5 * x[-1] ** 2
    return jnp.sum((3 - 4 * x[:-4]) ** 2 + inner**2)


def _dixmaan(x):
    third, weight = len(x) // 3, _to(x) / len(x)
    near = jnp.sum(x[:-1] ** 2 * (x[1:] + x[1:] ** 2) ** 2)
    far = jnp.sum(x[:-third] ** 2 * x[third:] ** 4) + weight[:third] @ (x[:third] * x[-third:])
    return 1 + weight @ x**2 + (near + far) / 8


def _cragg_levy(x):
    a, b, c, d = x[:-3:2], x[1:-2:2], x[2:-1:2], x[3::2]
    return jnp.sum(
        (exp(a) - b) ** 4 + 100 * (b - c) ** 6 + (jnp.tan(c - d) + c - d) ** 4 + a**8 + (d - 1) ** 2
    )


def _membrane(x, area):
    """The energy of a square membrane under an even load, held at its edges."""
    side = round(len(x) ** 0.5)
    u = jnp.pad(x.reshape(side, side), 1) * (side + 1)
    squares = jnp.diff(u, axis=0)[:, :-1] ** 2 + jnp.diff(u, axis=1)[:-1] ** 2
    return jnp.mean(area(squares)) - 5 * x.mean()


def _to_edge(side):
    along = np.minimum(np.arange(1, side + 1), np.arange(side, 0, -1)) / (side + 1)
    return np.minimum(along[:, None], along[None]).ravel()


def _grid(size):
    return np.arange(1, size + 1) / (size + 1)


TUNED = {
    "Zakharov": Function(zakharov, np.full(300, 10.0)),
    "extended Rosenbrock": Function(_squares("Rosenbrock"), np.tile([-1.2, 1], 500)),
    "extended Powell": Function(_squares("Powell singular"), np.tile([3.0, -1, 0, 1], 250)),
    "Dixon and Price": Function(
        lambda x: (x[0] - 1) ** 2 + _to(x)[1:] @ (2 * x[1:] ** 2 - x[:-1]) ** 2, np.ones(1000)
    ),
    "Trid": Function(lambda x: jnp.sum((x - 1) ** 2) - x[1:] @ x[:-1], np.zeros(300)),
    "penalty I": Function(_squares("Penalty I"), np.arange(1.0, 1001)),
    "variably dimensioned": Function(_squares("Variably dimensioned"), 1 - _grid(500)),
    "trigonometric": Function(_trigonometric, np.full(1000, 1e-3)),
    "Broyden tridiagonal": Function(_squares("Broyden tridiagonal (500)"), -np.ones(5000)),
    "boundary value": Function(_squares("Discrete boundary value"), _grid(300) * (_grid(300) - 1)),
    "ARWHEAD": Function(
        lambda x: jnp.sum((x[:-1] ** 2 + x[-1] ** 2) ** 2 - 4 * x[:-1] + 3), np.ones(1000)
    ),
    "BDQRTIC": Function(_bdqrtic, np.ones(1000)),
    "DQRTIC": Function(lambda x: jnp.sum((x - _to(x)) ** 4), np.full(1000, 2.0)),
    "TORSION": Function(
        lambda x: _membrane(x, lambda squares: squares / 2),
        np.zeros(900),
        (-_to_edge(30), _to_edge(30)),
    ),
    "chained Rosenbrock in a box": Function(
        _chained_rosenbrock, np.full(500, 3.0), (np.tile([1.1, -100], 250), np.full(500, 100.0))
    ),
}
HELD_OUT = {
    "Zakharov, from a random start": Function(
        zakharov, np.random.default_rng(0).uniform(-5, 10, 2000)
    ),
    "Broyden banded": Function(_broyden_banded, -np.ones(2000)),
    "Brown almost-linear": Function(
        lambda x: jnp.sum((x[:-1] + x.sum() - len(x) - 1) ** 2) + (x.prod() - 1) ** 2,
        np.full(300, 0.5),
    ),
    "GENROSE": Function(_chained_rosenbrock, _grid(300)),
    "CRAGGLVY": Function(_cragg_levy, np.r_[1, np.full(999, 2.0)]),
    "DIXMAANG": Function(_dixmaan, np.full(3000, 2.0)),
    "EDENSCH": Function(
        lambda x: jnp.sum((x[:-1] - 2) ** 4 + (x[:-1] - 2) ** 2 * x[1:] ** 2 + (x[1:] + 1) ** 2),
        np.zeros(2000),
    ),
    "ENGVAL1": Function(
        lambda x: jnp.sum((x[:-1] ** 2 + x[1:] ** 2) ** 2 - 4 * x[:-1] + 3), np.full(5000, 2.0)
    ),
    "LIARWHD": Function(
        lambda x: jnp.sum(4 * (x**2 - x[0]) ** 2 + (x - 1) ** 2), np.full(5000, 4.0)
    ),
    "NONDQUAR": Function(
        lambda x: (
            jnp.sum((x[:-2] + x[1:-1] + x[-1]) ** 4) + (x[0] - x[1]) ** 2 + (x[-2] - x[-1]) ** 2
        ),
        np.tile([1.0, -1], 500),
    ),
    "POWER": Function(lambda x: (_to(x) @ x**2) ** 2, np.ones(1000)),
    "TRIDIA": Function(
        lambda x: (x[0] - 1) ** 2 + _to(x)[1:] @ (2 * x[1:] - x[:-1]) ** 2, np.ones(1000)
    ),
    "minimal surface under a roof": Function(
        lambda x: _membrane(x, lambda squares: 2 * jnp.sqrt(1 + squares)),
        np.zeros(1600),
        (np.zeros(1600), np.full(1600, 0.12)),
    ),
    "MCCORMCK": Function(
        lambda x: jnp.sum(
            (x[:-1] - x[1:]) ** 2 - 1.5 * x[:-1] + 2.5 * x[1:] + 1 + sin(x[:-1] + x[1:])
        ),
        np.zeros(5000),
        (np.full(5000, -1.5), np.full(5000, 3.0)),
    ),
    "NONSCOMP": Function(
        lambda x: (x[0] - 1) ** 2 + 4 * jnp.sum((x[1:] - x[:-1] ** 2) ** 2),
        np.full(1000, 3.0),
        (np.tile([1.0, -100], 500), np.full(1000, 100.0)),
    ),
}

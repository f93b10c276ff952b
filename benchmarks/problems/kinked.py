"""Kinked fits of linear models, each with the loss that a linear programme reaches."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse

import jaxgd

TAU = 0.8


def absolute(w, x, y):
    return jnp.abs(x @ w - y).mean()


def pinball(w, x, y):
    r = y - x @ w
    return jnp.maximum(TAU * r, (TAU - 1) * r).mean()


def pinball_by_where(w, x, y):
    r = y - x @ w
    return jnp.where(r > 0, TAU * r, (TAU - 1) * r).mean()


def pinball_by_indicator(w, x, y):
    r = y - x @ w
    return (r * (TAU - (r < 0))).mean()


def hinge(w, x, y):
    return jnp.maximum(0, 1 - y * (x @ w)).mean()


def chebyshev(w, x, y):
    return jnp.abs(x @ w - y).max()


LOSSES = absolute, pinball, pinball_by_where, pinball_by_indicator, hinge, chebyshev


@dataclasses.dataclass
class Fit:
    name: str
    loss: Callable
    x: np.ndarray
    y: np.ndarray
    l1: float = 0.0
    lower: float = -np.inf
    upper: float = np.inf

    @property
    def is_plain(self):
        return (self.l1, self.lower, self.upper) == (0, -np.inf, np.inf)

    @property
    def start(self):
        return np.zeros(self.x.shape[1])

    def solve(self, **options):
        limits = jaxgd.Constraints(lower=self.lower, upper=self.upper, l1=self.l1 or None)
        options |= {} if self.is_plain else {"constraints": limits}
        return jaxgd.minimize(self.loss, self.start, (self.x, self.y), **options)

    def _pieces(self):
        """Each row's loss is the larger of two terms `a @ w + b`."""
        x, y = self.x, self.y
        if self.loss is hinge:
            return (0 * x, 0 * y), (-y[:, None] * x, 1 + 0 * y)
        above, below = (1, 1) if self.loss in (absolute, chebyshev) else (TAU, 1 - TAU)
        return (-above * x, above * y), (below * x, -below * y)

    def value(self, w):
        """In float64."""
        w = np.asarray(w, float)
        rows = np.maximum(*(a @ w + b for a, b in self._pieces()))
        return (rows.max() if self.loss is chebyshev else rows.mean()) + self.l1 * abs(w).sum()

    def vertex(self):
        """The answer. The unknowns are `w`, bounds on `abs(w)`, and bounds on the rows' losses."""
        (rows, size), units = self.x.shape, abs(self.x).max(0)
        tops = np.ones((rows, 1)) if self.loss is chebyshev else scipy.sparse.eye(rows)
        count, eye = tops.shape[1], scipy.sparse.eye(size)
        blocks = [[scipy.sparse.coo_array(a / units), None, -tops] for a, _ in self._pieces()]
        found = scipy.optimize.linprog(
            np.r_[np.zeros(size), self.l1 / units, np.full(count, 1 / count)],
            scipy.sparse.bmat([*blocks, [eye, -eye, None], [-eye, -eye, None]]),
            np.r_[*(-b for _, b in self._pieces()), np.zeros(2 * size)],
            bounds=[(self.lower * u, self.upper * u) for u in units]
            + [(None, None)] * (size + count),
        )
        return found.x[:size] / units

    @functools.cached_property
    def least(self):
        return self.value(self.vertex())

    def error(self, w):
        """Relative to the least loss, or to the first if the fit is exact."""
        first = self.value(self.start)
        return (self.value(w) - self.least) / (self.least if self.least > 1e-9 * first else first)


def table(rng, rows, size, kind):
    x = np.c_[np.ones(rows), rng.normal(size=(rows, size - 1))]
    y = x @ rng.normal(size=size) + rng.standard_t(3, rows)
    if kind == "ties":
        return np.round(x), np.round(y)
    if kind == "unscaled":
        x[:, 1:] = (x[:, 1:] + rng.uniform(0, 5, size - 1)) * 10 ** rng.uniform(-4, 4, size - 1)
    return x, y


def generated(seed, shapes):
    rng = np.random.default_rng(seed)
    for rows, size in shapes:
        for loss in LOSSES:
            for kind in ("plain", "unscaled", "ties"):
                x, y = table(rng, rows, size, kind)
                y = np.where(y > np.median(y), 1.0, -1.0) if loss is hinge else y
                name = f"{loss.__name__}, {rows} x {size}, {kind}"
                yield Fit(name, loss, x, y)
                if loss in (absolute, hinge):
                    yield Fit(f"{name}, l1", loss, x, y, l1=0.05)
                    yield Fit(f"{name}, bounds", loss, x, y, lower=0.0, upper=0.7)


def classics():
    from statsmodels.datasets import engel, stackloss

    for name, data in {"stackloss": stackloss.load(), "Engel": engel.load()}.items():
        x, y = np.asarray(data.exog, float), np.asarray(data.endog, float)
        for loss in (absolute, pinball, chebyshev):
            yield Fit(f"{loss.__name__}, {name}", loss, np.c_[np.ones(len(y)), x], y)


def tuning():
    """The constants were chosen on these."""
    return [*classics(), *generated(0, [(40, 3), (1000, 10)])]


def held_out():
    return list(generated(1, [(100, 6), (500, 20)]))

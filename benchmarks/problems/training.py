"""Varied mini-batch problems."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

import jaxgd


class Task(NamedTuple):
    loss: Callable  # of one row, or of a batch with one value for each row
    params: Any
    data: tuple
    batch_size: int
    epochs: int

    def fit(self, **options):
        return jaxgd.minimize(*self[:3], batch_size=self.batch_size, epochs=self.epochs, **options)


def best_of_adam(task):
    """The lowest loss over twelve rates, half a decade apart."""
    options = {"batch_size": task.batch_size, "epochs": task.epochs, "optimizer": optax.adam}
    return jaxgd.sweep(*task[:3], learning_rate=np.logspace(-4.5, 1, 12), **options).best.loss


def squared(p, x, y):
    return (x @ p["w"] + p["b"] - y) ** 2 / 2


def logistic(p, x, y):
    z = x @ p["w"] + p["b"]
    return jax.nn.softplus(z) - y * z


def poisson(p, x, y):
    z = x @ p["w"] + p["b"]
    return jnp.exp(z) - y * z


def network(layers, x, labels):
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    logits = x @ layers[-1][0] + layers[-1][1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def factorised(p, row, column, rating):
    return ((p["u"][row] * p["v"][column]).sum(-1) - rating) ** 2


def zipf(rng, count, shape, power):
    """Ids below `count`, the k-th commonest with chance ∝ k^-power, scattered over the range."""
    chances = np.arange(1.0, count + 1) ** -power
    return rng.choice(count, shape, p=rng.permutation(chances / chances.sum())).astype(np.int32)


def linear_start(features):
    return {"w": np.zeros(features, np.float32), "b": np.zeros((), np.float32)}


def network_start(*widths):
    rng = np.random.default_rng(0)
    return [
        (rng.normal(0, a**-0.5, (a, b)).astype(np.float32), np.zeros(b, np.float32))
        for a, b in zip(widths, widths[1:])  # noqa: RUF007
    ]


def _synthetic(loss, spread, target, batch_size=32, epochs=10, rows=5000):
    rng = np.random.default_rng(1)
    standard = rng.normal(size=(rows, len(spread)))
    y = target(standard @ rng.normal(size=len(spread)) / len(spread) ** 0.5, rng)
    return Task(loss, linear_start(len(spread)), (standard * spread, y), batch_size, epochs)


def _table(load, loss, batch_size, epochs, **options):
    x, y = load(return_X_y=True, **options)
    return Task(loss, linear_start(x.shape[1]), (x, y), batch_size, epochs)


def _digits(*hidden, scale=16, epochs=20):
    x, y = datasets.load_digits(return_X_y=True)
    return Task(network, network_start(64, *hidden, 10), (x / scale, y), 32, epochs)


def _factorisation():
    rng = np.random.default_rng(2)
    full = rng.normal(size=(300, 5)) @ rng.normal(size=(5, 200))
    rows, columns = rng.integers(300, size=15000), rng.integers(200, size=15000)
    start = {"u": rng.normal(0, 0.1, (300, 5)), "v": rng.normal(0, 0.1, (200, 5))}
    ratings = full[rows, columns] + rng.normal(0, 0.1, 15000)
    return Task(factorised, start, (rows, columns, ratings), 128, 20)


def _noisy(scale):
    return lambda z, rng: scale * (z + 1 + 0.3 * rng.normal(size=len(z)))


def _labels(z, rng):
    return 1.0 * (3 * z + rng.logistic(size=len(z)) > 0)


TASKS = {
    "regression, columns from 1e-3 to 1e3": lambda: _synthetic(
        squared, np.logspace(-3, 3, 13), _noisy(1)
    ),
    "regression, targets near 1e5": lambda: _synthetic(squared, np.ones(20), _noisy(1e5)),
    "regression, targets near 1e-4": lambda: _synthetic(squared, np.ones(20), _noisy(1e-4)),
    "diabetes, unscaled": lambda: _table(datasets.load_diabetes, squared, 16, 30, scaled=False),
    "logistic, batch 1": lambda: _synthetic(logistic, np.ones(50), _labels, 1, 3),
    "logistic, 100 steps": lambda: _synthetic(logistic, np.ones(50), _labels, 256, 5),
    "logistic, 300 features, 3 epochs": lambda: _synthetic(logistic, np.ones(300), _labels, 4, 3),
    "breast cancer, unscaled": lambda: _table(datasets.load_breast_cancer, logistic, 32, 50),
    "Poisson regression": lambda: _synthetic(
        poisson, np.full(10, 5.0), lambda z, rng: rng.poisson(np.exp(z + 1))
    ),
    "digits network": lambda: _digits(64),
    "digits, deep and unscaled": lambda: _digits(64, 64, 64, scale=1, epochs=5),
    "matrix factorisation": _factorisation,
}

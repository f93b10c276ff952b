import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd
from jaxgd._api.call import Call
from jaxgd._api.prepare import prepare

ROOT = Path(__file__).resolve().parents[1]


def q(x):
    return jnp.sum((x - 3) ** 2)


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def squared(w, x, y):
    return (x @ w - y) ** 2 / 2


def logistic(w, x, y):
    return jax.nn.softplus(x @ w) - y * (x @ w)


def squared_gradient(w, x, y):
    return x.T @ (x @ w - y) / len(y)


row_squared = jaxgd.per_example(squared)


def regression(rows=50, features=3, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, features))
    return x, x @ np.arange(1.0, features + 1) + noise * rng.normal(size=rows)


def least_squares(x, y):
    return np.linalg.lstsq(x, y)[0]


DATA, START = regression(), np.zeros(3)


def fit(loss=row_squared, data=DATA, **options):
    return jaxgd.minimize(loss, START, data, **options)


def method_of(loss, params, data=None, **options):
    """The one that it starts with."""
    method = prepare(Call(loss, params, data, **options)).problem.method
    return type(getattr(method, "smooth", method)).__name__


def assert_same_run(first, second):
    assert (first.steps, first.status) == (second.steps, second.status)
    views = [(r.params, r.loss, r.history.loss, r.history.grad_norm) for r in (first, second)]
    jax.tree.map(np.testing.assert_array_equal, *views)


def start_python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "Agg"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def output_of(process):
    try:
        out, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return out

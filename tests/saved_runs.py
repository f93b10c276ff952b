"""The runs in tests/fixtures, each saved at its step count in `SAVED_AT`."""

import numpy as np
import optax

import jaxgd
from tests.common import DATA, START, regression, row_squared, squared


def _counting(w, x, y, state):
    return squared(w, x, y), {"calls": state["calls"] + 1}, {"target": y.mean()}


def _chain(x):
    """Quadratic, so that a run does not magnify the rounding of the release that saved it."""
    return ((x - np.arange(260) % 7) ** 2).sum() + 30 * ((x[1:] - x[:-1]) ** 2).sum()


_FIT = {"loss": row_squared, "params": START, "data": DATA}
RUNS = {
    "adam": _FIT | {"batch_size": 7, "optimizer": optax.adam(0.01)},
    "adaptive": _FIT | {"batch_size": 7, "validation": jaxgd.Validation(), "path": True},
    "newton": _FIT,
    "lbfgs": {"loss": _chain, "params": np.zeros(260)},
    "mid-epoch": _FIT
    | {
        "loss": _counting,
        "batch_size": 7,
        "learning_rate": 0.02,
        "extras": jaxgd.Extras(state={"calls": 0}, aux=True),
        "validation": jaxgd.Validation(regression(seed=1), patience=5),
        "stop": jaxgd.stop.plateau(4),
    },
}
SAVED_AT = {"adam": 8, "adaptive": 8, "newton": 1, "lbfgs": 5, "mid-epoch": 19}


def run(name, steps, **changes):
    return jaxgd.minimize(**RUNS[name] | {"max_steps": steps} | changes)

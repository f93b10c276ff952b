"""Fits a linear regression by batch, stochastic and mini-batch descent.

    python examples/three_modes.py [table.csv]

The file may be separated by commas, semicolons or tabs. Its last column is the target, and a row of
column names is optional. The default is the diabetes data that scikit-learn ships.
"""

import sys
from pathlib import Path

import numpy as np
import optax
from sklearn.datasets import load_diabetes

import jaxgd

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from examples.csv_table import read_table


@jaxgd.per_example
def loss(p, x, y):
    return (x @ p["w"] + p["b"] - y) ** 2 / 2


def main(path=None):
    table = load_diabetes(as_frame=True, scaled=False).frame if path is None else read_table(path)
    x, y = table.iloc[:, :-1], table.iloc[:, -1]
    x = (x - x.mean()) / x.std().replace(0, 1)  # one rate has to suit every column
    start, decay = {"w": np.zeros(x.shape[1]), "b": 0}, optax.cosine_decay_schedule
    fit = lambda **mode: jaxgd.minimize(loss, start, (x, y), **mode)
    rate = 1 / (x.shape[1] + 1)  # stable for any standardised table
    results = {
        "batch": fit(learning_rate=rate, epochs=50_000),
        "stochastic": fit(
            batch_size=1, learning_rate=jaxgd.by_epoch(decay(rate / 10, 50)), epochs=50
        ),
        "mini-batch": fit(
            batch_size=32, learning_rate=jaxgd.by_epoch(decay(rate, 500)), epochs=500
        ),
        "nothing tuned": fit(),
    }
    print(f"{len(y)} rows, {x.shape[1]} features, target {y.name!r}")
    for mode, result in results.items():
        print(f"{mode:>13}: loss {result.loss:.6g} after {result.steps:,} steps, {result.status}")
    return results


if __name__ == "__main__":
    main(*sys.argv[1:])

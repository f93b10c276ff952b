"""Recovers a matrix of rank 4 from a third of its entries."""

import numpy as np
import optax

import jaxgd

rng = np.random.default_rng(0)
MATRIX = rng.normal(size=(300, 4)) @ rng.normal(size=(4, 200))
rows, columns = np.nonzero(rng.random(MATRIX.shape) < 1 / 3)
SEEN = rows, columns, MATRIX[rows, columns]
START = {"u": rng.normal(0, 0.1, (300, 4)), "v": rng.normal(0, 0.1, (200, 4))}


@jaxgd.per_example
def loss(p, row, column, value):
    return (p["u"][row] @ p["v"][column] - value) ** 2


def fit():
    return jaxgd.minimize(loss, START, SEEN, optimizer=optax.adam(0.01), batch_size=128, epochs=12)


def error(p):
    return np.std(p["u"] @ p["v"].T - MATRIX)


if __name__ == "__main__":
    print(f"root mean square error over all entries: {error(fit().params):.1e}")

"""Finds all four minima of Himmelblau's function from many starts at once."""

import numpy as np

import jaxgd

STARTS = np.random.default_rng(0).uniform(-5, 5, (32, 2))


def himmelblau(p):
    x, y = p
    return (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2


def fit():
    return jaxgd.sweep(himmelblau, None, starts=STARTS)


def minima(runs):
    return np.unique(np.asarray(runs.params)[runs.converged].round(2), axis=0)


if __name__ == "__main__":
    print(minima(fit()))

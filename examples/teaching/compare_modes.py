"""Batch, mini-batch and stochastic descent at one rate: smaller batches are sooner, and noisier."""

import matplotlib.pyplot as plt
import numpy as np

import jaxgd

x, noise = np.random.default_rng(0).normal(size=(2, 64))
DATA = x + 0.5, 1 + 2 * (x + 0.5) + noise


def loss(p, x, y):
    return (p["intercept"] + p["slope"] * x - y) ** 2 / 2


def main():
    start, options = (
        {"intercept": -2, "slope": 0},
        {"learning_rate": 0.05, "epochs": 60, "path": True},
    )
    sizes = {"batch": None, "mini-batch of 16": 16, "stochastic": 1}
    runs = {
        mode: jaxgd.minimize(loss, start, DATA, batch_size=size, **options)
        for mode, size in sizes.items()
    }
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    jaxgd.plot.path(runs, loss, DATA, ax=left)
    jaxgd.plot.loss(runs, ax=right)
    figure.savefig("compare_modes.png")
    return runs


if __name__ == "__main__":
    main()

"""At a constant rate, mini-batch descent circles the minimum. A decaying rate lets it settle."""

import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxgd

POINTS = np.random.default_rng(0).normal(size=(64, 2))


@jaxgd.per_example
def loss(centre, point):
    return ((centre - point) ** 2).sum() / 2


def main():
    rates = {"constant": lambda epoch: 0.3, "decaying": optax.exponential_decay(0.3, 10, 0.45)}
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    runs = {}
    for name, rate in rates.items():
        rate = jaxgd.by_epoch(rate)
        runs[name] = jaxgd.minimize(
            loss, np.ones(2), POINTS, batch_size=4, learning_rate=rate, epochs=60, path=True
        )
        jaxgd.plot.schedule(rate, 60, label=name, ax=axes[1])
    jaxgd.plot.path(runs, loss, POINTS, ax=axes[0])
    figure.savefig("circling.png")
    return runs


if __name__ == "__main__":
    main()

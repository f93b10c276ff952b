"""Squared error, log loss and cross-entropy, each as a function of one prediction."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxgd
from jaxgd import losses

COSTS = {  # each with the targets that it is fitted to
    "mean squared error": (losses.mean_squared_error, np.array([1.0, 2, 6])),
    "binary log loss": (losses.binary_cross_entropy, np.array([0, 1, 1, 1])),
    "categorical cross-entropy": (
        lambda logit, label: losses.categorical_cross_entropy(jnp.array([logit, 0, 0]), label),
        np.array([0, 0, 1, 2]),
    ),
}


def main():
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    runs = {}
    for ax, (name, (cost, targets)) in zip(axes, COSTS.items()):
        loss = jaxgd.per_example(cost)
        runs[name] = jaxgd.minimize(loss, -3, targets, learning_rate=0.3, path=True)
        jaxgd.plot.path(runs[name], loss, targets, ax=ax).set(title=name, xlabel="prediction")
    figure.savefig("cost_functions.png")
    return runs


if __name__ == "__main__":
    main()

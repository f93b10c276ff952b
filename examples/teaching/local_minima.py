"""Descent finds the minimum of the basin that it starts in, which may not be the lowest."""

import matplotlib.pyplot as plt
import numpy as np

import jaxgd


def two_basins(x):
    return x**4 - 5 * x**2 - 3 * x


def main():
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    runs = {
        f"from {start}": jaxgd.minimize(two_basins, start, learning_rate=0.02, path=True)
        for start in (-0.5, 0)
    }
    jaxgd.plot.path(runs, two_basins, ax=left)
    jaxgd.plot.sweep(
        jaxgd.sweep(two_basins, None, starts=np.linspace(-2, 2, 12), learning_rate=0.02), ax=right
    )
    figure.savefig("local_minima.png")
    return runs


if __name__ == "__main__":
    main()

"""A rate that is too small, about right, and too large. On x^2, rates above 1 diverge."""

import warnings

import matplotlib.pyplot as plt

import jaxgd


def bowl(x):
    return x**2


def main():
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    with warnings.catch_warnings(action="ignore", category=jaxgd.ConvergenceWarning):
        runs = {
            f"rate {rate}": jaxgd.minimize(bowl, 4, learning_rate=rate, epochs=40, path=True)
            for rate in (0.01, 0.3, 1.1)
        }
    jaxgd.plot.path(runs, bowl, ax=axes[0])
    jaxgd.plot.loss(runs, ax=axes[1])
    jaxgd.plot.rate_test(jaxgd.diagnostics.learning_rate_test(bowl, 4, steps=5), ax=axes[2])
    figure.savefig("learning_rates.png")
    print(runs["rate 1.1"].message)
    return runs


if __name__ == "__main__":
    main()

"""An Engel curve with its confidence band: what Belgian households spent on food in 1857.

The scatter grows with income, so the band comes from sandwich errors.
"""

import matplotlib.pyplot as plt
import numpy as np
import statsmodels.api as sm

import jaxgd

_HOUSEHOLDS = sm.datasets.engel.load_pandas().data
INCOME, FOOD = _HOUSEHOLDS["income"], _HOUSEHOLDS["foodexp"]
GRID = np.linspace(0, 5000, 201)


def curve(p, income):
    return p["ceiling"] * income / (p["half_way"] + income)


@jaxgd.least_squares
def loss(p, income, food):
    return curve(p, income) - food


def main():
    result = jaxgd.minimize(loss, {"ceiling": 2000.0, "half_way": 2000.0}, (INCOME, FOOD))
    errors = jaxgd.uncertainty(loss, result, (INCOME, FOOD), kind="sandwich")
    band = errors.of(lambda p: curve(p, GRID))

    figure, ax = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
    ax.scatter(INCOME, FOOD, s=8, color="0.45", label="households")
    ax.plot(GRID, band.estimates, label="fit")
    ax.fill_between(GRID, *band.interval(0.95), color="C0", alpha=0.25, lw=0, label="95% band")
    ax.set(xlabel="income (francs a year)", ylabel="spent on food (francs a year)")
    ax.legend(loc="upper left")
    figure.savefig("confidence_band.png")
    print(errors)
    return band


if __name__ == "__main__":
    main()

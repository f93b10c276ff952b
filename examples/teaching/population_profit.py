"""Profit against population, by 1,000 steps of batch descent.

    python examples/teaching/population_profit.py data.csv

The file has two columns, population and profit, separated by commas, semicolons or tabs. A row of
column names is optional.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxgd

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from examples.csv_table import read_table


def cost(theta, population, profit):
    return jaxgd.losses.half_mean_squared_error(theta[0] + theta[1] * population, profit)


def main(path):
    table = read_table(path)
    if table.shape[1] != 2:
        sys.exit(f"{path} must have two columns, population and profit, but has {table.shape[1]}.")
    data = table.iloc[:, 0].rename("population"), table.iloc[:, 1].rename("profit")
    result = jaxgd.minimize(cost, np.zeros(2), data, learning_rate=0.01, epochs=1000, path=True)
    print(result)

    figure = plt.figure(figsize=(12, 3.6), layout="constrained")
    jaxgd.plot.fit(
        *data, lambda x: result.params[0] + result.params[1] * x, ax=figure.add_subplot(131)
    )
    jaxgd.plot.loss(result, ax=figure.add_subplot(132))
    space = figure.add_subplot(133, projection="3d", computed_zorder=False)
    jaxgd.plot.path(result, cost, data, surface=True, ax=space)
    figure.savefig("population_profit.png")
    return result


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)

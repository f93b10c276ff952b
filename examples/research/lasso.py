"""The lasso on the diabetes data, beside scikit-learn's."""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Lasso

import jaxgd

DATA = load_diabetes(return_X_y=True)
START, STRENGTH = {"w": np.zeros(10), "b": 0.0}, 0.5


def loss(p, x, y):
    return jaxgd.losses.half_mean_squared_error(x @ p["w"] + p["b"], y)


def fit():
    return jaxgd.minimize(loss, START, DATA, constraints=jaxgd.Constraints(l1={"w": STRENGTH}))


def reference():
    return Lasso(STRENGTH, tol=1e-12).fit(*DATA).coef_


if __name__ == "__main__":
    print("jaxgd:       ", np.asarray(fit().params["w"]).round(2))
    print("scikit-learn:", reference().round(2))

"""A linear regression of 600,000 × 30 by batch, stochastic and mini-batch descent."""

import sys

import numpy as np

ROWS, FEATURES = 600_000, 30
MODES = ((ROWS, 0.1, 100), (1, 2e-5, 5), (100, 1e-3, 20))  # batch size, rate and epochs
rng = np.random.default_rng(5)
X = rng.standard_normal((ROWS, FEATURES), "f4")
Y = X @ rng.standard_normal(FEATURES, "f4") + rng.standard_normal(ROWS, "f4")
START = np.zeros(FEATURES, "f4")


def by_jaxgd():
    import jaxgd

    loss = jaxgd.per_example(lambda w, x, y: (x @ w - y) ** 2 / 2)
    for size, rate, epochs in MODES:
        options = {"batch_size": size, "learning_rate": rate, "epochs": epochs, "stop": None}
        yield jaxgd.minimize(loss, START, (X, Y), **options).params


def by_jax():
    import jax

    gradient = jax.grad(lambda w, x, y: ((x @ w - y) ** 2).mean() / 2)

    @jax.jit
    def epoch(w, order, rate, x, y):
        if order is None:
            return w - rate * gradient(w, x, y)
        step = lambda w, rows: (w - rate * gradient(w, x[rows], y[rows]), None)
        return jax.lax.scan(step, w, order)[0]

    data = jax.device_put((X, Y))
    for size, rate, epochs in MODES:
        w = START
        for _ in range(epochs):
            order = rng.permutation(ROWS).astype("i4").reshape(-1, size) if size < ROWS else None
            w = epoch(w, order, rate, *data)
        yield w


def by_numpy():
    """With the gradient derived by hand, and scikit-learn's compiled loop for single rows."""
    from sklearn.linear_model import SGDRegressor

    for size, rate, epochs in MODES:
        if size == 1:
            options = {"eta0": rate, "max_iter": epochs, "tol": None, "fit_intercept": False}
            yield SGDRegressor(penalty=None, learning_rate="constant", **options).fit(X, Y).coef_
            continue
        w = START.copy()
        for _ in range(epochs):
            for rows in rng.permutation(ROWS).reshape(-1, size) if size < ROWS else [None]:
                x, y = (X, Y) if rows is None else (X.take(rows, 0), Y.take(rows))
                w -= rate / size * ((x @ w - y) @ x)
        yield w


print(*(np.mean((X @ np.asarray(w) - Y) ** 2) for w in globals()[f"by_{sys.argv[1]}"]()))

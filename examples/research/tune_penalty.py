"""Tunes a ridge penalty on held-out data by differentiating through the fit."""

import jax.numpy as jnp
import numpy as np

import jaxgd

rng = np.random.default_rng(0)
x = rng.normal(size=(260, 30))
y = x @ rng.normal(0, 0.3, 30) + rng.normal(size=260)
TRAINING, HELD_OUT = (x[:60], y[:60]), (x[60:], y[60:])


def error(w, x, y):
    return jnp.mean((x @ w - y) ** 2)


def held_out_error(log_penalty):
    ridge = lambda w, x, y: error(w, x, y) + jnp.exp(log_penalty) * (w @ w)
    return error(jaxgd.minimize(ridge, np.zeros(30), TRAINING).params, *HELD_OUT)


def fit():
    return jaxgd.minimize(held_out_error, 0.0, learning_rate=2.0, max_steps=40, stop=None)


def closed_form(penalty):
    x, y = TRAINING
    return error(np.linalg.solve(x.T @ x / 60 + penalty * np.eye(30), x.T @ y / 60), *HELD_OUT)


if __name__ == "__main__":
    on_a_grid = min(np.geomspace(0.01, 10, 500), key=closed_form)
    print(
        f"best penalty: {np.exp(fit().params):.3f}; by a grid on the closed form: {on_a_grid:.3f}"
    )

"""Matrix factorisation with biases: two million ratings, and tables of 250,000 rows."""

import time

import numpy as np
import optax

import jaxgd

RANK, PENALTY = 8, 0.02


def ratings(count, rows):
    """Stars from biases, two hidden tastes and noise. A few users and items have most of them."""
    rng = np.random.default_rng(0)
    popularity = 1 / (np.arange(rows) + 10)
    users, items = rng.choice(rows, (2, count), p=popularity / popularity.sum())
    bias, taste = rng.normal(0, 0.4, (2, rows)), rng.normal(0, 0.7, (2, rows, 2))
    liking = bias[0, users] + bias[1, items] + (taste[0, users] * taste[1, items]).sum(1)
    return users, items, 3.5 + liking + rng.normal(0, 0.3, count)


def start(rows, mean):
    rng = np.random.default_rng(1)
    table = lambda: {"bias": np.zeros(rows), "taste": rng.normal(0, 0.03, (rows, RANK))}
    return {"mean": mean, "users": table(), "items": table()}


def squared_error(p, user, item, stars):
    users, items = p["users"], p["items"]
    liking = users["bias"][user] + items["bias"][item]
    return (p["mean"] + liking + (users["taste"][user] * items["taste"][item]).sum(1) - stars) ** 2


def loss(p, user, item, stars):
    # A penalty on the rows in use, not on whole tables, leaves the other rows' gradients at zero.
    sizes = (p["users"]["taste"][user] ** 2 + p["items"]["taste"][item] ** 2).sum(1)
    return squared_error(p, user, item, stars) + PENALTY * sizes


def fit(training, held_out, rows):
    return jaxgd.minimize(
        loss,
        start(rows, training[2].mean()),
        training,
        optimizer=jaxgd.lazy(optax.adam(0.01)),
        batch_size=256,
        epochs=10,
        extras=jaxgd.Extras(evaluate=squared_error),
        validation=jaxgd.Validation(held_out, patience=2),
    )


def main(count=2_000_000, rows=250_000):
    data = ratings(count + count // 20, rows)
    training, held_out = zip(*(np.split(column, [count]) for column in data))
    began = time.perf_counter()
    result = fit(training, held_out, rows)
    seconds = (time.perf_counter() - began) / result.epochs
    error = float(squared_error(result.params, *held_out).mean() ** 0.5)
    baseline = np.mean((held_out[2] - training[2].mean()) ** 2) ** 0.5
    print(f"{result.epochs} epochs at {seconds:.1f} s each, compiling included")
    print(f"held-out root mean square error: {error:.3f}; predicting the mean: {baseline:.3f}")
    return error, baseline


if __name__ == "__main__":
    main()

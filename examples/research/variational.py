"""Variational inference for the mean of normal data, whose exact posterior is known."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm

import jaxgd

OBSERVED = np.random.default_rng(0).normal(2, 1, 24)
POSTERIOR = {"mean": OBSERVED.sum() / 25, "scale": 25**-0.5}
START = {"mean": 0.0, "scale": 1.0}
OPTIMIZER = optax.adam(optax.cosine_decay_schedule(0.05, 5000))


def evidence_bound(p, key):
    draws = p["mean"] + p["scale"] * jax.random.normal(key, (32, 1))
    expected = norm.logpdf(draws).mean() + norm.logpdf(OBSERVED, draws).sum(1).mean()
    return expected + jnp.log(p["scale"])


def fit():
    options = {"extras": jaxgd.Extras(key=True), "constraints": jaxgd.Constraints(positive="scale")}
    return jaxgd.maximize(evidence_bound, START, optimizer=OPTIMIZER, max_steps=5000, **options)


if __name__ == "__main__":
    print(fit(), f"exact: mean {POSTERIOR['mean']:.4f}, scale {POSTERIOR['scale']}", sep="\n")

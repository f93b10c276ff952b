"""Maximum likelihood for a normal distribution, whose scale must stay positive."""

import numpy as np
from jax.scipy.stats import norm

import jaxgd

SAMPLE = np.random.default_rng(0).normal(5, 0.2, 10_000)
START = {"mean": 0.0, "scale": 1.0}


def log_likelihood(p, x):
    return norm.logpdf(x, p["mean"], p["scale"])


def fit():
    positive = jaxgd.Constraints(positive="scale")
    return jaxgd.maximize(log_likelihood, START, SAMPLE, constraints=positive)


if __name__ == "__main__":
    print(fit(), f"closed form: mean {SAMPLE.mean():.6f}, scale {SAMPLE.std():.6f}", sep="\n")

"""Gradient ascent: the chance of heads that makes 7 heads in 10 tosses most likely."""

import jax.numpy as jnp

import jaxgd


def log_likelihood(p):
    return 7 * jnp.log(p["chance"]) + 3 * jnp.log1p(-p["chance"])


def main():
    result = jaxgd.maximize(log_likelihood, {"chance": 0.2}, learning_rate=0.004, path=True)
    ax = jaxgd.plot.path(result, log_likelihood)
    ax.set_ylabel("log likelihood")
    ax.figure.set_size_inches(5.5, 3.6)
    ax.figure.savefig("ascent.png")
    print(result)
    return result


if __name__ == "__main__":
    main()

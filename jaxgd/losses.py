"""Common losses, averaged over rows and finite at extreme values.

A column `(n, 1)` and a vector `(n,)` are taken to be the same; other unequal shapes are refused.
"""

import chex
import jax
import jax.numpy as jnp
import optax

__all__ = [
    "binary_cross_entropy",
    "categorical_cross_entropy",
    "half_mean_squared_error",
    "kl_divergence",
    "mean_squared_error",
]


def mean_squared_error(predictions: chex.Numeric, targets: chex.Numeric) -> jax.Array:
    """`mean((predictions - targets) ** 2)`."""
    errors = jnp.subtract(*_paired(predictions, targets))
    return jnp.real(errors * jnp.conj(errors)).mean()


def half_mean_squared_error(predictions: chex.Numeric, targets: chex.Numeric) -> jax.Array:
    """Half the mean squared error, whose gradient has no factor of two."""
    return mean_squared_error(predictions, targets) / 2


def binary_cross_entropy(logits: chex.Numeric, labels: chex.Numeric) -> jax.Array:
    """The log loss of `sigmoid(logits)`, for labels from 0 to 1."""
    logits, labels = _paired(logits, labels)
    return optax.losses.sigmoid_binary_cross_entropy(_finite(logits), labels).mean()


def categorical_cross_entropy(logits: chex.Numeric, labels: chex.Numeric) -> jax.Array:
    """The cross-entropy of `softmax(logits)` over the last axis.

    `labels` holds class numbers, or probabilities in the shape of `logits`. A class number that
    is out of range gives NaN.
    """
    logits, labels = _finite(_as_float(logits)), jnp.asarray(labels)
    if labels.shape != logits.shape:
        classes = jnp.arange(logits.shape[-1])
        chosen = _paired(logits[..., 0], labels)[1][..., None] == classes
        labels = jnp.where(chosen.any(-1, keepdims=True), chosen, jnp.nan)
    return optax.losses.softmax_cross_entropy(logits, labels.astype(logits.dtype)).mean()


def kl_divergence(p: chex.Numeric, q: chex.Numeric) -> jax.Array:
    """`KL(p || q) = sum(p * log(p / q))` over the last axis, for probabilities.

    Inside the logarithms, probabilities are at least 1e-18 (1e-153 in float64), so that zeros give
    a finite value and gradient.
    """
    p, q = _paired(p, q)
    least = jnp.finfo(p.dtype).tiny ** 0.5 * 10
    log = lambda probabilities: jnp.log(jnp.maximum(probabilities, least))
    return jnp.atleast_1d(p * (log(p) - log(q))).sum(-1).mean()


def _as_float(values: chex.Numeric) -> jax.Array:
    array = jnp.asarray(values)
    return array.astype(jnp.promote_types(jnp.result_type(array, float), jnp.float32))


def _finite(logits: jax.Array) -> jax.Array:
    """Infinite logits would give 0 * inf."""
    large = jnp.finfo(logits.dtype).max ** 0.75
    return jnp.where(jnp.isinf(logits), jnp.sign(logits) * large, logits)


def _paired(first: chex.Numeric, second: chex.Numeric) -> tuple[jax.Array, jax.Array]:
    a, b = _as_float(first), _as_float(second)
    if a.shape == (*b.shape, 1):
        return a[..., 0], b
    if b.shape == (*a.shape, 1):
        return a, b[..., 0]
    if a.shape != b.shape and a.ndim and b.ndim:
        raise ValueError(f"Predictions of shape {a.shape} do not match targets of shape {b.shape}.")
    return a, b

"""A convolutional network and a transformer, on synthetic data that they can learn."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.problems.training import Task

VOCABULARY, LENGTH, WIDTH = 256, 32, 64


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        for channels in (16, 32):
            x = nn.avg_pool(nn.relu(nn.Conv(channels, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(64)(x.reshape(len(x), -1))))


class Transformer(nn.Module):
    """Two causal layers, normalised before each block."""

    @nn.compact
    def __call__(self, tokens):
        positions = self.param("positions", nn.initializers.normal(0.02), (LENGTH, WIDTH))
        x, mask = nn.Embed(VOCABULARY, WIDTH)(tokens) + positions, nn.make_causal_mask(tokens)
        for _ in range(2):
            x += nn.MultiHeadAttention(num_heads=4)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


def _classification(model, x, labels, size, epochs):
    def loss(params, x, labels):
        values = optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), labels)
        return values.reshape(len(x), -1).mean(1)

    data = jnp.asarray(x), jnp.asarray(labels)
    return Task(loss, jax.jit(model.init)(jax.random.key(0), data[0][:1]), data, size, epochs)


def images(rows, size, epochs):
    """Ten faint patterns of 28 × 28 under noise."""
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=rows)
    x = rng.normal(0, 0.1, (10, 28, 28, 1))[labels] + rng.normal(size=(rows, 28, 28, 1))
    return _classification(Convolutional(), x, labels, size, epochs)


def sequences(rows, size, epochs):
    """The next token of a random walk."""
    rng = np.random.default_rng(0)
    walks = rng.integers(VOCABULARY, size=(rows, 1)) + rng.integers(
        4, size=(rows, LENGTH + 1)
    ).cumsum(1)
    tokens = walks % VOCABULARY
    return _classification(Transformer(), tokens[:, :-1], tokens[:, 1:], size, epochs)

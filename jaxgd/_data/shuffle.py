"""Random permutations that can be read at any position, with no sort and no stored table."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Array, Scalar

_RANKED_UP_TO = 128


def mix(bits: Scalar) -> Scalar:
    """A bijection of uint32 in which every input bit affects every output bit."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    return bits ^ (bits >> 16)


def shuffled(seed: Array, epoch: jax.Array, positions: jax.Array, rows: int) -> jax.Array:
    """The rows at `positions` (each below `rows`) of this epoch's permutation."""
    key = mix(mix(mix(seed[0] + np.uint32(0x9E3779B9)) ^ seed[1]) + epoch.astype(jnp.uint32))
    walk = _by_rank if rows <= _RANKED_UP_TO else _by_feistel
    return walk(key, positions.astype(jnp.uint32), rows).astype(jnp.int32)


def _by_rank(key: jax.Array, positions: jax.Array, rows: int) -> jax.Array:
    """Ranks distinct random tickets: quadratic, but uniform where a cipher is too small to be."""
    tickets = mix(mix(jnp.arange(rows, dtype=jnp.uint32)) ^ key)
    return (tickets < mix(mix(positions) ^ key)[..., None]).sum(-1, dtype=jnp.int32)


def _by_feistel(key: jax.Array, positions: jax.Array, rows: int) -> jax.Array:
    """Enciphers positions on a grid just big enough, again if they land outside the data."""
    width = math.isqrt(rows) + 1 & ~1  # even, or only even permutations could come out
    height = -(-rows // width)
    round_keys = mix(key + mix(jnp.arange(1, 9 if rows < 4096 else 7, dtype=jnp.uint32)))

    def shift(value: jax.Array, by: jax.Array, modulus: int) -> jax.Array:
        value = value + ((mix(by) >> 16) * np.uint32(modulus) >> 16)
        return jnp.minimum(value, value - np.uint32(modulus))  # the difference wraps if too small

    def encipher(cell: jax.Array) -> jax.Array:
        row = jax.lax.div(cell, np.uint32(width))
        column = cell - row * np.uint32(width)
        for first in range(0, len(round_keys), 2):
            row = shift(row, column ^ round_keys[first], height)
            column = shift(column, row ^ round_keys[first + 1], width)
        return row * np.uint32(width) + column

    def walk(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        cell, fresh = carry
        return jnp.where(fresh | (cell >= rows), encipher(cell), cell), jnp.array(False)

    unfinished = lambda carry: carry[1] | (carry[0].max() >= rows)
    return jax.lax.while_loop(unfinished, walk, (positions, jnp.array(True)))[0]

"""Fixed random vectors, the same on the host and far cheaper to compile than `jax.random`."""

import numpy as np

from jaxgd._backend import Array, Scalar, namespace
from jaxgd._data.shuffle import mix


def random_vector(salt: Scalar, like: Array) -> Array:
    """Uniform on (-1, 1), so orthogonal to no direction that a model is likely to have."""
    xp = namespace(like)
    salted = xp.asarray([salt]).astype(xp.uint32) + np.uint32(0x9E3779B9)
    bits = mix(mix(xp.arange(len(like), dtype=xp.uint32)) ^ mix(salted)) >> 9
    return (bits.astype(like.dtype) + 0.5) * -(2**-22) + 1


def random_signs(salt: Scalar, like: Array) -> Array:
    return namespace(like).sign(random_vector(salt, like))

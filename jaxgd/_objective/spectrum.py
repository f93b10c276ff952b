"""The Hessian's extreme eigenvalues, in the user's own units unless a scale is given."""

import jax
import jax.numpy as jnp

from jaxgd._data.shuffle import random_signs
from jaxgd._objective.landscape import Landscape


def extreme_curvatures(
    landscape: Landscape, x: jax.Array, products: int, scale: jax.Array | float = 1.0
) -> tuple[jax.Array, jax.Array]:
    """(least, greatest): exact with no more parameters than `products`, else by Lanczos."""
    times = lambda vectors: scale * landscape.hessian_times(x, scale * vectors)
    if landscape.size <= products:
        matrix = times(jnp.eye(landscape.size, dtype=x.dtype))
    else:

        def lanczos(carry: tuple, _: None) -> tuple[tuple, tuple]:
            vector, previous, coupling = carry
            image = times(vector)
            diagonal = vector @ image
            rest = image - diagonal * vector - coupling * previous
            coupling = jnp.linalg.norm(rest)
            exhausted = coupling <= 16 * landscape.eps * jnp.linalg.norm(image)
            carry = jnp.where(exhausted, start, rest / coupling), vector, ~exhausted * coupling
            return carry, (diagonal, carry[2])

        start = random_signs(0, x.shape, x.dtype) / landscape.size**0.5
        first = (start, jnp.zeros_like(x), jnp.zeros((), x.dtype))
        diagonal, coupling = jax.lax.scan(lanczos, first, length=products)[1]
        matrix = jnp.diag(diagonal) + jnp.diag(coupling[:-1], 1) + jnp.diag(coupling[:-1], -1)
    curvatures = jnp.linalg.eigvalsh(matrix)
    return curvatures[0], curvatures[-1]

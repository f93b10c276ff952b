"""Equality and inequality constraints as one vector function, and its compiled derivatives."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._data import devices
from jaxgd._objective.precision import full_precision
from jaxgd._staging.analysis import profile
from jaxgd._staging.traced import Traced
from jaxgd._trees import Leaves, pytree, static


@pytree
class Relations:
    """`function(params)` is a vector. Its first entries must be zero, and the rest not negative."""

    function: Traced
    equalities: int = static()
    names: tuple[str, ...] = static()  # of each entry, by its place in what the user returned
    resolution: float = static()  # the coarsest machine epsilon of what it takes and returns

    @property
    def is_equality(self) -> np.ndarray:
        return np.arange(len(self.names)) < self.equalities

    @property
    def is_twice_differentiable(self) -> bool:
        found = profile(self.function.program)
        return not (found.has_callback or found.has_custom_vjp)


def values_and_jacobian(relations: Relations, params: Leaves) -> tuple[jax.Array, Leaves]:
    """Each leaf of the Jacobian has a leading axis of constraints."""
    with full_precision(devices.best_platform()):
        values, pull_back = jax.vjp(relations.function, params)
        return values, jax.vmap(pull_back)(jnp.eye(len(values), dtype=values.dtype))[0]


def hessian_products(
    relations: Relations, params: Leaves, multipliers: jax.Array, vectors: Leaves
) -> Leaves:
    """Of the constraints weighted by `multipliers`, with `vectors` along their first axis."""
    slope = jax.grad(lambda params: multipliers @ relations.function(params))
    with full_precision(devices.best_platform()):
        return jax.vmap(lambda vector: jax.jvp(slope, (params,), (vector,))[1])(vectors)

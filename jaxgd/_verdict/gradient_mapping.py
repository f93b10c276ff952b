"""The landscape of a loss under a general projection or proximal map."""

import jax
import jax.numpy as jnp

from jaxgd._objective.landscape import Landscape
from jaxgd._objective.spectrum import extreme_curvatures


class ProjectedLandscape(Landscape):
    """Has the gradient mapping `(x - prox(x - rate * gradient)) / rate` for its gradient.

    That vanishes exactly where the constrained loss is stationary.
    """

    def __init__(self, plain: Landscape, x: jax.Array) -> None:
        super().__init__(plain.loss, plain.limits, plain.like)
        self._plain = plain
        value, self._gradient = plain.value_and_gradient(x)
        steepest = jnp.abs(jnp.stack(extreme_curvatures(plain, x, 12))).max()
        # The second term serves a linear loss, which has no curvature to set a rate by.
        steepest += jnp.linalg.norm(self._gradient) / jnp.maximum(jnp.linalg.norm(x), self.eps)
        self._rate = jnp.where(steepest > 0, 0.5 / steepest, 1).astype(value.dtype)

    def _proximal(self, x: jax.Array) -> jax.Array:
        return self.flatten(self.limits.proximal(self.unflatten(x), self._rate))

    def _value_and_gradient(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        _, gradient = self._plain.value_and_gradient(x)
        moved = x - self._rate * gradient
        # Written so that a gradient too small to move `x` is not rounded to zero.
        mapping = gradient + (moved - self._proximal(moved)) / self._rate
        return self._plain.value(self.feasible(x)), mapping

    def hessian_times(self, x: jax.Array, vectors: jax.Array) -> jax.Array:
        """At the point given to the constructor; the outer factor makes the product symmetric."""
        descend = lambda v: v - self._rate * self._plain.hessian_times(x, v)
        moved = x - self._rate * self._gradient
        through = lambda v: jax.jvp(self._proximal, (moved,), (v,))[1]
        through = through if vectors.ndim == 1 else jax.vmap(through)
        return descend(vectors - through(descend(vectors))) / self._rate

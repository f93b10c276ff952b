"""The part of a least-squares loss's Hessian that needs only first derivatives: JᵀJ.

It is always applied as Jᵀ(Jv). Along near-eigenvectors that keeps the accuracy of a QR
factorisation of J, whereas forming JᵀJ first would square the condition number.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxgd._backend import Array
from jaxgd._objective import derivatives, jacobians
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.linearisation import Linearisation
from jaxgd._objective.loss import Context, Loss, Objective
from jaxgd._objective.precision import full_precision
from jaxgd._staging.cache import bound
from jaxgd._trees import Leaves

_LARGEST_JACOBIAN = 2**26  # elements; past this, products are taken without holding it
_THIN = 16  # columns; XLA multiplies so few twice as fast by one vector after another


class GaussNewtonLandscape(Landscape):
    """Its values and gradients are the loss's own, and its Hessian is JᵀJ."""

    @classmethod
    def of(cls, landscape: Landscape) -> "GaussNewtonLandscape":
        return cls(landscape.loss, landscape.limits, landscape.like)

    def pulled_back(self, x: Array, y: Array) -> Array:
        """The gradient that the residuals at `y` would give with the Jacobian at `x`."""
        if self._is_linearised:
            residuals = self._linearised(y)[0]
            return residuals @ self._linearised(x)[1] / len(residuals)
        return self.flatten(self._pullback(self.unflatten(x), self.unflatten(y)))

    @functools.cached_property
    def _pullback(self) -> bound[Leaves]:
        return derivatives.products_program(_pulled_back, self.loss, self.like, 1)

    def hessian_times(self, x: Array, vectors: Array, scale: Array | None = None) -> Array:
        if self._is_linearised:
            jacobian = self._linearised(x)[1]
            return (vectors @ jacobian.T) @ jacobian / len(jacobian)
        rows = self.xp.atleast_2d(vectors)
        products = self._products(self.unflatten(x), self.unflatten(rows))
        return self.flatten(products, rows.shape[:1]).reshape(vectors.shape)

    def _linearised(self, x: Array) -> tuple[Array, Array]:
        """The residuals and their Jacobian."""
        found: Linearisation = self._gradient(self.unflatten(x))
        residuals = np.asarray(found.residuals, self.dtype)
        return residuals, self.flatten(found.jacobian, residuals.shape)

    def compile_products_ahead(self, count: int) -> None:
        if not self._is_linearised:
            super().compile_products_ahead(count)

    @functools.cached_property
    def _products(self) -> bound[Leaves]:
        return derivatives.products_program(gauss_newton_products, self.loss, self.like, self.size)


def has_no_pushforward(objective: Objective) -> bool:
    """A backward rule with a loop or a callback in it, as an ODE solver's, cannot be transposed."""
    return objective.has_custom_vjp and (objective.has_while or objective.has_callback)


def _pulled_back(loss: Loss, params: Leaves, elsewhere: Leaves) -> Leaves:
    objective = loss.objective

    def on_chunk(chunk: Leaves, context: Context) -> Leaves:
        there = objective.residuals(elsewhere, chunk, context)
        product = lambda params: ((objective.residuals(params, chunk, context) * there).mean(), ())
        return list(map(jnp.conj, jacobians.gradient_of(product, params, objective.has_while)[0]))

    with full_precision(objective.platform):
        return loss.average(on_chunk)


def gauss_newton_products(loss: Loss, params: Leaves, vectors: Leaves) -> Leaves:
    """JᵀJ times each of `vectors` along their first axis, over the number of residuals."""
    objective, at_once = loss.objective, derivatives.products_at_once(loss)
    flat, unravel = ravel_pytree(params)

    def on_chunk(chunk: Leaves, context: Context) -> Leaves:
        residuals = lambda params, rows=chunk: objective.residuals(params, rows, context)
        count = jax.eval_shape(residuals, params).size
        if has_no_pushforward(objective):
            by_rows = functools.partial(jacobians.jacobian_by_rows, params=params, at_once=at_once)
            # Independent rows are pulled back all together, not one pass for each.
            of_row = lambda row: by_rows(lambda p: residuals(p, [leaf[None] for leaf in row]))
            jacobian = jax.vmap(of_row)(chunk) if objective.per_example else by_rows(residuals)
            return through(jacobian.reshape(count, -1).T)

        in_reverse = objective.has_custom_vjp
        linearize = jacobians.pushforward_in_reverse if in_reverse else jacobians.pushforward
        push = linearize(residuals, params)
        is_whole = len(vectors[0]) == flat.size and flat.size * count <= _LARGEST_JACOBIAN
        if (is_whole and not jnp.iscomplexobj(flat)) or objective.has_while:
            return through(jacobians.jacobian_by_columns(push, params, at_once))
        pull_back = jax.vjp(residuals, params)[1]
        times = lambda vector: [jnp.conj(x) for x in pull_back(push(vector) / count)[0]]
        return jacobians.on_each(times, vectors, at_once)

    def through(transposed: jax.Array) -> Leaves:
        size, count = transposed.shape
        times = lambda vector: transposed.conj() @ (ravel_pytree(vector)[0] @ transposed).real
        is_thin = objective.platform == "cpu" and size <= _THIN and count >= derivatives.LONG
        products = jacobians.on_each(times, vectors, 1 if is_thin else len(vectors[0]))
        return jax.vmap(unravel)((products / count).astype(flat.dtype))

    with full_precision(objective.platform):
        return loss.average(on_chunk)

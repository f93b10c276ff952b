"""The loss as a function of one real vector, for the code that reasons about curvature."""

import dataclasses
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._data.rows import Resident
from jaxgd._objective.limits import Limits, Region, region
from jaxgd._objective.loss import Context, Loss, full_precision
from jaxgd._trees import Leaves, cast_like

_WORKING_ELEMENTS = 2**24


def real_size(params: Leaves) -> int:
    return sum(math.prod(leaf.shape) * (1 + (leaf.dtype.kind == "c")) for leaf in params)


class Landscape:
    def __init__(self, loss: Loss, limits: Limits, like: Leaves) -> None:
        self.loss, self.limits, self.like = loss, limits, like
        self.size = real_size(like)
        dtypes = [jnp.finfo(leaf.dtype).dtype for leaf in (*like, loss.objective.outputs.value)]
        self.dtype = np.result_type(*dtypes)
        self.eps = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
        self._once: dict[str, Callable[..., Any]] = {
            "value": jax.jit(self._value),
            "value_and_gradient": jax.jit(self._value_and_gradient),
        }

    def full_precision(self) -> AbstractContextManager[Any]:
        return full_precision(self.loss.objective.platform)

    def flatten(self, leaves: Leaves) -> jax.Array:
        parts = []
        for leaf, like in zip(leaves, self.like):
            leaf = jnp.broadcast_to(leaf, like.shape).ravel()
            parts += [leaf.real, leaf.imag] if like.dtype.kind == "c" else [leaf]
        return jnp.concat(parts).astype(self.dtype)

    def unflatten(self, x: jax.Array) -> Leaves:
        ends = np.cumsum([real_size([like]) for like in self.like])
        leaves = []
        for part, like in zip(jnp.split(x, ends[:-1]), self.like):
            part = jax.lax.complex(*jnp.split(part, 2)) if like.dtype.kind == "c" else part
            leaves.append(part.reshape(like.shape))
        return cast_like(leaves, self.like)

    def value(self, x: jax.Array) -> jax.Array:
        """The loss with its penalty."""
        return self._once["value"](x)

    def value_and_gradient(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The loss with its penalty, and the gradient without."""
        return self._once["value_and_gradient"](x)

    def _value(self, x: jax.Array) -> jax.Array:
        params = self.unflatten(x)
        return (self.loss.outputs(params).value + self.limits.penalty(params)).astype(self.dtype)

    def _value_and_gradient(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        params = self.unflatten(x)
        outputs, gradient = self.loss.outputs_and_gradient(params)
        value = outputs.value + self.limits.penalty(params)
        return value.astype(self.dtype), self.flatten(gradient)

    def feasible(self, x: jax.Array) -> jax.Array:
        return self.flatten(self.limits.feasible(self.unflatten(x)))

    def region(self, x: jax.Array, gradient: jax.Array) -> Region:
        limits = self.limits
        if limits.lower is None or limits.upper is None:
            unbounded = jnp.full_like(x, jnp.inf)
            return Region(gradient, jnp.ones(x.shape, bool), -unbounded, unbounded)
        l1 = 0.0 if limits.l1 is None else self.flatten(limits.l1)
        return region(x, gradient, self.flatten(limits.lower), self.flatten(limits.upper), l1)

    def hessian_times(self, x: jax.Array, vectors: jax.Array) -> jax.Array:
        """The Hessian times one vector, or each row of a matrix, in one pass over the data."""
        loss = self.loss.with_trusted_gradient().in_plain_chunks()
        objective = loss.objective
        at_once = max(1, _WORKING_ELEMENTS // max(objective.widest(loss.rows.count), 1))

        def on_chunk(chunk: Leaves, context: Context) -> jax.Array:
            def gradient(x: jax.Array) -> jax.Array:
                return self.flatten(
                    objective.mean_and_gradient(self.unflatten(x), chunk, context)[1]
                )

            def times(vector: jax.Array) -> jax.Array:
                if objective.uses("has_custom_vjp", "has_callback"):
                    return self._by_differences(gradient, x, vector)
                return jax.jvp(gradient, (x,), (vector,))[1]

            if vectors.ndim == 1:
                return times(vectors)
            if objective.uses("has_callback"):
                return jax.lax.map(times, vectors)
            if at_once >= len(vectors):
                return jax.vmap(times)(vectors)
            return jax.lax.map(times, vectors, batch_size=at_once)

        return loss.average(on_chunk)

    def _by_differences(
        self, gradient: Callable[[jax.Array], jax.Array], x: jax.Array, vector: jax.Array
    ) -> jax.Array:
        """For gradients that JAX cannot differentiate again."""
        typical = jnp.abs(x) + 1e-2 * jnp.abs(x).mean()
        reach = jnp.max(jnp.abs(vector) / jnp.where(typical > 0, typical, 1))
        step = self.eps ** (1 / 3) / jnp.where(reach > 0, reach, 1)
        return (gradient(x + step * vector) - gradient(x - step * vector)) / (2 * step)

    def on_sample(self, rows: int) -> "Landscape":
        assert isinstance(self.loss.rows, Resident)
        loss = dataclasses.replace(self.loss, rows=self.loss.rows.sample(rows))
        return Landscape(loss, self.limits, self.like)

"""What a loss receives in place of a SciPy sparse matrix."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgd._staging.gathering import take
from jaxgd._trees import pytree, static


@pytree
class SparseRows:
    """One sparse row or a batch of them, as a loss receives it. It supports `x @ w`.

    Attributes:
        values: The stored entries of each row, padded with zeros.
        columns: The column of each.
        width: The number of columns.
    """

    values: jax.Array
    columns: jax.Array
    width: int = static()

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.width)

    def __matmul__(self, dense: Any) -> jax.Array:
        dense = jnp.asarray(dense)
        if dense.ndim not in (1, 2) or len(dense) != self.width:
            raise TypeError(f"Cannot multiply sparse rows {self.shape} by an array {dense.shape}.")
        return self._times(dense)

    def _times(self, dense: jax.Array) -> jax.Array:
        picked = take(dense, self.columns)
        if dense.ndim == 1:
            return (self.values * picked).sum(-1)
        return (self.values[..., None] * picked).sum(-2)

    def todense(self) -> jax.Array:
        """Just these rows as a dense array."""
        scatter = lambda values, at: jnp.zeros(self.width, values.dtype).at[at].add(values)
        return jnp.vectorize(scatter, signature="(k),(k)->(d)")(self.values, self.columns)

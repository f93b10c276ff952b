"""Data as the compiled loop sees it: rows that can be read in order or in an epoch's order."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgd._backend import Array, is_key
from jaxgd._data import devices
from jaxgd._data.shuffle import shuffled
from jaxgd._staging.cache import compiled
from jaxgd._staging.gathering import rows_at
from jaxgd._trees import Leaves, pytree, static

# Bytes. Such rows are read at full speed one at a time, so gathering ahead only adds a copy.
WIDE_ROW = 2048


class Rows(Protocol):
    @property
    def count(self) -> int: ...

    def slice(self, start: jax.Array | int, size: int) -> Leaves:
        """`size` rows in stored order."""

    def batches(
        self, seed: Array | None, epoch: jax.Array, start: jax.Array, number: int, size: int
    ) -> Leaves:
        """`number` batches from position `start` of an epoch; no seed means stored order.

        Each is opaque until `as_batch`. Positions past the end hold rows that are never used.
        """

    def as_batch(self, leaves: Leaves) -> "Resident":
        """One of those batches, as rows of its own."""


@pytree
class Resident:
    """Rows held on the device. With no leaves, the one empty row of a loss that has no data."""

    leaves: Leaves
    mesh: Mesh | None = static(default=None)

    @property
    def count(self) -> int:
        return self.leaves[0].shape[0] if self.leaves else 1

    def slice(self, start: jax.Array | int, size: int) -> Leaves:
        cut = lambda leaf: jax.lax.dynamic_slice_in_dim(
            leaf, start, size, allow_negative_indices=False
        )
        return [self._spread(leaf if size == self.count else cut(leaf)) for leaf in self.leaves]

    def batches(
        self, seed: Array | None, epoch: jax.Array, start: jax.Array, number: int, size: int
    ) -> Leaves:
        offsets = jnp.arange(number * size, dtype=jnp.int32)
        positions = start + jnp.minimum(offsets, self.count - 1 - start)
        chosen = positions if seed is None else shuffled(seed, epoch, positions, self.count)
        chosen = chosen.reshape(number, size)
        return [chosen] if self._is_wide else self._whole(self._take(chosen))

    def as_batch(self, leaves: Leaves) -> "Resident":
        return Resident(self._whole(self._take(leaves[0]) if self._is_wide else leaves), self.mesh)

    @property
    def _is_wide(self) -> bool:
        return sum(x.size * x.dtype.itemsize for x in self.leaves) >= WIDE_ROW * self.count

    def _whole(self, leaves: Leaves) -> Leaves:
        # Whole on every device until the loss takes its share, or XLA would exchange rows.
        return [self._spread(leaf, split=False) for leaf in leaves]

    def sample(self, size: int) -> "Resident":
        """A fixed random subset: one row from each of `size` equal stretches."""
        edges = np.linspace(0, self.count, size + 1).astype(np.int32)
        chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:], dtype=np.int32)
        if all(map(_is_in_host_memory, self.leaves)):
            return Resident([np.asarray(leaf)[chosen] for leaf in self.leaves])
        return Resident(compiled(Resident._take)(self, chosen), self.mesh)

    def _take(self, chosen: Array) -> Leaves:
        return [rows_at(leaf, chosen) for leaf in self.leaves]

    def _spread(self, array: jax.Array, split: bool = True) -> jax.Array:
        if self.mesh is None:
            return array
        spec = PartitionSpec(self.mesh.axis_names if split else None)
        return jax.lax.with_sharding_constraint(array, NamedSharding(self.mesh, spec))


def _is_in_host_memory(leaf: jax.Array) -> bool:
    is_concrete = not isinstance(leaf, jax.core.Tracer) and not is_key(leaf)
    return is_concrete and devices.is_on_host(leaf)

"""Rows in memory, of which each device holds only its share."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxgd._backend import Array
from jaxgd._data.rows import Resident
from jaxgd._staging.cache import compiled
from jaxgd._trees import Leaves, pytree, static


@pytree
class Sharded(Resident):
    """Its batches are those of one device, so the devices exchange the rows of each block."""

    padding: int = static(default=0)  # rows at the end, so that the shares are equal

    @property
    def count(self) -> int:
        return self.leaves[0].shape[0] - self.padding

    def slice(self, start: jax.Array | int, size: int) -> Leaves:
        if size == self.count:  # XLA pads an uneven division in the same way, so no row moves
            return [self._spread(leaf[:size]) for leaf in self.leaves]
        # XLA would meet a dynamic slice by gathering the whole array on every device.
        return list(map(self._spread, self._take(start + jnp.arange(size, dtype=jnp.int32))))

    def _take(self, chosen: Array) -> Leaves:
        return compiled(_exchanged)(self, chosen)


def _exchanged(rows: Sharded, chosen: Array) -> Leaves:
    """Each device gives the chosen rows that it has and zeros for the rest, and all are summed."""
    assert rows.mesh is not None
    axes, whole = rows.mesh.axis_names, PartitionSpec()

    def on_device(shares: Leaves, chosen: Array) -> Leaves:
        local = chosen - jax.lax.axis_index(axes) * len(shares[0])
        is_here = (local >= 0) & (local < len(shares[0]))
        own = [
            jnp.where(jnp.expand_dims(is_here, range(local.ndim, x.ndim)), x, jnp.zeros_like(x))
            for x in Resident(shares)._take(jnp.where(is_here, local, 0))
        ]
        return [leaf.astype(like.dtype) for leaf, like in zip(jax.lax.psum(own, axes), shares)]

    specs = PartitionSpec(axes), whole
    return jax.shard_map(on_device, mesh=rows.mesh, in_specs=specs, out_specs=whole)(
        rows.leaves, chosen
    )

"""Chooses where a run happens, and moves its arrays there."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgd._backend import is_key
from jaxgd._data import plan
from jaxgd._data.buffers import aligned
from jaxgd._staging.meshes import automatic, replicated, sharding_of
from jaxgd._trees import Leaves, Tree, is_traced

_ADOPTED_FROM = 2**22  # bytes


@dataclasses.dataclass(frozen=True)
class Placement:
    platform: str
    device: Any = None  # None, with no mesh: wherever JAX puts things
    mesh: Mesh | None = None

    def put(self, tree: Tree) -> Tree:
        """Moves what the user has not placed. Small host arrays travel with each call instead."""
        return jax.tree.map(self._put, tree)

    def copy(self, tree: Tree) -> Tree:
        """The same, in memory that nobody else holds. A call copies host arrays in any case."""
        fresh = lambda leaf: jax.device_put(
            leaf, leaf.sharding if leaf.committed else None, may_alias=False
        )
        is_placed = self.device is not None or self.mesh is not None
        tree = self.put(tree) if is_placed else tree
        return jax.tree.map(lambda leaf: fresh(leaf) if isinstance(leaf, jax.Array) else leaf, tree)

    def for_user(self, tree: Tree) -> Tree:
        """JAX arrays, where the run happened."""
        return jax.device_put(tree, self.device) if self.mesh is None else tree

    def as_default(self) -> contextlib.AbstractContextManager[Any]:
        """So that a program whose arguments are all on the host runs here too."""
        return contextlib.nullcontext() if self.device is None else jax.default_device(self.device)

    def put_rows(self, leaves: Leaves, split: bool) -> Leaves:
        """With `split`, each device holds only its share of the rows."""
        if self.mesh is None or not split or leaves[0].shape[0] % self.mesh.size:
            return [self._put(leaf, always=True) for leaf in leaves]
        rows = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        return [self._put(leaf, target=rows) for leaf in leaves]

    def _put(self, leaf: Any, target: Any = None, always: bool = False) -> Any:
        if isinstance(leaf, jax.core.Tracer):
            return replicated(leaf)
        if not isinstance(leaf, np.ndarray | jax.Array):
            return leaf
        if (given := sharding_of(leaf)) is not None:
            if self.device is None:
                sharding = NamedSharding(automatic(given.mesh), given.spec)
                return leaf if sharding == given else jax.device_put(leaf, sharding)
            # By way of the host, since `device_put` would leave the mesh in the array's type.
            leaf = leaf if is_key(leaf) else np.asarray(leaf)
        if target is None:
            target = self.device if self.mesh is None else NamedSharding(self.mesh, PartitionSpec())
        if isinstance(leaf, np.ndarray):
            if leaf.nbytes >= _ADOPTED_FROM and self.platform == "cpu" and self.mesh is None:
                leaf = aligned(leaf)
            elif target is None and not always and leaf.nbytes < 2**12:
                return leaf
            leaf = leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False)
        elif target is None:
            return leaf
        with jax.ensure_compile_time_eval():
            return jax.device_put(leaf, target)


def requested_placement(device: Any, arrays: Tree) -> Placement | None:
    """What `device=` or the user's own placing of arrays decides, if anything."""
    leaves = [x for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array) and not is_traced(x)]
    meshes = [x.sharding.mesh for x in leaves if isinstance(x.sharding, NamedSharding)]
    if device is None:
        if meshes:
            mesh = automatic(meshes[0])
            first = mesh.devices.flat[0]
            return Placement(first.platform, *((first, None) if mesh.size == 1 else (None, mesh)))
        placed = [next(iter(leaf.devices())) for leaf in leaves if leaf.committed]
        return Placement(placed[0].platform, placed[0]) if placed else None

    if isinstance(device, str):
        try:
            device = jax.local_devices(backend=device)[0]
        except RuntimeError as error:
            raise ValueError(f"device={device!r}, but JAX has only {jax.devices()}.") from error
    devices = list(device) if isinstance(device, Sequence) else [device]
    if not devices or not all(isinstance(item, jax.Device) for item in devices):
        raise TypeError(f"device must be 'cpu', 'gpu', a jax.Device or a list, but is {device!r}.")
    if len(devices) == 1:
        return Placement(devices[0].platform, devices[0])
    mesh = automatic(meshes[0] if meshes else Mesh(np.array(devices), ("rows",)))
    if set(mesh.devices.flat) != set(devices):
        raise ValueError(f"device={device!r}, but some arrays are sharded over other devices.")
    return Placement(devices[0].platform, mesh=mesh)


def default_platform() -> str:
    device = jax.config.jax_default_device
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def own_placement(step_flops: float, inputs: Tree, data: Leaves) -> Placement:
    """For when the user has placed nothing."""
    movable = not is_traced(inputs) and not any(isinstance(leaf, jax.Array) for leaf in data)
    unset = jax.config.jax_default_device is None and "cpu" in (jax.config.jax_platforms or "cpu")
    if default_platform() != "cpu" and movable and unset and plan.belongs_on_host(step_flops):
        return Placement("cpu", jax.local_devices(backend="cpu")[0])
    return Placement(default_platform())

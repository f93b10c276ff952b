"""Chooses where a run happens, and moves its arrays there."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgd._backend import Array, is_key, is_staging, namespace, to_host
from jaxgd._data import devices, plan
from jaxgd._data.buffers import aligned
from jaxgd._data.processes import refuse_differing, spans_processes
from jaxgd._data.rows import Resident
from jaxgd._data.sharded import Sharded
from jaxgd._staging.meshes import automatic, replicated, sharding_of
from jaxgd._staging.primitives import is_transformed
from jaxgd._trees import Leaves, Tree, copied_on_device, is_traced

_ADOPTED_FROM = 2**22  # bytes
# Bytes. A copy of less on each device costs little memory, and spares the exchange of rows.
SHARDED_FROM = 2**26
_MOST_FOR_DATA = 0.75  # of a device's memory


@dataclasses.dataclass(frozen=True)
class Placement:
    platform: str
    device: devices.Device = None  # None, with no mesh: wherever JAX puts things
    mesh: Mesh | None = None
    # The shape of each parameter, and how the user divided it over the mesh.
    divisions: tuple[tuple[tuple[int, ...], PartitionSpec], ...] = ()
    is_detour: bool = (
        False  # jaxgd chose the host for its speed, and the user expects no trace of that
    )

    @classmethod
    def on(cls, device: devices.Device) -> "Placement":
        # Inside the user's program, it runs wherever that does.
        return cls(devices.best_platform() if is_staging() else devices.platform_of(device), device)

    def following(self, params: Tree) -> "Placement":
        """With a note of how `params` are sharded, for `put_back`."""
        if self.mesh is None:
            return self
        spec_of = lambda leaf: getattr(sharding_of(leaf), "spec", PartitionSpec())
        divisions = tuple((leaf.shape, spec_of(leaf)) for leaf in jax.tree.leaves(params))
        return dataclasses.replace(self, divisions=divisions)

    def put_back(self, tree: Tree) -> Tree:
        """What the host has held between programs, on the mesh again.

        A leaf is divided as the parameter of its shape was. Parameters of one shape take turns,
        which matches each with its own part of an optimizer's state.
        """
        if (mesh := self.mesh) is None:
            return tree
        specs: dict[tuple[int, ...], list[PartitionSpec]] = {}
        for shape, spec in self.divisions:
            specs.setdefault(shape, []).append(spec)
        turns = {shape: itertools.cycle(some) for shape, some in specs.items()}

        def put(leaf: Any) -> jax.Array:
            spec = next(turns[shape]) if (shape := np.shape(leaf)) in turns else PartitionSpec()
            sharding = NamedSharding(mesh, spec)
            if not isinstance(leaf, jax.Array):
                return _from_host(np.asarray(leaf), sharding)
            return leaf if leaf.sharding == sharding else jax.device_put(leaf, sharding)

        return jax.tree.map(put, tree)

    def put(self, tree: Tree) -> Tree:
        """Moves what the user has not placed. Small host arrays travel with each call instead."""
        return jax.tree.map(self._put, tree)

    def adopt(self, tree: Tree) -> Tree:
        """The same for arrays from another run, which must not drag this one to their device."""
        if self.device is None and self.mesh is None:
            is_placed = lambda x: isinstance(x, jax.Array) and not is_traced(x) and x.committed
            is_stray = lambda x: is_placed(x) and x.devices() != {devices.default()}
            tree = jax.tree.map(lambda x: _unplaced(x) if is_stray(x) else x, tree)
        return self.put(tree)

    def copy(self, tree: Tree) -> Tree:
        """The same, in memory that nobody else holds."""
        is_placed = self.device is not None or self.mesh is not None
        if namespace(tree) is np:  # `put` would wait for every process, and only one may be asking
            tree = self.put_back(tree)
        return copied_on_device(self.put(tree) if is_placed else tree)

    def for_user(self, tree: Tree) -> Tree:
        """JAX arrays, where the user asked for the run or would expect it."""
        if self.is_detour:
            with jax.default_device(None):
                return jax.tree.map(_unplaced, tree)
        if self.mesh is None:
            return jax.device_put(tree, self.device)
        is_on_host = any(not isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))
        return self.put_back(tree) if is_on_host else tree

    def as_default(self) -> contextlib.AbstractContextManager[Any]:
        """So that a program whose arguments are all on the host runs here too."""
        return contextlib.nullcontext() if self.device is None else jax.default_device(self.device)

    def can_hold(self, leaves: Leaves) -> bool:
        """Whether data from the host leaves room to compute on the device."""
        if self.platform == "cpu" or self.mesh is not None:
            return True
        memory = devices.memory_of(self.device or devices.default())
        size = sum(x.size * jax.dtypes.canonicalize_dtype(x.dtype).itemsize for x in leaves)
        return memory is None or size <= _MOST_FOR_DATA * memory

    def resident(self, leaves: Leaves, split: bool) -> Resident:
        """Large data is always split. So is any with `split`, if its rows divide evenly."""
        if not all(map(self._can_shard, leaves)) or sum(x.nbytes for x in leaves) < SHARDED_FROM:
            return Resident(self.put_rows(leaves, split) if leaves else [], self.mesh)
        refuse_differing(self.mesh, (x for x in leaves if isinstance(x, np.ndarray)), "their data")
        shares = [self.put_shares(leaf, 0) for leaf in leaves]
        return Sharded(shares, self.mesh, padding=shares[0].shape[0] - leaves[0].shape[0])

    def _can_shard(self, leaf: Array) -> bool:
        """Not inside a program of the user's, nor if they have laid it out in some other way."""
        if self.mesh is None or is_staging() or is_traced(leaf) or is_key(leaf):
            return False
        given = sharding_of(leaf)
        return given is None or given.is_equivalent_to(self._divided(0), leaf.ndim)

    def _divided(self, axis: int) -> NamedSharding:
        assert self.mesh is not None
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, self.mesh.axis_names))

    def put_shares(self, leaf: Array, axis: int) -> jax.Array:
        """Divided among the devices along `axis`, which repeats its last entry until it can be."""
        if sharding_of(leaf) is not None:
            return self._put(leaf)
        array, dtype = np.asarray(leaf), jax.dtypes.canonicalize_dtype(leaf.dtype)
        sharding, shape, length = self._divided(axis), list(leaf.shape), leaf.shape[axis]
        shape[axis] += -length % sharding.num_devices

        def share(index: Any) -> np.ndarray:
            span = range(shape[axis])[index[axis]]
            part = array[index] if span.stop <= length else array.take(span, axis, mode="clip")
            return part.astype(dtype, copy=False)

        with jax.ensure_compile_time_eval():
            return jax.make_array_from_callback(tuple(shape), sharding, share)

    def put_rows(self, leaves: Leaves, split: bool) -> Leaves:
        """With `split`, each device holds only its share of the rows."""
        if self.mesh is None or not split or leaves[0].shape[0] % self.mesh.size:
            return [self._put(leaf, always=True) for leaf in leaves]
        return [self._put(leaf, target=self._divided(0)) for leaf in leaves]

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
            if isinstance(leaf, np.ndarray) and spans_processes(self.mesh):
                # `device_put` would compare them too, but takes NaN for a difference.
                refuse_differing(self.mesh, [leaf], f"an array of shape {leaf.shape}")
                return _from_host(leaf, target)
            return jax.device_put(leaf, target)


def _unplaced(leaf: Array) -> jax.Array:
    """On the default device, and free to follow other arrays."""
    if is_key(leaf):
        bits = _unplaced(jax.random.key_data(leaf))
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf))  # type: ignore[arg-type]
    return jax.device_put(to_host(leaf))


def _from_host(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Each process places the parts that its own devices hold, and waits for no other."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def requested_placement(device: Any, arrays: Tree) -> Placement | None:
    """What `device=` or the user's own placing of arrays decides, if anything."""
    leaves = [x for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array) and not is_traced(x)]
    meshes = [x.sharding.mesh for x in leaves if isinstance(x.sharding, NamedSharding)]
    if device is None:
        if meshes:
            mesh = automatic(meshes[0])
            return Placement.on(mesh.devices.flat[0]) if mesh.size == 1 else _on_mesh(mesh)
        placed = [next(iter(leaf.devices())) for leaf in leaves if leaf.committed]
        return Placement.on(placed[0]) if placed else None

    if isinstance(device, str):
        try:
            device = jax.local_devices(backend=device)[0]
        except RuntimeError as error:
            raise ValueError(f"device={device!r}, but JAX has only {jax.devices()}.") from error
    listed = list(device) if isinstance(device, Sequence) else [device]
    if not listed or not all(isinstance(item, jax.Device) for item in listed):
        raise TypeError(f"device must be 'cpu', 'gpu', a jax.Device or a list, but is {device!r}.")
    if len(listed) == 1:
        return Placement.on(listed[0])
    mesh = automatic(meshes[0] if meshes else _mesh_of(listed))
    if set(mesh.devices.flat) != set(listed):
        raise ValueError(f"device={device!r}, but some arrays are sharded over other devices.")
    return _on_mesh(mesh)


def _on_mesh(mesh: Mesh) -> Placement:
    return Placement(devices.platform_of(mesh.devices.flat[0]), mesh=mesh)


def _mesh_of(listed: list[devices.Device]) -> Mesh:
    """With the axes of any that `jax.set_mesh` has set, as `shard_map` accepts no others."""
    context = jax.sharding.get_abstract_mesh()
    if context.size != len(listed):
        return Mesh(np.array(listed), ("rows",))
    return Mesh(np.reshape(listed, context.axis_sizes), context.axis_names)


def own_placement(step_flops: float, data: Leaves) -> Placement:
    """For when the user has placed nothing. Under a transformation, their values decide."""
    platform, is_movable = devices.default_platform(), jax.config.jax_default_device is None
    is_movable &= not is_transformed() and not any(isinstance(leaf, jax.Array) for leaf in data)
    if platform != "cpu" and is_movable and plan.belongs_on_host(step_flops) and devices.host():
        return Placement("cpu", devices.host(), is_detour=True)
    return Placement(platform)

"""Joins jaxgd's programs, whose work XLA divides, to a loss that reads shardings from types."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxgd._staging.traced import Traced, trace
from jaxgd._trees import Leaves, Tree, is_traced

_NO_MESH = AbstractMesh((), ())


def automatic(mesh: Any) -> Mesh:
    """The same devices, with XLA rather than the array types deciding how work is divided."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def sharding_of(leaf: Tree) -> NamedSharding | None:
    sharding = None if is_traced(leaf) else getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def replicated(tracer: jax.core.Tracer) -> jax.Array:
    """Whole on every device, if its type says that it is divided. A loop cannot index it so."""
    sharding = jax.typeof(tracer).sharding
    if not any(sharding.spec):
        return tracer
    return jax.sharding.reshard(tracer, NamedSharding(sharding.mesh, PartitionSpec()))


def trace_on_mesh(
    function: Callable[..., Tree], given: tuple[Tree, ...], *args: Tree, **options: Any
) -> Traced:
    """`trace`, with the first arguments typed as those `given` are if the function needs that.

    `shard_map` and `out_sharding=` do on an explicit mesh. Other code often cannot be typed so.
    """
    meshes = [s.mesh for s in map(sharding_of, jax.tree.leaves(given)) if s is not None]
    mesh = automatic(meshes[0]).abstract_mesh if meshes else jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.explicit_axes or mesh.manual_axes:
        return trace(function, *args, **options)
    try:
        with jax.sharding.use_abstract_mesh(_NO_MESH):  # which suits any captured array
            return trace(function, *args, **options)
    except ValueError:
        whole = jax.tree.map(lambda _: PartitionSpec(), args[len(given) :])
        specs = *jax.tree.map(_spec, args[: len(given)], given), *whole
        with jax.sharding.use_abstract_mesh(mesh):
            typed = jax.sharding.explicit_axes(function, in_sharding=specs)
            return _with_captured_on(mesh, trace(typed, *args, **options))


def _spec(leaf: Tree, given: Tree) -> PartitionSpec:
    """A single row lacks the first axis."""
    sharding = sharding_of(given)
    return PartitionSpec(*sharding.spec[given.ndim - leaf.ndim :] if sharding else ())


def _with_captured_on(mesh: AbstractMesh, traced: Traced) -> Traced:
    """A run holds captured arrays on the automatic mesh, so each call must type them again."""
    explicit = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Explicit))
    program, count = traced.program, len(traced.arrays) + len(traced.scalars)
    types: Leaves = [var.aval for var in program.jaxpr.invars[:count]]

    def evaluate(*inputs: Tree) -> Leaves:
        with jax.sharding.use_abstract_mesh(explicit):
            shardings = [NamedSharding(explicit, like.sharding.spec) for like in types]
            captured = jax.sharding.reshard(list(inputs[:count]), shardings)
        return program.evaluate(*captured, *inputs[count:])

    return dataclasses.replace(traced, program=dataclasses.replace(program, evaluate=evaluate))

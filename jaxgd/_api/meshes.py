"""Runs a call that is made under `jax.set_mesh` with explicit axes."""

import functools
from collections.abc import Callable

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgd._backend import is_staging
from jaxgd._result.sweep_result import SweepResult
from jaxgd._staging.meshes import automatic, sharding_of
from jaxgd._trees import Tree


def with_automatic_axes[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """jaxgd leaves the division of work to XLA. What it returns is on the caller's mesh again."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if not jax.sharding.get_abstract_mesh().explicit_axes or is_staging():
            return function(*args, **kwargs)
        mesh = jax.sharding.get_mesh()
        with jax.set_mesh(automatic(mesh)):
            result = function(*args, **kwargs)

        def retyped(leaf: Tree) -> Tree:
            if (sharding := sharding_of(leaf)) is None or sharding.mesh != automatic(mesh):
                return leaf
            # A sweep's runs are picked by index, which an explicitly divided axis forbids.
            spec = PartitionSpec() if isinstance(result, SweepResult) else sharding.spec
            return jax.device_put(leaf, NamedSharding(mesh, spec))

        return jax.tree.map(retyped, result)

    return wrapped

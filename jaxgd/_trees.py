"""Small pytree helpers shared by every layer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

Tree = Any
Leaves = list[Any]
Scalar = Any  # a JAX array in compiled code, and often a NumPy one on the host
T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field of a `pytree` class that shapes the compiled program instead of feeding it."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(cls, frozen=True, eq=False))


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def nodes_where(tree: Tree, matches: Callable[[Any], bool]) -> list[Any]:
    """The outermost subtrees that match."""
    return list(filter(matches, jax.tree.leaves(tree, is_leaf=matches)))


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def shapes_of(tree: Tree) -> Tree:
    return jax.tree.map(shape_of, tree)


def alike(first: Tree, second: Tree, view: Callable[[Any], Any] = shape_of) -> bool:
    """Whether two trees have one structure, and the same `view` of each leaf."""
    outline = lambda tree: (jax.tree.structure(tree), list(map(view, jax.tree.leaves(tree))))
    return outline(first) == outline(second)


def zeros_like(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)


def cast_like(tree: T, model: Tree) -> T:
    """`tree` in the dtypes of `model`, and strongly typed, as a loop's carry has to be."""
    return jax.tree.map(
        lambda leaf, like: leaf if is_key(leaf) else jax.lax.convert_element_type(leaf, like.dtype),
        tree,
        model,
    )


def select(condition: Any, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def total(leaves: Sequence[jax.Array]) -> jax.Array:
    """The sum of every element."""
    # One reduction for all the small leaves: launching one each costs more than the sums.
    small = [leaf.ravel() for leaf in leaves if leaf.size <= 256]
    parts = [leaf for leaf in leaves if leaf.size > 256] + ([jnp.concat(small)] if small else [])
    return sum((part.sum() for part in parts[1:]), parts[0].sum())


def norm(leaves: Leaves) -> jax.Array:
    return jnp.sqrt(total([jnp.real(leaf * jnp.conj(leaf)) for leaf in leaves]))


def all_finite(leaves: Leaves) -> jax.Array:
    return total([(~jnp.isfinite(leaf)).astype(jnp.float32) for leaf in leaves]) == 0

"""Small pytree helpers shared by every layer. They keep NumPy arrays on the host."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Scalar, is_key, namespace

Tree = Any
Leaves = list[Any]

_SMALL_LEAF = 256  # elements


def static(**options: Any) -> Any:
    """A field of a `pytree` class that shapes the compiled program instead of feeding it."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(cls, frozen=True, eq=False))


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def nodes_where(tree: Tree, matches: Callable[[Any], bool]) -> list[Any]:
    """The outermost subtrees that match."""
    return list(filter(matches, jax.tree.leaves(tree, is_leaf=matches)))


def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def shapes_of(tree: Tree) -> Tree:
    return jax.tree.map(shape_of, tree)


def alike(first: Tree, second: Tree, view: Callable[[Any], Any] = shape_of) -> bool:
    """Whether two trees have one structure, and the same `view` of each leaf."""
    outline = lambda tree: (jax.tree.structure(tree), list(map(view, jax.tree.leaves(tree))))
    return outline(first) == outline(second)


def zeros_like[T](tree: T, xp: ModuleType = jnp) -> T:
    return jax.tree.map(lambda leaf: xp.zeros(leaf.shape, leaf.dtype), tree)


def cast_like[T](tree: T, model: Tree) -> T:
    """`tree` in the dtypes of `model`, and strongly typed, as a loop's carry has to be."""

    def cast(leaf: Any, like: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return np.asarray(leaf, like.dtype)
        is_fit = leaf.dtype == like.dtype and (is_key(leaf) or not leaf.weak_type)
        return leaf if is_fit else jax.lax.convert_element_type(leaf, like.dtype)

    return jax.tree.map(cast, tree, model)


def detached[T](tree: T) -> T:
    """With copies of its NumPy arrays, which their owner could change in place."""
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def copied_on_device[T](tree: T) -> T:
    """With copies of its JAX arrays, for a call to overwrite. A call copies NumPy's in any case."""
    copy = lambda x: jax.device_put(x, x.sharding if x.committed else None, may_alias=False)
    return jax.tree.map(lambda leaf: copy(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


def total(leaves: Leaves, term: Callable[[Any], Any] = lambda leaf: leaf) -> Scalar:
    """The sum of `term` over every element."""
    xp = namespace(leaves)
    # One reduction for all the small leaves: launching one each costs more than the sums.
    small = [leaf for leaf in leaves if leaf.size <= _SMALL_LEAF]
    joined = [xp.concat([leaf.ravel() for leaf in small])] if len(small) > 1 else small
    first, *rest = (
        term(part).sum() for part in joined + [x for x in leaves if x.size > _SMALL_LEAF]
    )
    return sum(rest, first)


def norm(leaves: Leaves) -> Scalar:
    square = lambda leaf: (leaf * leaf.conj()).real if leaf.dtype.kind == "c" else leaf * leaf
    return namespace(leaves).sqrt(total(leaves, square))


def l1_norm(leaves: Leaves) -> Scalar:
    return total(leaves, abs)


def difference(new: Leaves, old: Leaves) -> Leaves:
    return [a - b for a, b in zip(new, old)]


def all_finite(leaves: Leaves) -> Scalar:
    xp = namespace(leaves)
    if xp is np:  # which counts slowly
        return np.bool_(all(np.isfinite(leaf).all() for leaf in leaves))
    return total(leaves, lambda leaf: ~xp.isfinite(leaf)) == 0

"""An optimizer that leaves alone the rows of a table that a batch does not use."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxgd._trees import Leaves, Tree

Path = tuple[Any, ...]

_not_tables: contextvars.ContextVar[frozenset[Path]] = contextvars.ContextVar(
    "not_tables", default=frozenset()
)


def lazy(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Makes an optimizer skip the rows of a table that a batch does not use.

    A table is a leaf that the loss looks rows up in, as `table[ids]` does. Where a row's gradient
    is all zero, the row and its part of the optimizer's state stay as they are: no momentum, no
    decay of a moment, and no weight decay. Every other row, and every other leaf, gets the
    optimizer's own step, with the run's step count in schedules and in Adam's bias correction. With
    Adam this is the rule known as LazyAdam or SparseAdam.

    A step then costs what the batch's rows cost, however large the table is. Plain descent and
    Adagrad leave such rows alone anyway, and need no `lazy`.

    Args:
        optimizer: Any optax transformation, such as `optax.adam(1e-3)`.

    Returns:
        An optax transformation with the same state. Outside jaxgd it treats every leaf as a table.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"lazy takes an optax transformation such as optax.adam(1e-3), but got {optimizer!r}."
        )
    inner = optax.with_extra_args_support(optimizer)

    def update(gradient: Tree, state: Tree, params: Tree = None, **extras: Any) -> Tree:
        updates, after = inner.update(gradient, state, params, **extras)
        used: Leaves = [
            None
            if path in _not_tables.get() or not jnp.ndim(leaf)
            else (leaf != 0).any(tuple(range(1, leaf.ndim)), keepdims=True)
            for path, leaf in jax.tree.leaves_with_path(gradient)
        ]

        def kept(old: Tree, new: Tree, owners: Iterable[int | None]) -> Tree:
            leaves = [
                b if at is None or used[at] is None else jnp.where(used[at], b, a)
                for a, b, at in zip(jax.tree.leaves(old), jax.tree.leaves(new), owners, strict=True)
            ]
            return jax.tree.unflatten(jax.tree.structure(new), leaves)

        nothing = jax.tree.map(jnp.zeros_like, updates)
        return kept(nothing, updates, range(len(used))), kept(
            state, after, owners_of(after, gradient)
        )

    return optax.GradientTransformationExtraArgs(inner.init, update)


def owners_of(state: Tree, params: Tree) -> tuple[int | None, ...]:
    """For each leaf of an optimizer's state, the leaf of `params` that it is kept for, if any."""
    located = jax.tree.leaves_with_path(params)
    places = {(path, jnp.shape(leaf)): at for at, (path, leaf) in enumerate(located)}

    def owner(path: Path, leaf: Any) -> int | None:
        endings = ((path[start:], jnp.shape(leaf)) for start in range(len(path) + 1))
        return next((places[ending] for ending in endings if ending in places), None)

    return tuple(owner(*item) for item in jax.tree.leaves_with_path(state))


@contextlib.contextmanager
def knowing_tables(params: Tree, tables: frozenset[int]) -> Iterator[None]:
    """While an optimizer is traced. It cannot be an argument, since `lazy` may be deep in one."""
    located = jax.tree.leaves_with_path(params)
    token = _not_tables.set(frozenset(p for at, (p, _) in enumerate(located) if at not in tables))
    try:
        yield
    finally:
        _not_tables.reset(token)

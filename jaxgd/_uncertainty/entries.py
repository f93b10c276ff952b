"""The numbers in a pytree of estimates as the lines of a table, and how they vary."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import is_key
from jaxgd._trees import Leaves, Tree

Names = Sequence[Any] | dict[str, Any] | None


class Variation(NamedTuple):
    """In the user's units, with runs on the first axis and entries on the last."""

    sound: np.ndarray  # the covariance is `sound.T @ middle @ sound`
    null: np.ndarray  # moves that the data cannot see, on the scale of `sound`
    middle: np.ndarray
    held: np.ndarray  # a move of just the parameters at their bounds
    at_bound: np.ndarray
    notes: np.ndarray

    @property
    def is_unidentified(self) -> np.ndarray:
        return (self.null**2).sum(1) > (self.sound**2).sum(1)


@dataclasses.dataclass(frozen=True)
class Entries:
    structure: Any
    leaves: Leaves
    labels: list[str]
    by_run: list[bool]  # the leaf is an array with a leading axis of runs
    listed: list[int]  # those of them that have lines in the table
    in_64_bits: bool  # JAX's mode, in which the leaves are to be used

    @classmethod
    def of(cls, tree: Tree, root: str) -> "Entries":
        """With every leaf listed. `root` names a leaf that has no name of its own."""
        located, structure = jax.tree.flatten_with_path(tree)
        labels = [_label(path, root) for path, _ in located]
        leaves, every = [leaf for _, leaf in located], list(range(len(located)))
        return cls(
            structure, leaves, labels, [True] * len(leaves), every, jax.config.jax_enable_x64
        )

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [self.leaves[at].shape[1:] for at in self.listed]

    @property
    def arrays(self) -> Leaves:
        """The leaves that have a run axis, with None for the others."""
        return [leaf if by_run else None for leaf, by_run in zip(self.leaves, self.by_run)]

    @functools.cached_property
    def values(self) -> np.ndarray:
        listed = self.listed_in(self.leaves)
        return np.concat([leaf.reshape(len(leaf), -1) for leaf in listed], axis=1, dtype=float)

    def listed_in(self, leaves: Leaves) -> tuple[Any, ...]:
        return tuple(leaves[at] for at in self.listed)

    def rebuilt(self, arrays: Leaves, listed: Sequence[Any]) -> Tree:
        """One run's pytree, from its `arrays` and new values for those that are listed."""
        leaves = [old if new is None else new for old, new in zip(self.leaves, arrays)]
        for at, leaf in zip(self.listed, listed):
            leaves[at] = leaf
        return self.structure.unflatten(leaves)

    def split(self, flat: np.ndarray, cast: bool = False) -> Leaves:
        """The listed leaves, from the last axis."""
        parts = np.split(flat, np.cumsum(list(map(math.prod, self.shapes)))[:-1], axis=-1)
        parts = [part.reshape(*flat.shape[:-1], *shape) for part, shape in zip(parts, self.shapes)]
        likes = self.listed_in(self.leaves)
        return [part.astype(like.dtype) for part, like in zip(parts, likes)] if cast else parts

    def as_tree(
        self, flat: np.ndarray, unlisted: Callable[[Any], Any], public: Callable[[Any], Any]
    ) -> Tree:
        """`unlisted` stands in for the other numbers. `public` may drop an array's run axis."""
        leaves = [unlisted(leaf) if is_number(leaf) else leaf for leaf in self.leaves]
        for at, leaf in zip(self.listed, self.split(flat.copy())):
            leaves[at] = leaf
        shown = (public(leaf) if by_run else leaf for leaf, by_run in zip(leaves, self.by_run))
        return self.structure.unflatten(shown)

    def of_run(self, run: int) -> "Entries":
        cut = [x[run : run + 1] if by_run else x for x, by_run in zip(self.leaves, self.by_run)]
        return dataclasses.replace(self, leaves=cut)

    def checked_names(self, names: Names) -> list[str]:
        """`names` lists them all, or is a dict that lists those of some leaves."""
        own = [
            [self.labels[at] + (str(list(index)) if index else "") for index in np.ndindex(shape)]
            for at, shape in zip(self.listed, self.shapes)
        ]
        if isinstance(names, dict):
            labels = [self.labels[at] for at in self.listed]
            for label, given in names.items():
                if label not in labels:
                    raise ValueError(f"names has {label!r}, but the leaves are {labels!r:.200}.")
                at = labels.index(label)
                own[at] = _as_names(f"names[{label!r}]", given, len(own[at]))
        every = [name for some in own for name in some]
        is_list = names is not None and not isinstance(names, dict)
        return _as_names("names", names, len(every)) if is_list else every


def is_number(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray):
        return not is_key(leaf) and jnp.issubdtype(leaf.dtype, jnp.number)
    return isinstance(leaf, numbers.Number) and not isinstance(leaf, bool)


def _label(path: Any, root: str) -> str:
    is_named = path and not isinstance(path[0], jax.tree_util.SequenceKey)
    dotted = jax.tree_util.keystr(path, simple=True, separator=".")
    return dotted if is_named else root + jax.tree_util.keystr(path)


def _as_names(label: str, given: Any, count: int) -> list[str]:
    names = [given] if isinstance(given, str) else list(map(str, given))
    if len(names) != count:
        raise ValueError(f"{label} must have {count} names, but has {len(names)}.")
    return names

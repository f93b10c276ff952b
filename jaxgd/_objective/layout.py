"""The map between the user's parameter pytree and the flat list of arrays that is trained."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._trees import Leaves, Tree, pytree, static


class Trained(NamedTuple):
    name: str
    dtype: Any  # the user's; half precision is trained in float32
    positive: bool


class Held(NamedTuple):
    """An array that passes through."""


class Constant(NamedTuple):
    value: Any


@pytree
class Layout:
    held: Leaves
    slots: tuple[Trained | Held | Constant, ...] = static()
    structure: Any = static()

    @property
    def trained(self) -> list[Trained]:
        return [slot for slot in self.slots if isinstance(slot, Trained)]

    def restore(self, params: Leaves) -> Tree:
        """The user's pytree."""
        values, held = iter(self.natural(params)), iter(self.held)
        leaves = [
            slot.value
            if isinstance(slot, Constant)
            else next(held if isinstance(slot, Held) else values)
            for slot in self.slots
        ]
        return jax.tree.unflatten(self.structure, leaves)

    def natural(self, params: Leaves) -> Leaves:
        params = [jnp.exp(x) if slot.positive else x for x, slot in zip(params, self.trained)]
        return [
            x if x.dtype == s.dtype else x.astype(s.dtype) for x, s in zip(params, self.trained)
        ]

    def trained_tree(self, params: Leaves) -> Tree:
        """The user's structure with None for whatever is not trained, as optimizers expect."""
        values = iter(params)
        leaves = [next(values) if isinstance(slot, Trained) else None for slot in self.slots]
        return jax.tree.unflatten(self.structure, leaves)

    def pick(self, tree: Tree) -> Leaves:
        """The trained leaves of a pytree shaped like the parameters."""
        leaves = self.structure.flatten_up_to(tree)
        return [leaf for leaf, slot in zip(leaves, self.slots) if isinstance(slot, Trained)]

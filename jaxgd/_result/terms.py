"""What a result remembers of its constraints and extras, so that its loss can be rebuilt."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Array, namespace
from jaxgd._data.arrays import as_numeric
from jaxgd._objective.limits import Limits
from jaxgd._options import Extras
from jaxgd._trees import Tree, detached, pytree, static

# Elements. A larger array is data: a result must not keep it alive, nor repeat it for each run.
LARGEST_KEPT = 2**14


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Setting:
    """An argument that must not become an array on leaving `jit`."""

    value: int | str


@pytree
class Terms:
    """None stands for something that could not be kept."""

    bounded: Limits | None
    inputs: tuple[Tree, Array | None] | None  # `args` and `weights`
    aux: bool = static()
    chunk_size: int | None = static()
    is_random: bool = static()  # the loss takes a key, the step or state
    is_mapped: bool = static()  # by `project` or `prox`
    in_batches: bool = static()

    @classmethod
    def of(cls, limits: Limits, extras: Extras, in_batches: bool) -> "Terms":
        inputs = extras.args, _as_array(extras.weights)
        smooth = dataclasses.replace(limits, prox=None, prox_penalty=None)
        is_small = all(leaf.size <= LARGEST_KEPT for leaf in jax.tree.leaves(limits.relations))
        return cls(
            bounded=detached(smooth) if is_small else None,
            inputs=jax.tree.map(_kept, inputs) if _is_plain(inputs) else None,
            aux=extras.aux,
            chunk_size=extras.chunk_size,
            is_random=bool(extras.key or extras.step or extras.state is not None),
            is_mapped=limits.prox is not None,
            in_batches=in_batches,
        )

    def without_infinities(self) -> "Terms":
        """For leaving the user's `jit`, where `jax_debug_infs` would trip on an open bound."""
        if self.bounded is None:
            return self
        largest = lambda x: jnp.finfo(x.dtype).max
        finite = lambda x: namespace(x).clip(x, -largest(x), largest(x))
        return dataclasses.replace(self, bounded=_with_bounds(self.bounded, finite))

    def for_runs(self, count: int, datasets: np.ndarray | None) -> "Terms":
        """With a run axis. `datasets` has the place of each run's data set, and so its weights."""
        repeated = lambda leaf: namespace(leaf).broadcast_to(leaf, (count, *np.shape(leaf)))
        if datasets is None or self.inputs is None or self.inputs[1] is None:
            return jax.tree.map(repeated, self)
        bounded, args = jax.tree.map(repeated, (self.bounded, self.inputs[0]))
        return dataclasses.replace(self, bounded=bounded, inputs=(args, self.inputs[1][datasets]))

    def __reduce__(self) -> tuple[type["Terms"], tuple[Any, ...]]:
        """A traced function cannot be pickled."""
        is_plain = self.bounded is not None and self.bounded.relations is None
        _, *rest = (getattr(self, field.name) for field in dataclasses.fields(self))
        return Terms, (self.bounded if is_plain else None, *rest)

    @property
    def limits(self) -> Limits | None:
        """Of a result on the host."""
        if self.bounded is None:
            return None
        infinite = lambda x: np.where(abs(x) < np.finfo(x.dtype).max, x, np.copysign(np.inf, x))
        return _with_bounds(self.bounded, infinite)

    @property
    def extras(self) -> Extras | None:
        if self.inputs is None:
            return None
        is_setting = lambda node: isinstance(node, _Setting)
        plain = lambda node: node.value if is_setting(node) else node
        args, weights = jax.tree.map(plain, self.inputs, is_leaf=is_setting)
        return Extras(args=args, weights=weights, aux=self.aux, chunk_size=self.chunk_size)


def _with_bounds(limits: Limits, change: Callable[[Array], Array]) -> Limits:
    lower, upper = jax.tree.map(change, (limits.lower, limits.upper))
    return dataclasses.replace(limits, lower=lower, upper=upper)


def _as_array(weights: Any) -> Any:
    """Those of data sets of unequal lengths make none, and are not kept."""
    try:
        return None if weights is None else as_numeric("weights", weights)
    except ValueError:
        return NotImplemented


def _is_plain(node: Tree) -> bool:
    """Whether it is small, and sure to survive `jit` and `pickle`."""
    if type(node) is dict:
        return all(type(key) is str and _is_plain(value) for key, value in node.items())
    if type(node) in (tuple, list):
        return len(node) <= LARGEST_KEPT and all(map(_is_plain, node))
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        is_numeric = isinstance(node.dtype, np.dtype) and node.dtype.kind in "biufc"
        return is_numeric and node.dtype.isnative and node.size <= LARGEST_KEPT
    return node is None or type(node) in (bool, int, float, str)


def _kept(leaf: Any) -> Any:
    if isinstance(leaf, int | str):
        return _Setting(leaf)
    return np.array(leaf) if isinstance(leaf, np.ndarray) else leaf

"""Sorts the leaves of the parameters into those that are trained and those that pass through."""

import numbers
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import is_key, namespace
from jaxgd._data.arrays import in_native_order
from jaxgd._objective.layout import Constant, Held, Layout, Trained
from jaxgd._options import Constraints
from jaxgd._trees import Leaves, Tree, detached, is_traced

Path = tuple[str, ...]


def split_params(params: Tree, constraints: Constraints) -> tuple[Layout, Leaves]:
    located, structure = jax.tree.flatten_with_path(params)
    frozen = marked("frozen", constraints.frozen, params)
    positive = marked("positive", constraints.positive, params)
    settings = _equinox_settings(params)
    has_float_array = any(_is_array(x) and _is_inexact(x) for _, x in located)

    slots: list[Trained | Held | Constant] = []
    held, trained = [], []
    for at, (path, leaf) in enumerate(located):
        name = "params" + jax.tree_util.keystr(path)
        if hasattr(leaf, "__array__") and not isinstance(leaf, np.generic | jax.Array):
            leaf = np.asarray(leaf)
            leaf = leaf.astype(in_native_order(leaf.dtype), copy=False)
        if frozen[at] or settings[at] or not _is_number(leaf, has_float_array):
            leaf = detached(leaf)  # it goes into the result
            slots.append(Held() if _is_array(leaf) and _fits_jax(leaf) else Constant(leaf))
            held += [leaf] if isinstance(slots[-1], Held) else []
            continue
        if _is_array(leaf) and not _is_inexact(leaf) and has_float_array:
            raise TypeError(
                f"{name} is an integer array ({leaf.dtype}) beside float arrays, so it is unclear"
                " whether to train it. Convert it to float, or freeze it with"
                f" constraints=jaxgd.Constraints(frozen=[{'.'.join(_plain(path))!r}])."
            )
        dtype = jnp.result_type(leaf if _is_inexact(leaf) else float)
        slots.append(Trained(name, dtype, positive[at]))
        trained.append(to_trained(leaf, slots[-1]))  # type: ignore[arg-type]
    if not any(leaf.size for leaf in trained):
        raise ValueError(f"params has no numbers to train: {params!r:.200}")
    return Layout(held, tuple(slots), structure), trained


def to_trained(leaf: Any, slot: Trained) -> Any:
    """A copy in the precision and coordinates that are trained."""
    dtype = jnp.promote_types(slot.dtype, jnp.float32)
    array: Any
    if isinstance(leaf, jax.Array):
        array = leaf if leaf.dtype == dtype and not leaf.weak_type else leaf.astype(dtype)
    else:
        array = np.array(leaf, dtype)
    if not slot.positive:
        return array
    if dtype.kind == "c" or (not is_traced(array) and not (array > 0).all()):
        raise ValueError(f"{slot.name} is constrained to be positive, so it must start above zero.")
    return namespace(array).log(array)


def per_leaf(name: str, spec: Any, params: Tree) -> list[Any]:
    """What `spec` says of each leaf of `params`, or None. It may be any prefix, or part of one."""
    paths = [_plain(path) for path, _ in jax.tree.leaves_with_path(params)]
    values: list[Any] = [None] * len(paths)

    def assign(node: Any, path: Path) -> None:
        if node is None:
            return
        is_value = path in paths and not isinstance(node, dict)  # a list may be an array
        if not is_value and not jax.tree_util.all_leaves([node]):
            for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
                assign(child, path + _plain(keys))
            return
        below = [at for at, full in enumerate(paths) if full[: len(path)] == path]
        if not below:
            known = ", ".join(repr(".".join(path)) for path in paths[:20])
            raise ValueError(f"{name} names {'.'.join(path)!r}, but the parameters are {known}.")
        for at in below:
            values[at] = node

    if _is_names(spec):
        for dotted in [spec] if isinstance(spec, str) else spec:
            assign(True, tuple(dotted.split(".")))
    else:
        assign(spec, ())
    return values


def marked(name: str, spec: Any, params: Tree) -> list[bool]:
    marks = per_leaf(name, spec, params)
    if odd := [mark for mark in marks if not isinstance(mark, bool | np.bool_ | None)]:
        raise TypeError(
            f"{name} marks whole leaves with True or False, but holds {odd[0]!r}. To pin part of an"
            " array, give it equal lower and upper bounds."
        )
    return list(map(bool, marks))


def _is_names(spec: Any) -> bool:
    items = spec if isinstance(spec, list | tuple | set) else [spec]
    return all(isinstance(item, str) for item in items)


def _plain(path: Any) -> Path:
    return tuple(
        part for key in path for part in jax.tree_util.keystr((key,), simple=True).split(".")
    )


def _equinox_settings(params: Tree) -> list[bool]:
    """Python numbers in an Equinox module, such as a dropout rate, are its settings."""
    module = getattr(sys.modules.get("equinox"), "Module", ())
    return [
        isinstance(node, module) and not _is_array(leaf)
        for node in jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, module))
        for leaf in jax.tree.leaves(node)
    ]


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _fits_jax(array: Any) -> bool:
    return isinstance(array, jax.Array) or array.dtype.kind not in "OSUMm"


def _is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype if _is_array(leaf) else np.asarray(leaf).dtype, jnp.inexact)


def _is_number(leaf: Any, beside_floats: bool) -> bool:
    if not _is_array(leaf):
        return isinstance(leaf, numbers.Complex) and not isinstance(leaf, bool)
    if leaf.dtype == object:
        raise TypeError(
            f"params holds an array of Python objects; convert it to float: {leaf!r:.80}"
        )
    is_legacy_key = beside_floats and leaf.dtype == np.uint32 and leaf.shape == (2,)
    return _fits_jax(leaf) and not (is_key(leaf) or is_legacy_key or leaf.dtype == bool)

"""JAX's primitives as NumPy functions of many runs at once.

Each array has one more axis than its type says: the last, of runs. NumPy's inner loop is then long
however small the vectors are. Any axis may have a length of one where the array is the same along
it, so broadcasting costs nothing until an operation needs the full shape.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxgd._staging.elementwise import IN_NUMPY
from jaxgd._staging.jacobi import eigh_of_runs
from jaxgd._staging.primitives import operation, shape

Rule = Callable[..., Any]
Shape = tuple[int, ...]

_ELEMENTWISE: dict[str, Rule] = {
    **{name: rule for name, rule in IN_NUMPY.items() if name != "convert_element_type"},
    **{name: getattr(np, name) for name in ["exp", "exp2", "expm1", "log", "log2", "log1p"]},
    "floor": np.floor,
    "ceil": np.ceil,
    "pow": lambda x, y: np.power(x, y.astype(x.dtype, copy=False)),
    "rem": np.fmod,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": lambda x, y: _shifted(x, y, "i"),
    "shift_right_logical": lambda x, y: _shifted(x, y, "u"),
    "population_count": lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")).astype(x.dtype),
    "complex": lambda x, y: x + 1j * y,
}
_REDUCTIONS = {
    "reduce_sum": np.add,
    "reduce_prod": np.multiply,
    "reduce_max": np.maximum,
    "reduce_min": np.minimum,
    "reduce_and": np.bitwise_and,
    "reduce_or": np.bitwise_or,
}
# Multiplications in one run's product. Past this, a call of BLAS for each run is the quicker.
_LOOPED_PRODUCT = 512


def rule_for(eqn: JaxprEqn) -> Rule | None:
    """None if NumPy has no way to do it. With several results, the rule returns a list."""
    name, params = operation(eqn)
    shapes = [shape(var) for var in eqn.invars]
    if not all(isinstance(dtype_of(var), np.dtype) for var in (*eqn.invars, *eqn.outvars)):
        return None
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name]
    if not eqn.outvars or not all(map(all, shapes)):
        return None
    result, dtype = shape(eqn.outvars[0]), dtype_of(eqn.outvars[0])
    if name in _REDUCTIONS:
        reduce, axes = _REDUCTIONS[name].reduce, tuple(params["axes"])
        return lambda x: reduce(full(x, shapes[0]), axes, dtype)
    match name:
        case "convert_element_type":
            is_real_part = dtype_of(eqn.invars[0]).kind == "c" and dtype.kind != "c"
            return lambda x: (x.real if is_real_part else x).astype(dtype, copy=False)
        case "div":
            return (lambda x, y: (x - np.fmod(x, y)) // y) if dtype.kind in "iu" else np.divide
        case "integer_pow":
            return lambda x: x ** params["y"]
        case "clz" if dtype.itemsize == 4:
            return lambda x: (32 - np.frexp(x.view(np.uint32))[1]).astype(dtype)
        case "select_n" if dtype_of(eqn.invars[0]) == np.bool_:
            return _select
        case "platform_index":
            fits = [some is None or "cpu" in some for some in params["platforms"]]
            return lambda: np.array([fits.index(True)], dtype)
        case "iota":
            axis = params["dimension"]
            along = [length if at == axis else 1 for at, length in enumerate(result)]
            return lambda: np.arange(result[axis], dtype=dtype).reshape(*along, 1)
        case "argmax" | "argmin":
            find, (axis,) = getattr(np, name), params["axes"]
            return lambda x: find(full(x, shapes[0]), axis).astype(dtype)
        case "broadcast_in_dim" if _is_rising(kept := params["broadcast_dimensions"]):
            index = tuple(slice(None) if at in kept else None for at in range(len(result)))
            return lambda x: x[index]
        case "pad" if not np.any(params["padding_config"]):  # as in `jnp.diag`
            return lambda x, _: x
        case "squeeze":
            return lambda x: x.squeeze(tuple(params["dimensions"]))
        case "reshape" if params["dimensions"] is None:
            return lambda x: full(x, shapes[0]).reshape(*result, x.shape[-1])
        case "transpose":
            order = (*params["permutation"], len(result))
            return lambda x: x.transpose(order)
        case "rev":
            return lambda x: np.flip(x, tuple(params["dimensions"]))
        case "slice":
            strides = params["strides"] or [1] * len(result)
            spans = tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
            return lambda x: full(x, shapes[0])[spans]
        case "concatenate":
            return lambda *parts: np.concatenate(_alike(parts, shapes), params["dimension"])
        case "stack":
            return lambda *parts: np.stack(_alike(parts, shapes), params["axis"])
        case "unstack":
            return lambda x: list(np.moveaxis(full(x, shapes[0]), params["axis"], 0))
        case "split":
            edges = np.cumsum(params["sizes"])[:-1]
            return lambda x: np.split(full(x, shapes[0]), edges, params["axis"])
        case "dynamic_slice" if _is_one_row(result, shapes[0]):
            return lambda x, row, *_: _row(full(x, shapes[0]), row)
        case "dynamic_update_slice" if _is_one_row(shapes[1], shapes[0]):
            return lambda x, new, row, *_: _with_row(full(x, shapes[0]), new, row)
        case "gather" if _picks_elements(eqn):
            return functools.partial(_elements, shapes[0], shapes[1])
        case "dot_general" if all(dtype_of(var) == dtype for var in eqn.invars):
            return _product(params["dimension_numbers"], *shapes)
        case "eigh" if len(result) == 2 and params["lower"] and not params["subset_by_index"]:
            return lambda x: eigh_of_runs(full(x, result))
    return None


def full(x: np.ndarray, shape: Shape) -> np.ndarray:
    """With every axis at its true length, but that of runs."""
    return x if x.shape[:-1] == shape else np.broadcast_to(x, (*shape, x.shape[-1]))


def dtype_of(var: Any) -> Any:
    return getattr(var.aval, "dtype", None)


def _is_rising(axes: Sequence[int]) -> bool:
    return list(axes) == sorted(axes)


def _alike(parts: Sequence[np.ndarray], shapes: list[Shape]) -> list[np.ndarray]:
    runs = max(part.shape[-1] for part in parts)
    wanted = [(*shape, runs) for shape in shapes]
    return [x if x.shape == to else np.broadcast_to(x, to) for x, to in zip(parts, wanted)]


def _shifted(x: np.ndarray, bits: np.ndarray, kind: str) -> np.ndarray:
    dtype = f"{kind}{x.itemsize}"
    return np.right_shift(x.view(dtype), bits.view(dtype)).view(x.dtype)


def _select(condition: np.ndarray, if_false: np.ndarray, if_true: np.ndarray) -> np.ndarray:
    chosen = np.count_nonzero(condition)  # mostly the runs agree, and this is far the quicker
    if not chosen or if_true is if_false:
        return if_false
    return if_true if chosen == condition.size else np.where(condition, if_true, if_false)


def _is_one_row(part: Shape, whole: Shape) -> bool:
    return bool(whole) and part == (1, *whole[1:])


def _row(x: np.ndarray, row: np.ndarray) -> np.ndarray:
    row = np.minimum(np.maximum(row, 0), len(x) - 1)
    if row.size == 1:
        return x[row[0], None]
    return np.take_along_axis(x, row.reshape((1,) * (x.ndim - 1) + (-1,)), 0)


def _with_row(x: np.ndarray, new: np.ndarray, row: np.ndarray) -> np.ndarray:
    row, runs = (
        np.minimum(np.maximum(row, 0), len(x) - 1),
        max(x.shape[-1], new.shape[-1], row.size),
    )
    changed = np.empty((*x.shape[:-1], runs), x.dtype)
    changed[...] = x
    if row.size == 1:
        changed[row[0]] = new[0]
    else:
        changed[row, ..., np.arange(runs)] = np.moveaxis(new[0], -1, 0)
    return changed


def _picks_elements(eqn: JaxprEqn) -> bool:
    """Whether a gather takes single elements, at places that are known to exist."""
    numbers, axes = eqn.params["dimension_numbers"], tuple(range(len(shape(eqn.invars[0]))))
    is_plain = tuple(numbers.collapsed_slice_dims) == tuple(numbers.start_index_map) == axes
    return is_plain and eqn.params["mode"].name in ("PROMISE_IN_BOUNDS", "CLIP")


def _elements(of_x: Shape, of_places: Shape, x: np.ndarray, places: np.ndarray) -> np.ndarray:
    places = full(places, of_places)
    index = tuple(np.minimum(places[..., at, :], size - 1) for at, size in enumerate(of_x))
    if places.shape[-1] == 1:
        return full(x, of_x)[tuple(part[..., 0] for part in index)]
    return full(x, of_x)[(*index, np.arange(x.shape[-1]))]


def _product(numbers: Any, left: Shape, right: Shape) -> Rule | None:
    """Of vectors and matrices."""
    (of_left, of_right), (batch, _) = numbers
    if batch or len(of_left) != 1 or max(len(left), len(right)) > 2:
        return None
    first = "j" if len(left) == 1 else "ji" if of_left[0] == 0 else "ij"
    second = "j" if len(right) == 1 else "jk" if of_right[0] == 0 else "kj"
    kept = (first + second).replace("j", "")
    formula = f"{first}n,{second}n->{kept}n"
    if len(kept) < 2 or np.prod(left) * right[1 - of_right[0]] <= _LOOPED_PRODUCT:
        return lambda x, y: np.einsum(formula, full(x, left), full(y, right))

    def by_blas(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        x = np.einsum(f"{first}n->nij", full(x, left)).copy()
        y = np.einsum(f"{second}n->njk", full(y, right)).copy()
        return np.moveaxis(x @ y, 0, -1).copy()

    return by_blas

"""One data leaf, from the form users have it in to a numeric array that survives JAX's cast."""

from typing import Any

import jax
import numpy as np

from jaxgd._trees import is_traced

_X64 = "or turn on 64-bit mode with jax.config.update('jax_enable_x64', True)"
EXACT_UP_TO = 2**24  # float32 holds every integer up to here


def in_native_order(dtype: Any) -> Any:
    """JAX takes no other byte order, and FITS and netCDF files are big-endian."""
    return dtype if getattr(dtype, "isnative", True) else dtype.newbyteorder("=")


def as_numeric(name: str, leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    if isinstance(leaf, np.ndarray) and np.ma.is_masked(leaf):
        raise ValueError(f"{name} has masked entries. Fill them in or drop their rows.")
    try:
        array = np.asarray(leaf.to_numpy() if hasattr(leaf, "to_numpy") else leaf)
    except jax.errors.TracerArrayConversionError:
        return jax.numpy.asarray(leaf)
    except ValueError as error:
        raise ValueError(f"{name} has rows of unequal length. Pad them to one length.") from error
    # Beside numbers, polars turns dates into counts of days or microseconds.
    has_dates = hasattr(leaf, "schema") and any(
        getattr(dtype, "is_temporal", bool)() for dtype in getattr(leaf, "dtypes", ())
    )
    is_numeric = array.dtype.kind in "biufc" or jax.numpy.issubdtype(
        array.dtype, jax.numpy.floating
    )
    if is_numeric and not has_dates:
        return array.astype(in_native_order(array.dtype), copy=False)
    if hasattr(leaf, "columns"):
        labelled = leaf.items() if hasattr(leaf, "items") else zip(leaf.columns, leaf)  # polars
        return np.column_stack(
            [as_numeric(f"column {label!r} of {name}", c) for label, c in labelled]
        )
    if array.dtype.kind in "Mm":
        raise TypeError(
            f"{name} holds dates or durations. Convert them to, say, days since the first."
        )
    odd = next(
        (item for item in array.flat if not isinstance(item, int | float | np.number | np.bool_)), 0
    )
    if array.dtype != object or not isinstance(odd, int):
        what = "text" if isinstance(odd, str | bytes) else "something that is not a number"
        raise TypeError(f"{name} holds {what} ({odd!r:.60}). Encode it as numbers, or drop it.")
    return array.astype(float)


def has_missing_values(leaf: Any) -> bool:
    if is_traced(leaf) or not jax.numpy.issubdtype(leaf.dtype, jax.numpy.inexact):
        return False
    return getattr(leaf, "is_fully_addressable", True) and not np.isfinite(np.asarray(leaf)).all()


def check_cast(name: str, array: np.ndarray) -> None:
    """Refuses data that JAX's 32-bit types would wreck."""
    dtype = in_native_order(array.dtype)
    target = jax.dtypes.canonicalize_dtype(dtype)
    if target == dtype or not array.size or target.kind == "c":
        return
    if target.kind in "iu":
        limits = np.iinfo(target)
        if array.min() < limits.min or array.max() > limits.max:
            raise ValueError(
                f"{name} holds integers up to {np.abs(array).max()}, past what {target} can hold."
                f" Subtract an offset or convert to scaled floats, {_X64}."
            )
    elif wrecked := wrecked_column(name, array):
        raise ValueError(f"{wrecked}. Subtract their mean or rescale them, {_X64}.")


def wrecked_column(name: str, array: np.ndarray) -> str | None:
    """The start of a sentence on the first column that float32 would wreck, if there is one."""
    if not array.size:
        return None
    # A sample finds the few columns worth a full look.
    sample = array[:: max(1, len(array) // 64)].reshape(-1, array.size // len(array))
    with np.errstate(all="ignore"):
        size = np.fmax.reduce(np.abs(sample))
        spread = np.fmax.reduce(sample) - np.fmin.reduce(sample)
        suspects = size > EXACT_UP_TO
        if array.dtype.kind == "f":
            suspects |= (spread < 1e-3 * size) & (spread > 1e-13 * size)
    for column in np.flatnonzero(suspects):
        values = np.reshape(array, (len(array), -1))[:, column]
        if collapses(values[np.isfinite(values)]):
            where = f"column {column} of {name}" if array.ndim == 2 else name
            return (
                f"{where} has values near {size[column]:.4g} that float32 cannot hold or tell apart"
            )
    return None


def collapses(values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        cast = values.astype(np.float32)
    if not np.isfinite(cast).all():
        return True
    if not values.size or values.min() == values.max():
        return False
    if not np.abs(cast - values).max() <= 1e-2 * values.std():
        return True
    head = values[:4096]  # counters and timestamps: neighbours merge, though the range is wide
    return bool((head % 1 == 0).all()) and len(np.unique(cast[:4096])) < len(np.unique(head)) / 2

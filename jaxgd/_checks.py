"""Checks of single arguments."""

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np


def whole_number(name: str, value: Any, least: int = 1) -> int | None:
    """None, or an integer; `1e4` counts as one."""
    if value is None:
        return None
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be a Python integer, but is traced. Mark it static in jit.")
    number = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be an integer, but is {value!r}.")
    if not (float(number).is_integer() and float(number) >= least):
        raise ValueError(f"{name} must be an integer of at least {least}, but is {value!r}.")
    return int(number)  # type: ignore[call-overload]


def of_type(name: str, value: Any, kind: type, default: Any = None) -> Any:
    if value is None:
        return default
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a jaxgd.{kind.__name__}, but is {value!r}.")
    return value


def as_list(value: Any) -> list[Any]:
    """For an argument that takes nothing, one thing or several."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be a function, but is {value!r}.")
    return value


def seed_bits(seed: Any) -> Any:
    """Two uint32 words from an integer or a PRNG key."""
    if isinstance(seed, numbers.Integral) and not isinstance(seed, bool):
        return np.array(divmod(int(seed) % 2**64, 2**32), np.uint32)
    if isinstance(seed, jax.Array | np.ndarray):
        if jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key) and seed.shape == ():
            return jax.random.key_data(seed)[:2]
        if seed.shape in ((2,), (4,)) and seed.dtype == np.uint32:  # raw threefry and rbg keys
            return seed[:2] if isinstance(seed, jax.core.Tracer) else np.array(seed)[:2]
        if seed.shape == () and seed.dtype.kind in "iu":
            return jax.random.key_data(jax.random.key(seed, impl="threefry2x32"))
    raise TypeError(f"seed must be an integer or a PRNG key, but is {seed!r}.")


@contextlib.contextmanager
def explaining_trace_errors(name: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            f"{name} hands a traced array to NumPy, or indexes a NumPy array with one, and that"
            " cannot be compiled. Use jax.numpy (jnp) in its place."
        ) from error
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
        raise TypeError(
            f"{name} branches on an array's value or turns one into a Python number (if, while,"
            " max, float, math.*), and that cannot be compiled. Use jnp.where, jax.lax.cond or the"
            " jax.numpy function."
        ) from error

"""Keeps JAX's debugging settings for the user's code, and away from jaxgd's own.

The loss is traced under the caller's rules of promotion before any of jaxgd's programs is. Those
programs use infinity for "no best yet", and try points at which the loss may not be finite.
"""

import contextlib
from collections.abc import Iterator

import jax

_UNSET = contextlib.nullcontext()


def checks_values() -> bool:
    return jax.debug_nans.value or jax.debug_infs.value


def lenient() -> contextlib.AbstractContextManager[object]:
    """JAX's defaults, for this thread and this `with` block."""
    promotion = jax.numpy_dtype_promotion.value, jax.numpy_rank_promotion.value
    if promotion == ("standard", "allow") and not checks_values():
        return _UNSET
    return _defaults()


@contextlib.contextmanager
def _defaults() -> Iterator[None]:
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield

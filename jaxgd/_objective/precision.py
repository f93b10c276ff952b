"""The precision of matrix products."""

import contextlib
from typing import Any

import jax


def full_precision(platform: str) -> contextlib.AbstractContextManager[Any]:
    """A GPU's default float32 product keeps three digits, too few to find a minimum with.

    A CPU's keeps them all, and asking for them there picks kernels a third as fast.
    """
    return (
        contextlib.nullcontext() if platform == "cpu" else jax.default_matmul_precision("highest")
    )


def usual_precision(platform: str, is_exact: bool) -> contextlib.AbstractContextManager[Any]:
    """Full for a deterministic loss, unless the user has chosen. Mini-batches' noise hides more."""
    is_unset = jax.config.jax_default_matmul_precision is None
    return full_precision(platform) if is_exact and is_unset else contextlib.nullcontext()

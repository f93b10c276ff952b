"""When a verdict is worth its cost. None of this can make a point pass."""

import jax.numpy as jnp

from jaxgd._backend import Scalar, namespace

STUCK_AFTER = 8  # level epochs


def is_level(loss: Scalar, previous: Scalar, eps: float) -> Scalar:
    return abs(loss - previous) <= 4 * eps * abs(loss)


def settling(loss: Scalar, tol: Scalar) -> Scalar:
    """The relative change of a loss that is coming to rest: a few roundings, or `tol` squared."""
    least = 16 * float(jnp.finfo(loss.dtype).eps)
    return namespace(loss, tol).maximum(least, tol**2).astype(loss.dtype)


def has_settled(loss: Scalar, previous: Scalar, fall: Scalar, tol: Scalar, strict: bool) -> Scalar:
    """The run's whole `fall` gives a scale to a loss whose minimum is zero."""
    change = settling(loss, tol)
    return abs(loss - previous) <= change * (abs(loss) + abs(fall) * (change if strict else 1))


def is_at_rest(moved: Scalar, size: Scalar, loss: Scalar, tol: Scalar) -> Scalar:
    """Near a minimum the loss changes as the square of the move."""
    return moved <= settling(loss, tol) ** 0.5 / 4 * size


def is_long_without_gain(since_lowest: Scalar, epochs: Scalar) -> Scalar:
    return since_lowest >= 100 + epochs // 4

"""Keeps the steps of any optimizer on a simplex, within bounds, along a leaf's last axis.

A Euclidean projection undoes the steps of an optimizer that scales each entry by itself, as Adam
does, and leaves it at rest away from the optimum. Here the gradient is centred, and the sum is
mended, with the same weights: each entry's room to move, as in the replicator dynamics. Mending
then changes the loss by nothing, to first order, so the only points of rest are stationary.
"""

from jaxgd._backend import Array, namespace

_ROUNDING_UNITS = 4  # of a sum that is one


def centred(x: Array, gradient: Array, lower: Array, upper: Array) -> Array:
    """The gradient less its row's multiplier."""
    xp, shares = namespace(x, gradient), _shares(_room(x, lower, upper))
    lower, upper = (xp.broadcast_to(bound, x.shape) for bound in (lower, upper))
    # At a vertex none has room, and any value between these two is a multiplier.
    can_fall = xp.where(x > lower, gradient, gradient.min()).max(-1, keepdims=True)
    can_rise = xp.where(x < upper, gradient, gradient.max()).min(-1, keepdims=True)
    has_room = shares.any(-1, keepdims=True)
    return gradient - xp.where(has_room, _total(shares * gradient), (can_fall + can_rise) / 2)


def normalised(x: Array, lower: Array, upper: Array) -> Array:
    """Summing to one, for an `x` within the bounds. Entries on a bound stay there if they can."""
    xp = namespace(x)
    lower, upper = (xp.broadcast_to(bound, x.shape) for bound in (lower, upper))

    def shortfall(x: Array) -> Array:
        missing = 1 - _total(x)
        return xp.where(abs(missing) > _ROUNDING_UNITS * xp.finfo(x.dtype).eps, missing, 0)

    x = xp.clip(x + shortfall(x) * _shares(_room(x, lower, upper)), lower, upper)
    rest = shortfall(x)
    spare = xp.where(rest > 0, xp.minimum(upper, 1) - x, x - lower)
    return xp.clip(x + rest * _shares(spare), lower, upper)


def _room(x: Array, lower: Array, upper: Array) -> Array:
    xp = namespace(x)
    return xp.minimum(x - xp.broadcast_to(lower, x.shape), xp.broadcast_to(upper, x.shape) - x)


def _total(x: Array) -> Array:
    return x.sum(-1, keepdims=True)


def _shares(weights: Array) -> Array:
    total = _total(weights)
    return weights / namespace(weights).where(total > 0, total, 1)

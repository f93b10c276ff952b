"""Hessian products by differences of the gradient, for where autodiff has none.

No step suits all units, so central differences are taken at shrinking steps until two in a row
agree, as in Ridders's method (1982) but without its extrapolation.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, fori_loop, namespace, select, while_loop

_SHRINK = 4
_RUNGS = 14  # eight decades
_AGREED = 1e-2  # between two steps; the shorter one's error is a sixteenth of this
_USABLE = 0.25  # a kink disagrees by three quarters at every step


class _Ladder(NamedTuple):
    rung: Scalar
    last: Array
    best: Array
    disagreement: Scalar  # of `best` with the rung before it


def hessian_times(
    gradient: Callable[[Array], Array], x: Array, vector: Array, scale: Array, eps: float
) -> Array:
    """NaN where no two steps agree. `scale` has each parameter's unit, or zero if unknown."""
    xp = namespace(x)
    size = xp.abs(x)
    own = xp.where(scale > 0, scale * xp.max(xp.where(scale > 0, size / scale, 0)), size)
    own = xp.where(own > 0, own, 1)
    # A parameter's size may be an accident, as near zero; then the second try starts from one.
    generous = xp.maximum(own, 1)

    def attempt(number: Scalar, found: _Ladder) -> _Ladder:
        reach = xp.max(xp.abs(vector) / select(number == 0, own, generous))
        step = _SHRINK * eps ** (1 / 3) / xp.where(reach > 0, reach, 1)
        is_needed = (number == 0) | ((found.disagreement > _AGREED) | ~found.best.any())
        is_needed &= (number == 0) | (own < generous).any()
        descend = lambda: _descend(gradient, x, vector, step, eps, found)
        return cond(is_needed & vector.any(), descend, lambda: found)

    nothing = xp.zeros_like(x)
    found = _Ladder(
        xp.int32(0), nothing, nothing, xp.asarray(select(vector.any(), xp.inf, 0), x.dtype)
    )
    found = fori_loop(0, 2, attempt, found)
    return xp.where(found.disagreement <= _USABLE, found.best, xp.nan)


def _descend(
    gradient: Callable[[Array], Array],
    x: Array,
    vector: Array,
    first_step: Scalar,
    eps: float,
    earlier: _Ladder,
) -> _Ladder:
    xp = namespace(x)
    step_at = lambda rung: first_step * xp.asarray(_SHRINK, x.dtype) ** -rung.astype(x.dtype)

    def rung(ladder: _Ladder) -> _Ladder:
        step = step_at(ladder.rung)
        add = lambda side, total: (
            total + select(side == 0, 1, -1) * gradient(x + select(side == 0, step, -step) * vector)
        )
        product = fori_loop(0, 2, add, xp.zeros_like(x)) / (2 * step)
        # Weighted by the vector itself, so that the measure has no units.
        weigh = lambda values: xp.abs(vector) @ xp.abs(values)
        change = weigh(product - ladder.last)
        disagreement = xp.where(
            change == 0, 0, change / xp.maximum(weigh(product), weigh(ladder.last))
        )
        # Steps too short to change the gradient agree on nothing, which must not undo a result.
        is_empty = ~product.any() & (ladder.rung > 1)
        is_best = (ladder.rung > 0) & (disagreement < ladder.disagreement) & ~is_empty
        best = select(is_best, (product, disagreement), ladder[2:])
        return _Ladder(ladder.rung + 1, product, *best)

    def unfinished(ladder: _Ladder) -> Scalar:
        moves = (xp.abs(step_at(ladder.rung) * vector) > 16 * eps * xp.abs(x)).any()
        return (ladder.disagreement > _AGREED) & (ladder.rung < _RUNGS) & moves

    worst = xp.where(earlier.best.any(), earlier.disagreement, xp.inf)
    return while_loop(unfinished, rung, earlier._replace(rung=xp.int32(0), disagreement=worst))

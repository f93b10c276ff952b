"""Accelerated proximal gradient descent, for a user's projection or proximal map.

It is FISTA (Beck and Teboulle, 2009) with a rate that backtracks and grows again. The momentum
restarts when it points uphill (O'Donoghue and Candès, 2015), and a step that would raise the loss
is taken again without it.
"""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, select, while_loop
from jaxgd._methods.monotone import Iterate, Retrying
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._trees import Leaves, pytree

_TRIES = 60  # each at least halves the rate
_GROWTH = 1.25  # of the rate at each step, so that it follows a curvature that fades
_ROUNDING_UNITS = 64  # a smaller rise of the loss may be rounding


class ProximalGradientState(NamedTuple):
    rate: Scalar  # zero: start afresh
    age: Scalar  # steps since the momentum restarted
    failures: Scalar
    previous: Array


class _Trial(NamedTuple):
    tries: Scalar
    rate: Scalar
    origin: Iterate
    point: Iterate
    accepted: Scalar


@pytree
class ProximalGradient(Retrying):
    def start(self, params: Leaves, loss: Loss, limits: Limits) -> Leaves:
        """Projecting again would move a feasible point by rounding, and alter a resumed run."""
        landscape = Landscape(loss, limits, params)
        xp, x = landscape.xp, landscape.flatten(params)
        inside = landscape.feasible(x)
        rounding = _ROUNDING_UNITS * landscape.eps * xp.linalg.norm(x)
        return landscape.unflatten(select(xp.linalg.norm(inside - x) <= rounding, x, inside))

    def begin(self, landscape: Landscape, x: Array) -> ProximalGradientState:
        xp = landscape.xp
        return ProximalGradientState(xp.zeros((), x.dtype), xp.int32(0), xp.int32(0), x)

    def search(
        self, state: ProximalGradientState, landscape: Landscape, here: Iterate
    ) -> tuple[Iterate, ProximalGradientState]:
        xp, norm, x = landscape.xp, landscape.xp.linalg.norm, here.x
        at = lambda point: Iterate(point, *landscape.value_and_gradient(point))
        highest = here.value + _ROUNDING_UNITS * landscape.eps * abs(here.value)

        def attempt(trial: _Trial) -> _Trial:
            tries, rate, origin, *_ = trial
            aim = landscape.unflatten(origin.x - rate * origin.gradient)
            new = at(landscape.flatten(landscape.limits.proximal(aim, rate)))
            step = new.x - origin.x
            bend = rate * (step @ (new.gradient - origin.gradient))
            is_stable = bend <= step @ step
            accepted = is_stable & (new.value <= highest) & xp.isfinite(new.value)
            has_momentum = (origin.x != x).any()
            blames_momentum = has_momentum & (is_stable | ~xp.isfinite(bend))
            shorter = rate * xp.fmax(xp.fmin((step @ step) / abs(bend), 0.5), 0.01)
            rate = select(accepted | blames_momentum, rate, shorter)
            origin = select(blames_momentum & ~accepted, here, origin)
            return _Trial(tries + 1, rate, origin, new, accepted)

        age = state.age.astype(x.dtype)
        ahead = lambda: at(x + age / (age + 3) * (x - state.previous))
        # Afresh, it tries a step as long as the point, or one that would use up the loss.
        guess = xp.maximum(norm(x), abs(here.value) / norm(here.gradient)) / norm(here.gradient)
        guess = xp.where((guess > 0) & xp.isfinite(guess), guess, 1)
        rate = select(state.rate > 0, _GROWTH * state.rate, guess)
        first = _Trial(xp.int32(0), rate, cond(age > 0, ahead, lambda: here), here, xp.bool_(False))
        trial = while_loop(lambda trial: ~trial.accepted & (trial.tries < _TRIES), attempt, first)

        new = select(trial.accepted, trial.point, here)
        moved = (new.x != x).any()
        keeps_momentum = moved & ((trial.origin.x - new.x) @ (new.x - x) <= 0)
        keeps_momentum &= (state.age == 0) | (trial.origin.x != x).any()
        return new, ProximalGradientState(
            rate=select(moved | (state.age > 0), trial.rate, 0 * rate),
            age=select(keeps_momentum, state.age + 1, 0),
            failures=select(moved, 0, state.failures + 1),
            previous=x,
        )

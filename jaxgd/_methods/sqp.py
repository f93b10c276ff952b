"""Trust-region sequential quadratic programming, through feasible points only.

A step lowers the quadratic model of the Lagrangian over the linearised constraints, and is then
brought back onto the true ones (Wright and Tenny, 2004). So the loss itself judges each step, with
no merit function, and is never evaluated outside the constraints once they have been met.
"""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, select, while_loop
from jaxgd._methods.monotone import MOST_FAILURES, Iterate, Retrying
from jaxgd._methods.quadratic_program import lowering_move
from jaxgd._methods.trust_region import ACCEPT, GROW, KEEP
from jaxgd._objective.feasible_set import FeasibleSet, Linearised
from jaxgd._objective.lagrangian import Lagrangian
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._objective.restoration import STEPS_FROM_NEARBY, feasible_start, restored
from jaxgd._trees import Leaves, pytree

_TRIES = 30  # each quarters the radius
_ROUNDING_UNITS = 64  # a smaller change of the loss, beside its terms, is judged by the gradients


class SQPState(NamedTuple):
    radius: Scalar  # zero: start afresh
    failures: Scalar


class _Trial(NamedTuple):
    tries: Scalar
    radius: Scalar
    keeps_face: Scalar
    point: Iterate
    accepted: Scalar


@pytree
class SQP(Retrying):
    def start(self, params: Leaves, loss: Loss, limits: Limits) -> Leaves:
        if limits.relations is None:
            return params
        landscape = Landscape(loss, limits, params)
        with landscape.full_precision():
            x = feasible_start(FeasibleSet(landscape), landscape.flatten(params))
        return landscape.unflatten(x)

    def begin(self, landscape: Landscape, x: Array) -> SQPState:
        return SQPState(landscape.xp.zeros((), x.dtype), landscape.xp.int32(0))

    def search(
        self, state: SQPState, landscape: Landscape, here: Iterate
    ) -> tuple[Iterate, SQPState]:
        within = FeasibleSet(landscape)
        linearised = within.at(here.x)
        can_step = (state.failures < MOST_FAILURES) & within.is_met(linearised)
        stay = lambda: (here, state._replace(failures=0 * state.failures + MOST_FAILURES))
        return cond(can_step, lambda: _search(state, within, linearised, here), stay)


def _search(
    state: SQPState, within: FeasibleSet, linearised: Linearised, here: Iterate
) -> tuple[Iterate, SQPState]:
    landscape, xp, (x, value, gradient) = within.landscape, within.landscape.xp, here
    lagrangian = Lagrangian(within, linearised, value, gradient)
    scale, slope = lagrangian.scale, lagrangian.slope(linearised, gradient)
    rounding = _ROUNDING_UNITS * landscape.eps * (abs(value) + xp.abs(gradient) @ abs(x))

    def attempt(trial: _Trial) -> _Trial:
        move, change, _, free, active = lowering_move(lagrangian, slope, trial.radius)
        aim, length = within.moved(x, move, scale), xp.linalg.norm(move)
        # At a degenerate vertex the face may exist only for the linearised constraints.
        free, held = free | ~trial.keeps_face, active & trial.keeps_face
        there = restored(within, aim, scale, free, held, STEPS_FROM_NEARBY)
        is_feasible = within.is_met(there, held)
        evaluate = lambda: Iterate(there.x, *landscape.value_and_gradient(there.x))
        new = cond(is_feasible, evaluate, lambda: here)
        by_gradients = (x - new.x) / scale @ (slope + lagrangian.slope(there, new.gradient)) / 2
        # What is left of the violations would otherwise pass for a change of the loss.
        left = xp.where(within.is_equality | held, there.values, 0) - linearised.values
        fall = value - new.value + lagrangian.multipliers @ xp.where(lagrangian.active, left, 0)
        ratio = select(abs(fall) <= rounding, by_gradients, fall) / -change
        usable = is_feasible & (change < 0) & xp.isfinite(new.value + new.gradient.sum())
        accepted = usable & (ratio > ACCEPT)
        radius = select(ratio > GROW, xp.maximum(trial.radius, 3 * length), trial.radius)
        radius = select(accepted & (ratio > KEEP), radius, length / 4)
        tries = select((aim == x).all() | ~(length > 0), _TRIES, trial.tries + 1)
        return _Trial(tries, radius, is_feasible | ~trial.keeps_face, new, accepted)

    radius = select(state.radius > 0, state.radius, xp.linalg.norm(lagrangian.balance.move))
    first = _Trial(xp.int32(0), radius, xp.bool_(True), here, xp.bool_(False))
    trial = while_loop(lambda trial: ~trial.accepted & (trial.tries < _TRIES), attempt, first)
    onwards = trial.point, SQPState(trial.radius, 0 * state.failures)
    return select(trial.accepted, onwards, (here, SQPState(0 * radius, state.failures + 1)))

"""Brings a point onto its constraints, by Levenberg-Marquardt steps on their violation."""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, select, while_loop
from jaxgd._objective.feasible_set import FeasibleSet, Linearised
from jaxgd._objective.lagrangian import Metric
from jaxgd._objective.polyhedron import project
from jaxgd._objective.random_vectors import random_vector

_AIM = 1 / 8  # of the tolerances, so that a restored point is not on the edge of them
_DAMPING_FACTOR = 10
_LEAST_DAMPING = 100  # units of rounding
_LEAST_GAIN = 1e-4  # of the violation; a step that gains less is at a minimum of it
STEPS_FROM_NEARBY = 12  # a point that needs more is too far off for the linearisation
_STEPS_FROM_AFAR = 100  # an exponential constraint takes one for each factor of e
_ROUNDS = 40  # each goes as far towards the constraints as the loss stays finite
_HALVINGS = 20
_RESTARTS = 4  # from random points, each twice as far off as the last; the last, two sizes


class _Restoring(NamedTuple):
    steps_left: Scalar
    damping: Scalar
    here: Linearised


def restored(
    within: FeasibleSet, x: Array, scale: Array, free: Array, held: Array, steps: int
) -> Linearised:
    """Near `x` and feasible, if it can be. Only the `free` move, and the `held` stay active."""
    xp, eps = within.landscape.xp, within.landscape.eps
    excess = lambda here: xp.maximum(within.violations(here, held) - _AIM * here.tolerances, 0)

    def improve(state: _Restoring) -> _Restoring:
        left, damping, here = state
        polyhedron, lengths = within.polyhedron(here, scale)
        nothing = xp.zeros_like(x)
        move = project(polyhedron.on(free, held, nothing), nothing, damping).move
        there = within.at(within.moved(here.x, move, scale))
        # A constraint with no slope has no length to measure it by, and no step can mend it.
        weights = xp.where(here.jacobian.any(1), 1 / lengths, 0)
        before, after = (xp.linalg.norm(weights * excess(point)) for point in (here, there))
        is_better = after < before
        is_stuck = (damping > 1 / eps) | within.is_met(here, held) | ~move.any()
        is_stuck = select(is_better, after > (1 - _LEAST_GAIN) * before, is_stuck)
        lowered = xp.maximum(damping / _DAMPING_FACTOR, _LEAST_DAMPING * eps)
        raised = xp.maximum(damping * _DAMPING_FACTOR, xp.sqrt(damping))
        kept = select(is_better, (lowered, there), (raised, here))
        return _Restoring(select(is_stuck, 0, left - 1), *kept)

    unfinished = lambda state: (state.steps_left > 0) & excess(state.here).any()
    first = _Restoring(xp.int32(steps), xp.asarray(eps**0.5, x.dtype), within.at(x))
    return while_loop(unfinished, improve, first).here


def nearest_feasible(within: FeasibleSet, aim: Array, scale: Array) -> tuple[Linearised, Array]:
    """In units of `scale`; and the outward normal there, free of the point's own rounding.

    It is exact for linear constraints, and for others as `aim` nears them.
    """
    xp, here = within.landscape.xp, within.at(within.nearby(aim))
    target = (aim - here.x) / scale
    move = project(within.polyhedron(here, scale)[0], target).move
    everything, nothing = xp.ones(aim.shape, bool), xp.zeros(within.is_equality.shape, bool)
    x = within.moved(here.x, move, scale)
    return restored(within, x, scale, everything, nothing, STEPS_FROM_NEARBY), target - move


class _Search(NamedTuple):
    rounds: Scalar
    restarts: Scalar
    here: Linearised
    first_failure: Array


def feasible_start(within: FeasibleSet, x: Array) -> Array:
    """A feasible point near `x`, or else one where the violation can fall no further."""
    landscape, xp = within.landscape, within.landscape.xp
    everything, nothing = xp.ones(x.shape, bool), xp.zeros(within.is_equality.shape, bool)

    def is_sound(point: Array) -> Scalar:
        value, gradient = landscape.value_and_gradient(point)
        return xp.isfinite(value) & xp.isfinite(gradient).all()

    def towards(origin: Array, aim: Array, may_leave: Scalar) -> Array:
        """As far as the loss is finite."""
        halve = lambda carry: (carry[0] + 1, within.nearby((origin + carry[1]) / 2))
        unfit = lambda carry: (carry[0] < _HALVINGS) & ~may_leave & ~is_sound(carry[1])
        return while_loop(unfit, halve, (xp.int32(0), aim))[1]

    def attempt(search: _Search) -> _Search:
        rounds, restarts, here, first_failure = search
        value, gradient = landscape.value_and_gradient(here.x)
        metric = Metric(within, here, value, gradient)
        # A domain most often ends at zero, so after a step out of it moves are made relative.
        relative = xp.where(here.x == 0, metric.sizes, abs(here.x))
        scale = select(rounds > restarts, relative, metric.scale)
        # The loss's units may suit the constraints badly, so every other restart takes theirs.
        shares = xp.abs(within.polyhedron(here, scale)[0].matrix).max(0)
        scale = xp.where((restarts & 1 == 1) & (shares > 0), scale / shares, scale)
        found = restored(within, here.x, scale, everything, nothing, _STEPS_FROM_AFAR)
        failed = ~within.is_met(found)
        # The violation may be stationary without being least, as that of a sphere is at its centre.
        reach = metric.sizes * xp.asarray(2, x.dtype) ** (restarts + 2 - _RESTARTS).astype(x.dtype)
        random = random_vector(restarts, x)
        is_uphill = (restarts == 0) & (random * gradient > 0)  # the loss breaks the first tie
        elsewhere = within.nearby(found.x + reach * xp.where(is_uphill, -random, random))
        first_failure = select(failed & (restarts == 0), found.x, first_failure)
        aim = select(failed, select(restarts < _RESTARTS, elsewhere, first_failure), found.x)
        point = towards(here.x, aim, ~xp.isfinite(value))
        return _Search(rounds + 1, restarts + failed, within.at(point), first_failure)

    def unfinished(search: _Search) -> Scalar:
        can_go_on = (search.rounds < _ROUNDS) & (search.restarts <= _RESTARTS)
        return can_go_on & ~within.is_met(search.here) & xp.isfinite(x).all()

    first = _Search(xp.int32(0), xp.int32(0), within.at(x), x)
    return while_loop(unfinished, attempt, first).here.x

"""For a loss that may have kinks: a smooth method, until a kink bars its way, and then Shor's.

Most losses with an `abs` or a `max` in them are smooth where it matters, and keep the smooth
method's very steps. After the hand-over, a step is a stretch of the walk in `dilation`, long enough
to reshape its metric in every direction and to find a lower point.
"""

from typing import NamedTuple

import jax

from jaxgd._backend import Array, Scalar, cond, select, while_loop
from jaxgd._methods.monotone import Iterate, Monotone, MonotoneState
from jaxgd._objective import dilation, kinks
from jaxgd._objective.dilation import Sample, Walk
from jaxgd._objective.feasible_set import FeasibleSet
from jaxgd._objective.landscape import Landscape, real_size
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._staging import lockstep
from jaxgd._trees import Leaves, Tree, pytree

_MOST_PARAMETERS = 1024  # past this, a walk's moves are too many and too dear
_FIRST_LOOK = 8  # steps, and then at each doubling; most smooth fits have ended by then
_FIRST_DEAR_LOOK = 64  # the same for BFGS, which gets far along kinks by itself
_FIRST_STRIDE = 2**-4  # sizes
_FINEST = 1e-13  # sizes; a little past what the verdict asks for
_MOVES_PER_PARAMETER = 4  # in a step; a line takes about two


class NonsmoothState(NamedTuple):
    smooth: Tree
    age: Scalar  # the smooth method's steps
    is_walking: Scalar
    is_due_afresh: Scalar
    is_fruitless: Scalar  # this walk has found nothing lower
    walk: Walk


@pytree
class Nonsmooth(Monotone):
    smooth: Monotone

    def start(self, params: Leaves, loss: Loss, limits: Limits) -> Leaves:
        return self.smooth.start(params, loss, limits)

    def compile_ahead(self, landscape: Landscape) -> None:
        self.smooth.compile_ahead(landscape)

    def begin(self, landscape: Landscape, x: Array) -> NonsmoothState:
        xp = landscape.xp
        blank = Sample(x, xp.zeros((), x.dtype), x, x)
        walk = dilation.begin(xp.ones_like(x), x, blank, 0)
        walk = jax.tree.map(xp.zeros_like, walk)
        flags = xp.bool_(False), xp.bool_(True), xp.bool_(False)
        return NonsmoothState(self.smooth.begin(landscape, x), xp.int32(0), *flags, walk)

    def reset(self, state: MonotoneState, moved_to: Leaves | None) -> MonotoneState:
        own, inner = state.search, self.smooth.reset(_of_smooth(state), moved_to)
        own = own._replace(smooth=inner.search, is_fruitless=own.is_fruitless & False)
        return inner._replace(search=own)

    def is_exhausted(self, state: MonotoneState) -> Scalar:
        own = state.search
        by_walk = own.is_due_afresh & own.is_fruitless
        return select(own.is_walking, by_walk, self.smooth.is_exhausted(_of_smooth(state)))

    def search(
        self, state: NonsmoothState, landscape: Landscape, here: Iterate
    ) -> tuple[Iterate, NonsmoothState]:
        def smoothly(now: tuple[Iterate, NonsmoothState]) -> tuple[Iterate, NonsmoothState]:
            new, smooth = self.smooth.search(state.smooth, landscape, here)
            age = state.age + 1
            first = _FIRST_DEAR_LOOK if landscape.has_dear_hessian else _FIRST_LOOK
            is_stuck = self.smooth.is_exhausted(MonotoneState(smooth, *new[1:], True))
            due = ((age >= first) & (age & (age - 1) == 0)) | is_stuck
            is_barred = lockstep.when(due, lambda _: _is_barred(landscape, new), due & False)
            return new, state._replace(smooth=smooth, age=age, is_walking=is_barred)

        now = lockstep.when(~state.is_walking, smoothly, (here, state))
        walks = now[1].is_walking & ~(state.is_due_afresh & state.is_fruitless)
        return lockstep.when(walks, lambda now: _walked(landscape, *now, walks), now)


def with_kinks(smooth: Monotone, loss: Loss, params: Leaves, limits: Limits) -> Monotone:
    """`smooth` itself, unless the loss may have kinks and a walk could deal with them."""
    can_walk = limits.prox_penalty is None and real_size(params) <= _MOST_PARAMETERS
    return Nonsmooth(smooth) if can_walk and kinks.may_have_kinks(loss, params) else smooth


def _of_smooth(state: MonotoneState) -> MonotoneState:
    return state._replace(search=state.search.smooth)


def _is_barred(landscape: Landscape, here: Iterate) -> Scalar:
    size = kinks.sizes(landscape, here.x, here.value, here.x)
    is_barred = kinks.descent_ends_on_kink(landscape, here.x, here.gradient, size)
    if not landscape.limits.couples and landscape.limits.prox is None:
        return is_barred
    is_barred |= kinks.is_on_kink(landscape, here.x, size)  # that line may leave the constraints
    within = FeasibleSet(landscape)
    return is_barred & within.is_met(within.at(here.x))


def _walked(
    landscape: Landscape, here: Iterate, state: NonsmoothState, is_wanted: Scalar
) -> tuple[Iterate, NonsmoothState]:
    """Under `vmap`, a run for which it is not wanted must not keep the others waiting."""
    xp, finest = landscape.xp, max(landscape.eps / 4, _FINEST)

    def afresh() -> Walk:
        size = kinks.sizes(landscape, here.x, here.value, here.x)
        return dilation.begin(size, here.x, dilation.sample(landscape, here.x, size), _FIRST_STRIDE)

    # A callback may have replaced the point, or a resumed run may have another loss.
    best = state.walk.best
    is_stale = (best.x != here.x).any() | (
        abs(best.value - here.value) > 64 * landscape.eps * abs(here.value)
    )
    is_fresh = state.is_due_afresh | is_stale
    first = cond(is_fresh, afresh, lambda: state.walk)

    def unfinished(carry: tuple[Scalar, Walk]) -> Scalar:
        moves, walk = carry
        is_enough = (moves >= _MOVES_PER_PARAMETER * landscape.size) & (walk.lowest < first.lowest)
        return is_wanted & ~is_enough & ~walk.has_ended

    onwards = lambda carry: (carry[0] + 1, dilation.move(landscape, carry[1], finest)[0])
    walk = while_loop(unfinished, onwards, (xp.int32(0), first))[1]
    if landscape.limits.is_box:
        walk = walk._replace(best=_snapped(landscape, walk.best, walk.size))
    is_fruitless = is_fresh & ~(walk.lowest < first.lowest)
    state = state._replace(is_due_afresh=walk.has_ended, is_fruitless=is_fruitless, walk=walk)
    return Iterate(walk.best.x, walk.best.value, walk.best.gradient), state


def _snapped(landscape: Landscape, best: Sample, size: Array) -> Sample:
    """A walk only closes in on a bound, or on the zero that an L1 penalty favours."""
    xp, x, region = landscape.xp, best.x, landscape.region(best.x, best.gradient)
    edge = xp.where(x - region.lower <= region.upper - x, region.lower, region.upper)
    point = xp.where(abs(edge - x) <= kinks.shortest_chord(landscape.eps) * size, edge, x)
    new = cond((point != x).any(), lambda: dilation.sample(landscape, point, size), lambda: best)
    rounding = max(4 * landscape.eps, 10 * _FINEST) * (
        xp.abs(best.value) + xp.abs(new.gradient) @ xp.abs(x)
    )
    return select((new.value <= best.value + rounding) & xp.isfinite(rounding), new, best)

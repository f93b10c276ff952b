"""A dense quasi-Newton method, for where the Hessian is dear but a matrix of its size is not.

It keeps an estimate of the inverse Hessian of the free parameters, by self-scaled Broyden updates.
A parameter that meets a bound is eliminated from the estimate, and one that leaves comes back
uncoupled (Gill and Murray, 1976). It starts from a guess that costs nothing, and measures the
curvature only once that has failed.
"""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, finite, fori_loop, namespace, select
from jaxgd._methods.broyden import broyden_update
from jaxgd._methods.delayed_matrix import DelayedMatrix
from jaxgd._methods.line_search import line_search
from jaxgd._methods.monotone import Iterate, Monotone, MonotoneState
from jaxgd._methods.units import guessed_scale, starting_scale
from jaxgd._objective.landscape import DENSE_AT_MOST, Landscape
from jaxgd._objective.limits import Region
from jaxgd._objective.preconditioner import invert_hessian
from jaxgd._trees import pytree

# Steps in a row without a move. The loop sees a level loss a step late, and its verdict mostly ends
# the run there. So the curvature is measured only after that, and then there is no more to try.
_MEASURE_AFTER, _MOST_FAILURES = 2, 3
_NO_GAIN = 1e-3  # units of the loss's rounding: a step that promises less is not tried
_SLOW = 32, 6  # steps, and more for each parameter: twice what a fit in fair units takes
# Parameters. So few are learned in as many steps, whatever the size of the guess, and bold updates
# would rescale their estimate by too much.
_FEW = 24
_MOST_PARAMETERS = 4096  # to be chosen unasked: the matrix is then 128 MB in float64
_SAME = 0.01  # of the gradient's last change; a GPU need not repeat a gradient exactly
_RECENT = 0.3  # the last step's weight in a mean of lengths
_BOLD_FROM = 50  # steps; a run that is this long has an ill-conditioned loss


class LastStep(NamedTuple):
    """It enters the estimate a step late, when one pass over that also gives the next direction."""

    step: Array
    before: Array  # the gradient
    after: Array
    direction: Array
    expected: Scalar  # the curvature along the step, as estimated; zero for a cautious update


class BFGSState(NamedTuple):
    age: Scalar  # steps that have moved
    failures: Scalar
    length: Scalar  # to try first
    scale: Array  # for a parameter that leaves its bound
    free: Array
    inverse: DelayedMatrix
    last: LastStep


@pytree
class BFGS(Monotone):
    def begin(self, landscape: Landscape, x: Array) -> BFGSState:
        xp, zeros = landscape.xp, landscape.xp.zeros_like(x)
        inverse = DelayedMatrix.of(xp.zeros((len(x), len(x)), x.dtype))
        last = LastStep(zeros, zeros, zeros, zeros, xp.zeros((), x.dtype))
        count, length, free = xp.int32(0), xp.ones((), x.dtype), xp.ones(x.shape, bool)
        return BFGSState(count, count, length, zeros, free, inverse, last)

    def is_exhausted(self, state: MonotoneState) -> Scalar:
        return state.search.failures >= _MOST_FAILURES

    def search(
        self, state: BFGSState, landscape: Landscape, here: Iterate
    ) -> tuple[Iterate, BFGSState]:
        xp, x, state = landscape.xp, here.x, _if_unchanged(state, here.gradient)
        region, failures = landscape.region(x, here.gradient), state.failures
        is_first = (state.age == 0) & (failures == 0)
        is_due = (failures == _MEASURE_AFTER) | ((failures == 0) & _is_slow(state.age, len(x)))
        # It reads the trip's number, or XLA would lift the measuring out and do it at every step.
        afresh = lambda trip, state: _afresh(state, landscape, here, region, is_due & (trip == 0))
        state = fori_loop(0, is_first | is_due, afresh, state)  # `cond` would copy the matrix
        state, direction = _learned(state, landscape, region)

        promise = -(region.slope @ direction)
        is_worthwhile = promise > _NO_GAIN * landscape.eps * abs(here.value)
        new, moved = cond(
            is_worthwhile & ((failures == 0) | is_due),
            lambda: line_search(landscape, here, region, state.length * direction),
            lambda: (here, xp.bool_(False)),
        )
        step = new.x - x
        expected = (region.slope @ step / promise) * (region.slope @ step)
        is_bent = (region.free & ((new.x <= region.lower) | (new.x >= region.upper))).any()
        is_bold = moved & ~is_bent & (len(x) > _FEW) & (state.age >= _BOLD_FROM)
        # Bold updates leave the estimate too large, so start from the lengths lately found best.
        best = expected / (step @ (new.gradient - here.gradient))
        length = xp.minimum(state.length * (best / state.length) ** _RECENT, 1)
        expected = select(is_bold, expected, xp.zeros_like(expected))
        return new, state._replace(
            length=select(is_bold & (best > 0), length, xp.ones_like(length)),
            age=state.age + moved,
            failures=select(moved, 0, xp.minimum(failures + 1, _MOST_FAILURES)),
            last=LastStep(step, here.gradient, new.gradient, direction, expected),
        )


def repays_a_matrix(landscape: Landscape) -> bool:
    """Whether this suits better than L-BFGS: reading the matrix takes no longer than a gradient."""
    is_affordable = landscape.size <= _MOST_PARAMETERS and landscape.size**2 <= landscape.loss.flops
    return is_affordable and not landscape.has_dense_sample  # that measures the matrix outright


def _if_unchanged(state: BFGSState, gradient: Array) -> BFGSState:
    """Forgets the last step and any failures if the loss or the point has since been replaced."""
    xp, last = namespace(gradient), state.last
    is_same = xp.abs(gradient - last.after).sum() <= _SAME * xp.abs(last.after - last.before).sum()
    last = last._replace(step=xp.where(is_same, last.step, 0), after=gradient)
    return state._replace(failures=state.failures * is_same, last=last)


def _is_slow(age: Scalar, size: int) -> Scalar:
    """At the age that counts as slow, and at each doubling of it."""
    if size > DENSE_AT_MOST:  # the measure would know less than the estimate does
        return False
    times, rest = divmod(age, _SLOW[0] + _SLOW[1] * size)
    return (rest == 0) & (times > 0) & (times & (times - 1) == 0)


def _afresh(
    state: BFGSState, landscape: Landscape, here: Iterate, region: Region, measure: Scalar
) -> BFGSState:
    xp, identity = landscape.xp, landscape.xp.eye(landscape.size, dtype=landscape.dtype)
    if landscape.size > DENSE_AT_MOST:
        scale, inverse = starting_scale(landscape, here, region, ~measure, learns=True), identity
    else:  # most such runs never have the Hessian compiled
        measured = lambda: invert_hessian(landscape, here.x, here.value, region.slope, region.free)
        guessed = lambda: (guessed_scale(here, region.slope), identity)
        scale, inverse = cond(measure, measured, guessed)
    kept = xp.where(region.free, scale, 0)
    inverse = DelayedMatrix.of(kept[:, None] * inverse * kept[None])
    last = state.last._replace(step=0 * state.last.step)
    state = state._replace(length=xp.ones_like(state.length), last=last)
    return state._replace(scale=scale, free=region.free, inverse=inverse)


def _learned(state: BFGSState, landscape: Landscape, region: Region) -> tuple[BFGSState, Array]:
    """The state once it has taken in the last step, and the direction that it then gives."""
    xp, inverse, slope = landscape.xp, state.inverse, region.slope
    step, before, after, direction, expected = state.last
    change = xp.where(state.free, after - before, 0)
    is_box = landscape.limits.is_box
    ahead = inverse.times(change if is_box else slope)
    image = xp.where(state.free, ahead, 0) if is_box else ahead + direction

    size = _size_shown(step, change, image, (len(step) > _FEW) & (state.age == 1))
    update = broyden_update(step, change, size * image, expected)
    factor, rows, weights = update._replace(factor=size * update.factor)
    inverse = inverse.updated(factor, rows, weights)
    if not is_box:
        direction = -factor * ahead - (weights * (rows @ slope)) @ rows
        return state._replace(inverse=inverse), direction

    scale = state.scale * _size_shown(step, change, state.scale**2 * change, True) ** 0.5
    inverse = _refitted(inverse, state.free, region.free, scale)
    direction = xp.where(region.free, -inverse.times(slope), 0)
    return state._replace(scale=scale, free=region.free, inverse=inverse), direction


def _size_shown(step: Array, change: Array, image: Array, is_wanted: Scalar) -> Scalar:
    """The factor that fits a matrix to a step (Shanno and Phua, 1978), or else one."""
    size = (step @ change) / (change @ image)
    return select(is_wanted & (size > 0) & namespace(size).isfinite(size), size, 1)


def _refitted(inverse: DelayedMatrix, was_free: Array, free: Array, scale: Array) -> DelayedMatrix:
    """The estimate for another set of free parameters."""
    xp, changed = namespace(scale), was_free != free
    places = xp.cumsum(changed)

    def refit(number: Scalar, inverse: DelayedMatrix) -> DelayedMatrix:
        index = (places > number).argmax()
        row = inverse.row(index)
        pinning = row / xp.sqrt(row[index])  # leaves the Schur complement
        freeing = xp.where(xp.arange(len(scale)) == index, scale, 0)
        term = select(free[index], freeing, finite(pinning))
        return inverse.updated(1, term[None], xp.where(free[index], 1, -1)[None])

    return fori_loop(0, places[-1], refit, inverse)

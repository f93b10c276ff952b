"""Decides whether a point is a minimum. docs/verdicts.md gives the reasoning."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxgd._backend import (
    Array,
    Scalar,
    cond,
    is_staging,
    like_xla,
    map_rows,
    namespace,
    select,
    while_loop,
)
from jaxgd._data import plan
from jaxgd._objective import kinks
from jaxgd._objective.landscape import Landscape, real_size
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._objective.random_vectors import random_vector
from jaxgd._staging import lockstep
from jaxgd._staging.cache import Effort, bound
from jaxgd._trees import Leaves, is_traced
from jaxgd._verdict import gradient_sampling, plateaus, tolerances, valleys
from jaxgd._verdict.gradient_mapping import within_limits
from jaxgd._verdict.line_probes import Surroundings, probe
from jaxgd._verdict.stationarity import Bar, LocalView, local_view


class Standard(NamedTuple):
    """How close is close enough. It can relax the verdict only as far as `tolerances.loose`."""

    tol: Scalar
    resolutions: list[Scalar]  # machine epsilons as the loss receives the leaves; or one for all
    start: Leaves  # sets the scale of a parameter that ends near zero
    achieved: Scalar  # how far the loss has fallen from there
    stuck: Scalar  # the loss has not moved for a long time
    exhausted: Scalar  # and no learning rate is to blame for that
    seeks_lower: Scalar  # look for a lower point even if this one has failed already


class Doubt(enum.IntEnum):
    NONE = 0
    SLOPE = 1  # the loss goes on falling
    SADDLE = 2
    FLAT = 3
    RUNAWAY = 4
    UNRESOLVED = 5
    KINK = 6
    INFEASIBLE = 7


class Report(NamedTuple):
    doubt: Scalar
    culprit: Scalar  # the parameter most in doubt, by its place in the flattened vector
    found_lower: Scalar
    lower: Leaves

    @property
    def is_minimum(self) -> Scalar:
        return self.doubt == Doubt.NONE


def check(loss: Loss, limits: Limits, point: Leaves, standard: Standard, on_host: bool) -> Report:
    """With `on_host`, `point` is NumPy's; otherwise the whole verdict is one compiled program."""
    with like_xla():
        if on_host:
            return _check(loss, limits, point, standard)
        arguments = loss, limits, point, standard
        lean = plan.saves_memory(real_size(point)) and not (is_staging() or is_traced(arguments))
        return bound(_check, *arguments, effort=Effort.LEAN if lean else Effort.USUAL)()


def _check(loss: Loss, limits: Limits, point: Leaves, standard: Standard) -> Report:
    landscape = Landscape(loss.with_trusted_gradient(), limits, point, thorough=True)
    xp, x = landscape.xp, landscape.flatten(point)
    bar = _bar(landscape, standard)

    def judge(carry: tuple[Scalar, Array, Report]) -> tuple[Scalar, Array, Report]:
        rounds, pinned, _ = carry
        report = _examine(judged, x, bar, pinned, standard.seeks_lower)
        in_doubt = (rounds == 0) & (report.doubt > Doubt.SLOPE) & ~report.found_lower
        in_doubt |= (rounds == 0) & standard.exhausted & ~report.is_minimum & ~report.found_lower
        again = cond(in_doubt, lambda: _ignores_scale(landscape, x, bar.start), lambda: in_doubt)
        # Every ray is then level, so nothing is lost by holding one parameter still.
        largest = xp.argmax(xp.abs(x) / xp.where(x == 0, 1, xp.maximum(abs(x), abs(bar.start))))
        return select(again, rounds + 1, 2), xp.arange(len(x)) == largest, report

    unjudged = Report(xp.int32(Doubt.SLOPE), xp.int32(0), xp.bool_(False), point)
    with landscape.full_precision():
        judged = within_limits(landscape, x)
        first = xp.int32(0), xp.zeros(x.shape, bool), unjudged
        as_smooth = lambda: while_loop(lambda carry: carry[0] < 2, judge, first)[2]
        if limits.prox_penalty is not None or not kinks.may_have_kinks(loss, point):
            return as_smooth()
        # A short cut for the host. Traced, it would compile the smooth verdict twice.
        is_dear = xp is np and landscape.has_dear_hessian
        if is_dear and kinks.is_clearly_smooth(landscape, x, bar.start):
            return as_smooth()
        return _allowing_for_kinks(landscape, x, bar, standard.seeks_lower, as_smooth)


def _allowing_for_kinks(
    landscape: Landscape, x: Array, bar: Bar, seeks_lower: Scalar, as_smooth: Callable[[], Report]
) -> Report:
    """On a kink, the gradient and Hessian tell of one side only."""
    xp, size = landscape.xp, kinks.sizes(landscape, x, landscape.value(x), bar.start)
    unconfirmed = Report(xp.int32(Doubt.KINK), xp.int32(0), xp.bool_(False), landscape.like)
    can_sample = landscape.size <= gradient_sampling.MOST_PARAMETERS

    def by_sampling(report: Report) -> Report:
        found = gradient_sampling.weigh(landscape, x, size, bar, seeks_lower)
        doubt = select(found.is_resolved | found.found_lower, Doubt.KINK, Doubt.UNRESOLVED)
        doubt = xp.asarray(select(found.is_minimum, Doubt.NONE, doubt), xp.int32)
        return Report(doubt, report.culprit, found.found_lower, landscape.unflatten(found.lower))

    def by_curvature(sampled: Report) -> Report:
        """A kink that is only close by, with nothing lower beyond it, spoils no smooth minimum."""
        smooth = as_smooth()
        return smooth._replace(doubt=select(is_on_kink & ~smooth.is_minimum, sampled, smooth).doubt)

    # Such a loss has no curvature to go by between its kinks either, as at an even count's median.
    if can_sample and kinks.is_piecewise_linear(landscape.loss, landscape.like):
        return by_sampling(unconfirmed)
    is_on_kink = kinks.is_on_kink(landscape, x, size)
    if not can_sample:
        return lockstep.when(~is_on_kink, lambda _: as_smooth(), unconfirmed)
    is_wanted = is_on_kink
    if kinks.is_piecewise_polynomial(landscape.loss, landscape.like):
        is_wanted = is_wanted | kinks.is_on_level_stretch(landscape, x, size)
    report = lockstep.when(is_wanted, by_sampling, unconfirmed)
    return lockstep.when(~report.is_minimum & ~report.found_lower, by_curvature, report)


def _bar(landscape: Landscape, standard: Standard) -> Bar:
    xp, dtype, sizes = landscape.xp, landscape.dtype, [real_size([x]) for x in landscape.like]
    by_leaf = xp.maximum(xp.asarray(standard.resolutions, dtype), landscape.eps)
    return Bar(
        tol=xp.asarray(standard.tol, dtype),
        resolution=by_leaf if len(by_leaf) == 1 else xp.repeat(by_leaf, np.array(sizes)),
        start=landscape.flatten(standard.start),
        achieved=xp.asarray(standard.achieved, dtype),
        stuck=standard.stuck,
        exhausted=standard.exhausted,
    )


def _ignores_scale(landscape: Landscape, x: Array, start: Array) -> Scalar:
    """As a Rayleigh quotient does: then y * g(y) is the same at y / 2, and sums to zero (Euler)."""
    xp = landscape.xp
    if landscape.limits.constrains or landscape.size == 1:
        return xp.bool_(False)
    y = x + xp.maximum(abs(x), abs(start)) * random_vector(0, x) / 8
    invariant = lambda y: y * landscape.value_and_gradient(y)[1]
    whole, half = map_rows(invariant, xp.stack([y, y / 2]))
    same = abs(whole - half) <= tolerances.NOISE_FACTOR * landscape.eps * abs(whole)
    return (
        same.all()
        & whole.any()
        & x.any()
        & (abs(whole.sum()) <= landscape.eps**0.5 * abs(whole).sum())
    )


def _examine(
    landscape: Landscape, x: Array, bar: Bar, pinned: Array, seeks_lower: Scalar
) -> Report:
    xp, view = landscape.xp, local_view(landscape, x, bar, pinned)
    culprit, has_run_away = _most_in_doubt(view, bar.start)
    doubt = xp.int32(Doubt.NONE)
    doubt = select(view.is_stationary & xp.isfinite(view.site.value), doubt, Doubt.SLOPE)
    doubt = select(view.is_saddle & view.is_stationary, Doubt.SADDLE, doubt)
    doubt = select(view.is_resolved, doubt, Doubt.UNRESOLVED)
    report = Report(xp.asarray(doubt, xp.int32), culprit, xp.bool_(False), landscape.like)
    # Curvature is blind to plateaus, inflections and losses that fall for ever, so look as well.
    look = lambda: _look_around(landscape, view, bar.start, report, has_run_away)
    report = cond(report.is_minimum | seeks_lower, look, lambda: report)
    runaway = (
        has_run_away & ~report.is_minimum & (report.doubt != Doubt.FLAT) & view.model.has_valley
    )
    return report._replace(doubt=xp.where(runaway, np.int32(Doubt.RUNAWAY), report.doubt))


def _most_in_doubt(view: LocalView, start: Array) -> tuple[Scalar, Scalar]:
    """A parameter that moves along the softest valley, and whether it has run away."""
    xp = namespace(start)
    in_valley = xp.abs(view.softest) / view.site.extent
    growth = xp.where((start != 0) & (in_valley > in_valley.max() / 4), abs(view.site.x / start), 0)
    has_run_away = growth.max() > tolerances.RUNAWAY_GROWTH
    return select(has_run_away, growth.argmax(), in_valley.argmax()).astype(xp.int32), has_run_away


def _look_around(
    landscape: Landscape, view: LocalView, start: Array, report: Report, has_run_away: Scalar
) -> Report:
    xp, site, flat = landscape.xp, view.site, view.model.flat & view.site.free
    extent, awake, felt = plateaus.survey(landscape, site, start, flat)
    dormant = flat & ~awake

    def follow(carry: tuple[Scalar, Surroundings]) -> tuple[Scalar, Surroundings]:
        """By the guessed extents, which keep like parameters alike, and then by the measured."""
        rounds, earlier = carry
        sized = site._replace(extent=select(rounds == 0, site.extent, extent))
        found = probe(landscape, sized, view.model, view.softest, view.vanished, awake)
        again = (rounds == 0) & felt.any() & ~(found.lowest_value < site.value)
        is_one_sided = found.is_one_sided | earlier.is_one_sided
        return select(again, rounds + 1, 2), found._replace(is_one_sided=is_one_sided)

    unseen = Surroundings(site.value, site.x, *[xp.bool_(False)] * 4)
    lines = while_loop(lambda carry: carry[0] < 2, follow, (xp.int32(0), unseen))[1]
    # A curvature too slight to show over the parameter's whole extent may be that of a far tail.
    faint = site.free & ~flat & ((site.extent / view.model.scale) ** 2 <= site.margin)
    # A short cut for the host, which spares a regression dozens of passes over its data.
    if xp is np and faint.any() and not flat.any():
        faint &= ~plateaus.is_quadratic(landscape, site, faint)
    suspects = select(dormant.any(), dormant, faint)
    far = plateaus.scatter(landscape, site, start, suspects)
    found_lower = lines.lowest_value < site.value

    is_featureless = flat.any() & (flat == site.free).all() & (lines.is_level | ~awake.any())
    is_stranded = far.is_lower | (dormant.any() & far.is_felt) | (dormant & felt).any()
    is_flat = is_stranded | is_featureless | (lines.is_one_sided & awake.any())
    doubt = select(report.is_minimum & found_lower, Doubt.SLOPE, report.doubt)
    # A ratio has a pole at zero whether or not its scale matters, so only its growth tells.
    doubt = select(lines.is_one_sided | (lines.has_pole & has_run_away), Doubt.RUNAWAY, doubt)
    if valleys.can_follow(landscape):
        is_suspect = view.may_be_level & ~lines.is_straight & (doubt == Doubt.NONE) & ~is_flat
        is_suspect &= (view.model.nullity > 0) | valleys.is_shallow(view)
        follow_valley = lambda _: valleys.is_tail(landscape, site, view.softest)
        doubt = select(lockstep.when(is_suspect, follow_valley, is_suspect), Doubt.RUNAWAY, doubt)
    stranded = select(far.felt.any(), far.felt, select(suspects.any(), suspects, flat)).argmax()
    return Report(
        xp.asarray(select(is_flat, Doubt.FLAT, doubt), xp.int32),
        xp.asarray(select(is_flat, stranded, report.culprit), xp.int32),
        found_lower,
        landscape.unflatten(lines.lowest),
    )

"""The units in which a quasi-Newton method starts to estimate the curvature.

Most losses come in fair units, where measuring others costs evaluations and gains nothing. So the
user's own are kept until the slopes, or a slow run, speak against them.
"""

from jaxgd._backend import Array, Scalar, cond, namespace, select
from jaxgd._methods.monotone import Iterate
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Region
from jaxgd._objective.preconditioner import precondition

# Spreads: standard deviations of the logarithms of sizes.
_UNEVEN_SLOPES = 1.25  # normal draws have 1.11
_NOISE_OF_PROBES = 0.3
_LEARNABLE = 1.6  # over two decades; networks start at up to 1.2
_CLEARLY_EVENER = 0.5  # more than chance makes of a few slopes
_OUTLIER = 4  # times the noise
_CAUTION = 0.25  # of the distance from zero: a first step is no longer, unless that is under one


def starting_scale(
    landscape: Landscape, here: Iterate, region: Region, may_guess: Scalar, learns: bool = False
) -> Array:
    """A scale whose square, times the slope, makes a fair first step.

    A method that `learns` all the curvature keeps the units of a start that is not zero, unless
    they are far off. Those of a network's random weights outlast the curvature that they start at.
    """
    guessed = _sized(landscape.xp.ones_like(here.x), here, region.slope)
    is_fair = may_guess & ~(_spread(region.slope) > _UNEVEN_SLOPES)
    scale = cond(is_fair, lambda: guessed, lambda: _measured(landscape, here, region))
    if not learns:
        return scale
    is_chosen = 2 * (here.x != 0).sum() > landscape.size
    return select(may_guess & is_chosen & (_spread(scale) < _LEARNABLE), guessed, scale)


def guessed_scale(here: Iterate, slope: Array) -> Array:
    """The same without the Hessian, from the parameters' sizes if those explain the slopes."""
    xp = namespace(slope)
    sizes = xp.where(here.x == 0, 1, abs(here.x))
    is_telling = _spread(sizes * slope) < _spread(slope) - _CLEARLY_EVENER
    return _sized(xp.where(is_telling, sizes, 1), here, slope)


def _measured(landscape: Landscape, here: Iterate, region: Region) -> Array:
    """Equal where it differs only by noise, which would scatter equal eigenvalues."""
    site = here.x, here.value, region.slope, region.free
    xp, scale = landscape.xp, precondition(landscape, *site, for_search=True).scale
    usual = xp.exp(xp.log(scale).mean())
    is_usual = abs(xp.log(scale / usual)) < _OUTLIER * _NOISE_OF_PROBES
    return xp.where(is_usual & (_spread(scale) < _NOISE_OF_PROBES), usual, scale)


def _spread(values: Array) -> Scalar:
    """Zeros aside."""
    xp, seen = namespace(values), values != 0
    logs, count = xp.log(xp.where(seen, abs(values), 1)), seen.sum().astype(values.dtype)
    return xp.sqrt((xp.where(seen, logs - logs.sum() / count, 0) ** 2).sum() / count)


def _sized(units: Array, here: Iterate, slope: Array) -> Array:
    """For a step that would end a parabola at zero, if that is no longer than a cautious one."""
    xp, value, scaled = namespace(slope), abs(here.value), units * slope
    largest = xp.abs(scaled).max()
    steepness = largest * xp.linalg.norm(scaled / largest)  # its square may overflow
    cautious = xp.maximum(_CAUTION * xp.linalg.norm(here.x / units), 1)
    length = xp.minimum(select(value == 0, cautious, 2 * value / steepness), cautious)
    size = xp.sqrt(length) / xp.sqrt(steepness)
    return units * select(xp.isfinite(size), size, 1)

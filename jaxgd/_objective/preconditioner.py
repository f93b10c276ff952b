"""An approximate inverse of the Hessian, for problems too large to form it on all the rows."""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, fori_loop, namespace, select
from jaxgd._objective.curvature import equilibrated_eigen, scale_without_curvature
from jaxgd._objective.landscape import DENSE_AT_MOST, Landscape
from jaxgd._objective.random_vectors import random_signs

_ROUGH_ROUNDS, _ROUNDS = 5, 7  # of four products each
_RIDGE = 8  # units of rounding, added to a sample's curvatures so that none is zero
# Spreads, as `_spread` has them. That of normal draws is 1.1, and that of three decades is 2.
_UNEVEN_SLOPES, _UNEVEN_SCALES, _CLEARLY_EVENER = 2.0, 1.0, 0.5
_CAUTION = 0.25  # of the distance from zero: a first step is no longer, unless that is under one


class Preconditioner(NamedTuple):
    """`scale` equilibrates the Hessian; `inverse`, if there is room for it, inverts the result."""

    scale: Array
    inverse: Array | None

    def solve_scaled(self, vector: Array) -> Array:
        return vector if self.inverse is None else self.inverse @ vector

    def solve(self, gradient: Array) -> Array:
        return self.scale * self.solve_scaled(self.scale * gradient)


def precondition(
    landscape: Landscape, x: Array, value: Scalar, slope: Array, free: Array
) -> Preconditioner:
    """From a sample of the rows where they are many (Byrd, Chin, Neveitt and Nocedal, 2011)."""
    xp, sample = landscape.xp, landscape.on_sample()
    if landscape.has_dense_sample:
        scale, inverse, flat = _inverted(sample, x, free)
    else:
        (scale, flat), inverse = _equilibrate_by_probing(sample, x), None
    scale = xp.where(flat, scale_without_curvature(x, value, slope), scale)
    if sample is landscape:
        return Preconditioner(scale, inverse)

    def from_all_rows() -> Array:  # a rare feature may be missing from the sample
        probe = xp.where(flat, scale, 0) * random_signs(0, x)
        size = abs(scale * landscape.hessian_times(x, probe))
        return xp.where(flat & (size > 0), scale / xp.sqrt(size), scale)

    return Preconditioner(cond(flat.any(), from_all_rows, lambda: scale), inverse)


def invert_hessian(
    landscape: Landscape, x: Array, value: Scalar, slope: Array, free: Array
) -> Preconditioner:
    """From the whole Hessian on all the rows, whatever that costs."""
    scale, inverse, flat = _inverted(landscape, x, free)
    scale = landscape.xp.where(flat, scale_without_curvature(x, value, slope), scale)
    return Preconditioner(scale, inverse)


def first_scale(landscape: Landscape, x: Array, value: Scalar, slope: Array, free: Array) -> Array:
    """Units for a first step: the user's own, unless the slopes show that those are unequal."""
    xp, ones = landscape.xp, landscape.xp.ones_like(x)
    if landscape.size <= DENSE_AT_MOST:
        sizes = xp.where(x == 0, ones, abs(x))
        is_telling = _spread(sizes * slope) < _spread(slope) - _CLEARLY_EVENER
        return _sized(select(is_telling, sizes, ones), x, value, slope)

    def measured() -> Array:
        scale = precondition(landscape, x, value, slope, free).scale
        return select(_spread(scale) > _UNEVEN_SCALES, scale, guessed)

    guessed = _sized(ones, x, value, slope)
    return cond(_spread(slope) > _UNEVEN_SLOPES, measured, lambda: guessed)


def _spread(values: Array) -> Scalar:
    """The standard deviation of the logarithms of the sizes, zeros aside."""
    xp, seen = namespace(values), values != 0
    logs, count = xp.log(xp.where(seen, abs(values), 1)), seen.sum().astype(values.dtype)
    return xp.sqrt((xp.where(seen, logs - logs.sum() / count, 0) ** 2).sum() / count)


def _sized(units: Array, x: Array, value: Scalar, slope: Array) -> Array:
    """For a step that would end a parabola at zero, if that is no longer than a cautious one."""
    xp, scaled = namespace(x), units * slope
    largest = xp.abs(scaled).max()
    steepness = largest * xp.linalg.norm(scaled / largest)
    cautious = xp.maximum(_CAUTION * xp.linalg.norm(x / units), 1)
    length = xp.minimum(select(value == 0, cautious, 2 * abs(value) / steepness), cautious)
    size = xp.sqrt(length) / xp.sqrt(steepness)
    return units * select(xp.isfinite(size), size, 1)


def _inverted(landscape: Landscape, x: Array, free: Array) -> tuple[Array, Array, Array]:
    scale, basis, curvatures, flat = equilibrated_eigen(landscape, x, free)
    curvatures = abs(curvatures) + _RIDGE * landscape.eps * abs(curvatures).max()
    return scale, (basis / curvatures[None]) @ basis.T, flat


def _equilibrate_by_probing(landscape: Landscape, x: Array) -> tuple[Array, Array]:
    """Brings each row's norm near one by products with random signs (Bradley and Murray, 2011)."""
    xp = landscape.xp
    place = (xp.arange(len(x), dtype=xp.int32) & 3).astype(xp.int8)

    def improve(number: Scalar, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        scale, flat = carry
        is_positive = random_signs(number, x) > 0
        units = select(number > 0, scale, xp.zeros(x.shape, x.dtype))

        def add_probe(probe: Scalar, norms: Array) -> Array:
            # Hadamard rows: orthogonal over four neighbours, so a narrow band is measured exactly.
            is_turned = xp.bitwise_count(place & probe.astype(xp.int8)) == 1
            image = landscape.hessian_times(
                x, xp.where(is_turned == is_positive, -scale, scale), units
            )
            return xp.hypot(norms, scale * image / 2)

        norms = fori_loop(0, 4, add_probe, xp.zeros(x.shape, x.dtype))
        seen = (norms > 0) & xp.isfinite(norms)
        # Whole corrections find the order of magnitude; partial ones then average out the noise.
        power = -0.5 / xp.maximum(number - _ROUGH_ROUNDS + 2, 1).astype(x.dtype)
        return xp.where(seen, scale * norms**power, scale), flat & ~seen

    return fori_loop(0, _ROUNDS, improve, (xp.ones_like(x), xp.ones(x.shape, bool)))

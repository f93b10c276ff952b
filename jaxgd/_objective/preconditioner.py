"""An approximate inverse of the Hessian, for problems too large to form it on all the rows."""

from collections.abc import Callable
from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, fori_loop, namespace, select, while_loop
from jaxgd._data import plan
from jaxgd._objective.curvature import equilibrated_eigen, scale_without_curvature
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.random_vectors import random_signs, random_vector

_ROUGH_ROUNDS, _ROUNDS = 5, 7  # of four products each
_RIDGE = 8  # units of rounding, added to a sample's curvatures so that none is zero
_SETTLED = 1.2  # a round whose corrections differ by less has found what a search needs
_DOMINANT = 0.99  # the cosine between a random product and the next power, if one eigenvalue rules
_FIRST_DEFLATED_ROUND = 2  # the orders of magnitude are known by then


class Preconditioner(NamedTuple):
    """`scale` equilibrates the Hessian; `inverse`, if there is room for it, inverts the result."""

    scale: Array
    inverse: Array | None

    def solve_scaled(self, vector: Array) -> Array:
        return vector if self.inverse is None else self.inverse @ vector

    def solve(self, gradient: Array) -> Array:
        return self.scale * self.solve_scaled(self.scale * gradient)


def precondition(
    landscape: Landscape,
    x: Array,
    value: Scalar,
    slope: Array,
    free: Array,
    for_search: bool = False,
) -> Preconditioner:
    """From a sample of the rows where they are many (Byrd, Chin, Neveitt and Nocedal, 2011).

    `for_search` it is rougher, and leaves out a dominant direction, which one step will learn.
    """
    xp, sample = landscape.xp, landscape.on_sample()
    if landscape.has_dense_sample:
        scale, inverse, flat = _inverted(sample, x, free)
    else:
        (scale, flat), inverse = _equilibrate_by_probing(sample, x, for_search), None
        if for_search and not plan.saves_memory(len(x)):
            scale = _without_dominant(sample, x, scale)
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
) -> tuple[Array, Array]:
    """A preconditioner's two parts from the Hessian on all the rows, whatever that costs."""
    scale, inverse, flat = _inverted(landscape, x, free)
    return landscape.xp.where(flat, scale_without_curvature(x, value, slope), scale), inverse


def _inverted(landscape: Landscape, x: Array, free: Array) -> tuple[Array, Array, Array]:
    scale, basis, curvatures, flat = equilibrated_eigen(landscape, x, free)
    curvatures = abs(curvatures) + _RIDGE * landscape.eps * landscape.xp.abs(curvatures).max()
    return scale, (basis / curvatures[None]) @ basis.T, flat


def _equilibrate_by_probing(landscape: Landscape, x: Array, rough: bool) -> tuple[Array, Array]:
    """Brings each row's norm near one by products with random signs (Bradley and Murray, 2011)."""
    xp = landscape.xp

    def improve(carry: tuple[Scalar, Array, Array]) -> tuple[Scalar, Array, Array]:
        number, scale, flat = carry
        units = select(number > 0, scale, xp.zeros(x.shape, x.dtype))
        norms = _row_norms(lambda probe: landscape.hessian_times(x, probe, units), scale, number)
        seen = (norms > 0) & xp.isfinite(norms)
        return *_corrected(number, scale, norms, rough), flat & ~seen

    first = xp.int32(0), xp.ones_like(x), xp.ones(x.shape, bool)
    return while_loop(lambda carry: carry[0] < _ROUNDS, improve, first)[1:]


def _row_norms(times: Callable[[Array], Array], scale: Array, salt: Scalar) -> Array:
    """An estimate for a symmetric matrix with `scale` on both sides."""
    xp, is_positive = namespace(scale), random_signs(salt, scale) > 0
    place = (xp.arange(len(scale), dtype=xp.int32) & 3).astype(xp.int8)

    def add_probe(probe: Scalar, norms: Array) -> Array:
        # Hadamard rows: orthogonal over four neighbours, so a narrow band is measured exactly.
        is_turned = xp.bitwise_count(place & probe.astype(xp.int8)) == 1
        return xp.hypot(norms, scale * times(xp.where(is_turned == is_positive, -scale, scale)) / 2)

    return fori_loop(0, 4, add_probe, xp.zeros(scale.shape, scale.dtype))


def _corrected(number: Scalar, scale: Array, norms: Array, rough: bool) -> tuple[Scalar, Array]:
    """The number of the next round, and its scale."""
    xp = namespace(norms)
    seen = (norms > 0) & xp.isfinite(norms)
    # Whole corrections find the order of magnitude; partial ones then average out the noise.
    power = -0.5 / xp.maximum(number - _ROUGH_ROUNDS + 2, 1).astype(scale.dtype)
    is_settled = rough and (
        xp.where(seen, norms, 0).max() <= _SETTLED**2 * xp.where(seen, norms, xp.inf).min()
    )
    following = select(is_settled, xp.int32(_ROUNDS), number + 1)
    return following, xp.where(seen, scale * norms**power, scale)


def _without_dominant(landscape: Landscape, x: Array, scale: Array) -> Array:
    """Where one eigenvalue outweighs all the rest, the scale that equilibrates the rest.

    Balancing the rows of `I + a a'` by the sizes of `a` would scatter the eigenvalues of `I`.
    """
    xp = landscape.xp

    def power_step(image: Array, scale: Array) -> tuple[Array, Array]:
        direction = scale * (scale * image / xp.linalg.norm(scale * image))
        return direction, landscape.hessian_times(x, direction, scale)

    def improve(carry: tuple[Scalar, Array, Array]) -> tuple[Scalar, Array, Array]:
        number, scale, image = carry
        direction, image = power_step(image, scale)
        conjugate = lambda probe: probe - (image @ probe) / (image @ direction) * direction
        times = lambda probe: landscape.hessian_times(x, conjugate(probe), scale)
        return *_corrected(number, scale, _row_norms(times, scale, number), rough=True), image

    any_image = landscape.hessian_times(x, scale * random_vector(0, x), scale)
    direction, image = power_step(any_image, scale)
    is_dominant = abs(direction @ image) > _DOMINANT * xp.linalg.norm(scale * image)
    unfinished = lambda carry: is_dominant & (carry[0] < _ROUNDS)
    return while_loop(unfinished, improve, (xp.int32(_FIRST_DEFLATED_ROUND), scale, image))[1]

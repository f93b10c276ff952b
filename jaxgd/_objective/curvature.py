"""Models of the Hessian in units of their own, so that those of the parameters do not matter."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._data.rows import Resident
from jaxgd._data.shuffle import random_signs
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Region
from jaxgd._trees import select

_EXACT_ALWAYS, _EXACT_AT_MOST, _SAMPLED_AT_MOST = 24, 256, 768


def sample_rows(landscape: Landscape) -> int | None:
    """How many rows give a good enough Hessian to precondition with, if far fewer than all."""
    loss, size = landscape.loss, landscape.size
    rows = max(4096, 64 * size) if size <= _SAMPLED_AT_MOST else 4096
    on_one_device = isinstance(loss.rows, Resident) and loss.rows.mesh is None
    worthwhile = size > _EXACT_ALWAYS and loss.rows.count >= 8 * rows
    objective = loss.with_trusted_gradient().objective
    any_rows = objective.per_example and not objective.gradients
    return rows if any_rows and on_one_device and worthwhile else None


def has_cheap_hessian(landscape: Landscape) -> bool:
    return landscape.size <= _EXACT_AT_MOST and sample_rows(landscape) is None


def has_dense_preconditioner(landscape: Landscape) -> bool:
    return landscape.size <= _SAMPLED_AT_MOST and sample_rows(landscape) is not None


def _hessian_in(
    landscape: Landscape, x: jax.Array, free: jax.Array, scale: jax.Array, basis: jax.Array
) -> jax.Array:
    """The Hessian along the columns of `scale * basis`; pinned parameters get unit curvature.

    Products along near-eigenvectors resolve curvatures far below `eps` times the largest, which
    products along the axes lose to rounding.
    """
    directions = (jnp.where(free, scale, 0)[:, None] * basis).T
    hessian = landscape.hessian_times(x, directions) @ directions.T
    hessian = jnp.where(jnp.isfinite(hessian), hessian, 0)
    if landscape.limits.is_box:
        hessian += basis.T @ (jnp.where(free, 0, 1)[:, None] * basis)
    return (hessian + hessian.T) / 2


def _equilibrate(hessian: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Scales that bring each row's largest entry near one, and which rows are all zero."""
    size = jnp.abs(hessian)

    def improve(_: int, scale: jax.Array) -> jax.Array:
        largest = (scale[:, None] * size * scale).max(1)
        return scale * jax.lax.rsqrt(jnp.where(largest > 0, largest, 1))

    diagonal = jnp.diagonal(size)
    start = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    return jax.lax.fori_loop(0, 6, improve, start), size.max(1) == 0


class Eigen(NamedTuple):
    """A Hessian that is diagonal along the columns of `scale * basis`, steepest first."""

    scale: jax.Array
    basis: jax.Array
    curvatures: jax.Array
    flat: jax.Array  # parameters with no curvature at all

    @classmethod
    def unknown(cls, x: jax.Array) -> "Eigen":
        ones = jnp.ones_like(x)
        return cls(ones, jnp.eye(len(x), dtype=x.dtype), ones, jnp.zeros(x.shape, bool))

    def rounding(self, eps: float) -> jax.Array:
        return 2 * len(self.scale) ** 0.5 * eps * jnp.abs(self.curvatures).max()

    def redundant(self, slopes: jax.Array, value: jax.Array, eps: float) -> jax.Array:
        """Directions with neither curvature nor slope beyond rounding: a repeated column, say."""
        level = slopes**2 <= (4 * eps) ** 2 * jnp.abs(value) + eps * (slopes @ slopes)
        return level & (jnp.abs(self.curvatures) <= self.rounding(eps))


def equilibrated_eigen(landscape: Landscape, x: jax.Array, free: jax.Array) -> Eigen:
    """The Hessian at `x`, measured along the axes; flat parameters get unit curvature."""
    hessian = _hessian_in(landscape, x, free, jnp.ones_like(x), jnp.eye(len(x), dtype=x.dtype))
    scale, flat = _equilibrate(hessian)
    curvatures, basis = jnp.linalg.eigh(scale[:, None] * hessian * scale + jnp.diag(flat))
    return Eigen(scale, basis[:, ::-1], curvatures[::-1], flat)


def decompose(
    landscape: Landscape,
    x: jax.Array,
    value: jax.Array,
    region: Region,
    last: Eigen,
    afresh: jax.Array,
) -> Eigen:
    """The Hessian at `x`, measured along the eigenvectors of the `last` one unless `afresh`."""
    identity = jnp.eye(len(x), dtype=x.dtype)
    scale, basis = last.scale, jnp.where(afresh, identity, last.basis)
    hessian = _hessian_in(landscape, x, region.free, scale, basis)

    on_axes = basis @ hessian @ basis.T
    change, flat = _equilibrate(on_axes)
    unknown = jnp.where(afresh, scale_without_curvature(x, value, region.slope) / scale, 1)
    change = jnp.where(flat, unknown, change)
    # A parameter whose curvature fades is heading for a plateau, so its scale grows only slowly.
    change = jnp.where(afresh, change, jnp.minimum(change, 2.1))
    rescale = afresh | (jnp.abs(jnp.log2(change)).max() > 1)
    rescaled = (scale * change, identity, change[:, None] * on_axes * change)
    scale, basis, hessian = select(rescale, rescaled, (scale, basis, hessian))

    # Steepest first: in that order the eigensolver keeps the small curvatures accurate.
    curvatures, rotation = jnp.linalg.eigh(-hessian, symmetrize_input=False)
    return Eigen(scale, basis @ rotation, -curvatures, jnp.where(afresh, flat, last.flat))


def scale_without_curvature(x: jax.Array, value: jax.Array, slope: jax.Array) -> jax.Array:
    """Where the loss is linear: a unit step changes it by about its own size, as elsewhere."""
    root = jnp.sqrt(jnp.where(value == 0, 1, jnp.abs(value)))
    scale = root / jnp.abs(slope)
    return jnp.where(jnp.isfinite(scale), scale, jnp.where(x == 0, 1, jnp.abs(x)) / root)


class Preconditioner(NamedTuple):
    """`scale` equilibrates the Hessian; `inverse`, if there is room for it, inverts the result."""

    scale: jax.Array
    inverse: jax.Array | None

    def solve_scaled(self, vector: jax.Array) -> jax.Array:
        return vector if self.inverse is None else self.inverse @ vector

    def solve(self, gradient: jax.Array) -> jax.Array:
        return self.scale * self.solve_scaled(self.scale * gradient)


def precondition(
    landscape: Landscape, x: jax.Array, value: jax.Array, slope: jax.Array, free: jax.Array
) -> Preconditioner:
    rows = sample_rows(landscape)
    sample = landscape if rows is None else landscape.on_sample(rows)
    fallback = scale_without_curvature(x, value, slope)
    if has_dense_preconditioner(landscape):
        scale, basis, curvatures, flat = equilibrated_eigen(sample, x, free)
        curvatures = jnp.abs(curvatures) + 8 * landscape.eps * jnp.abs(curvatures).max()
        inverse = (basis / curvatures) @ basis.T
    else:
        (scale, flat), inverse = _equilibrate_by_probing(sample, x), None
    scale = jnp.where(flat, fallback, scale)
    if rows is None:
        return Preconditioner(scale, inverse)

    def from_all_rows() -> jax.Array:  # a rare feature may be missing from the sample
        probe = jnp.where(flat, scale, 0) * random_signs(0, x.shape, x.dtype)
        size = jnp.abs(scale * landscape.hessian_times(x, probe))
        return jnp.where(flat & (size > 0), scale * jax.lax.rsqrt(size), scale)

    return Preconditioner(jax.lax.cond(flat.any(), from_all_rows, lambda: scale), inverse)


def _equilibrate_by_probing(landscape: Landscape, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Brings each row's norm near one, using only products with random signs."""
    rough_rounds, rounds = 5, 7
    place = jnp.arange(len(x), dtype=jnp.int32) % 4

    def improve(
        number: jax.Array, carry: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        scale, flat = carry
        signs = random_signs(number, x.shape, x.dtype)

        def add_probe(probe: jax.Array, norms: jax.Array) -> jax.Array:
            # Orthogonal over any four neighbours, so that a narrow band is measured exactly.
            pattern = 1 - 2 * (jax.lax.population_count(place & probe) & 1)
            return jnp.hypot(norms, scale * landscape.hessian_times(x, scale * signs * pattern) / 2)

        norms = jax.lax.fori_loop(jnp.int32(0), jnp.int32(4), add_probe, jnp.zeros_like(x))
        seen = (norms > 0) & jnp.isfinite(norms)
        # Whole corrections find the order of magnitude; partial ones then average out the noise.
        power = -0.5 / jnp.maximum(number - rough_rounds + 2, 1).astype(x.dtype)
        return jnp.where(seen, scale * norms**power, scale), flat & ~seen

    return jax.lax.fori_loop(0, rounds, improve, (jnp.ones_like(x), jnp.ones(x.shape, bool)))

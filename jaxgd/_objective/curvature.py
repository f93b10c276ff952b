"""Models of the Hessian in units of their own, so that those of the parameters do not matter."""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, eigh, finite, fori_loop, namespace, select
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Region
from jaxgd._objective.random_vectors import random_vector

_EQUILIBRATION_SWEEPS = 6  # each halves the logarithm of the imbalance
_RESCALE_BEYOND = 2.0  # smaller changes of scale are not worth losing the eigenbasis for
_FASTEST_SCALE_GROWTH = 2.1  # just enough to count as a change
_DIFFERENCE_STEP = (
    0.4  # a power of eps; under a half, as a parameter's size may understate its unit
)
_LONGER = 4  # the checking step, over the longest of the others


def _hessian_in(
    landscape: Landscape, x: Array, free: Array, scale: Array, basis: Array, is_scaled: Scalar
) -> Array:
    """The Hessian along the columns of `scale * basis`; pinned parameters get unit curvature.

    Products along near-eigenvectors resolve curvatures far below `eps` times the largest, which
    products along the axes lose to rounding.
    """
    xp = landscape.xp
    directions = basis.T * xp.where(free, scale, 0)[None]
    hessian = landscape.hessian_times(x, directions, xp.where(is_scaled, scale, 0)) @ directions.T
    hessian = finite(hessian)
    hessian += basis.T @ xp.where(free[:, None], 0, basis)
    return (hessian + hessian.T) / 2


def _scaled(scale: Array, matrix: Array) -> Array:
    return scale[:, None] * matrix * scale[None]


def _equilibrate(hessian: Array) -> tuple[Array, Array]:
    """Scales that bring each row's largest entry near one (Ruiz, 2001), and which rows are zero."""
    xp = namespace(hessian)
    size = xp.abs(hessian)
    root = lambda values: xp.sqrt(xp.where(values > 0, values, 1))
    sweep = lambda _, scale: scale / root(_scaled(scale, size).max(1))
    return fori_loop(0, _EQUILIBRATION_SWEEPS, sweep, 1 / root(size.diagonal())), size.max(1) == 0


class Eigen(NamedTuple):
    """A Hessian that is diagonal along the columns of `scale * basis`, steepest first."""

    scale: Array
    basis: Array
    curvatures: Array
    flat: Array  # parameters with no curvature at all

    @classmethod
    def unknown(cls, x: Array) -> "Eigen":
        xp = namespace(x)
        ones = xp.ones_like(x)
        return cls(ones, xp.eye(len(x), dtype=x.dtype), ones, xp.zeros(x.shape, bool))

    def axes(self, free: Array) -> Array:
        """The eigenvectors as columns, in the parameters' own units."""
        return namespace(free).where(free, self.scale, 0)[:, None] * self.basis

    def rounding(self, eps: float) -> Scalar:
        """The error of a curvature: that of a random symmetric matrix of rounding errors."""
        return 2 * len(self.scale) ** 0.5 * eps * namespace(self).abs(self.curvatures).max()

    def redundant(self, slopes: Array, value: Scalar, eps: float) -> Array:
        """Directions with neither curvature nor slope beyond rounding: a repeated column, say."""
        level = slopes**2 <= (4 * eps) ** 2 * abs(value) + eps * (slopes @ slopes)
        return level & (abs(self.curvatures) <= self.rounding(eps))


def equilibrated_eigen(landscape: Landscape, x: Array, free: Array) -> Eigen:
    """The Hessian at `x`, measured along the axes; flat parameters get unit curvature."""
    xp, (ones, identity, *_) = landscape.xp, Eigen.unknown(x)
    hessian = _hessian_in(landscape, x, free, ones, identity, False)
    scale, flat = _equilibrate(hessian)
    curvatures, basis = eigh(_scaled(scale, hessian) + xp.diag(flat.astype(x.dtype)))
    return Eigen(scale, basis[:, ::-1], curvatures[::-1], flat)


def eigen_by_differences(
    landscape: Landscape, x: Array, gradient: Array, region: Region
) -> tuple[Eigen, Scalar]:
    """The Hessian from one gradient for each parameter; and an estimate of a curvature's error.

    Noise shows as asymmetry. Steps that are too long, or a kink, show in one more difference,
    which goes the other way and further, about as far in each parameter's unit of curvature.
    """
    xp, free = landscape.xp, region.free
    steps = xp.where(x == 0, 1, abs(x)) * landscape.eps**_DIFFERENCE_STEP
    steps = xp.where(free, (x + xp.where(x + steps > region.upper, -steps, steps)) - x, 0)
    changes = lambda moves: xp.where(
        free[None], landscape.gradients(x[None] + moves) - gradient[None], 0
    )
    columns = changes(xp.diag(steps)) / xp.where(free, steps, 1)[:, None]
    columns = xp.where(free[:, None], columns, xp.eye(len(x), dtype=x.dtype))
    scale, flat = _equilibrate((columns + columns.T) / 2)
    scaled = _scaled(scale, columns)

    length = _LONGER * xp.abs(steps / scale).max()
    back = -length * xp.sign(steps) * (1 + xp.abs(random_vector(0, x))) / 2
    missed = xp.linalg.norm(scale * changes((scale * back)[None])[0] - back @ scaled) / length
    curvatures, basis = eigh((scaled + scaled.T) / 2)
    error = xp.linalg.norm(scaled - scaled.T) + missed
    return Eigen(scale, basis[:, ::-1], curvatures[::-1], flat), error


def decompose(
    landscape: Landscape,
    x: Array,
    value: Scalar,
    region: Region,
    last: Eigen,
    afresh: Scalar,
    largest: Array | None = None,
) -> Eigen:
    """The Hessian at `x`, measured along the eigenvectors of the `last` one unless `afresh`.

    `largest` limits the new scale. By default it only grows slowly, since a parameter whose
    curvature fades is heading for a plateau.
    """
    xp = landscape.xp
    identity = xp.eye(len(x), dtype=x.dtype)
    scale, basis = last.scale, xp.where(afresh, identity, last.basis)
    hessian = _hessian_in(landscape, x, region.free, scale, basis, ~afresh)

    on_axes = basis @ hessian @ basis.T
    change, flat = _equilibrate(on_axes)
    change = cond(
        afresh,
        lambda: xp.where(flat, scale_without_curvature(x, value, region.slope) / scale, change),
        lambda: xp.where(flat, 1, change),
    )
    growth = select(afresh, xp.inf, _FASTEST_SCALE_GROWTH) if largest is None else largest / scale
    change = xp.minimum(change, growth)
    scale, basis, hessian = cond(
        afresh | (xp.maximum(change, 1 / change).max() > _RESCALE_BEYOND),
        lambda: (scale * change, identity, _scaled(change, on_axes)),
        lambda: (scale, basis, hessian),
    )
    # Steepest first: in that order the eigensolver keeps the small curvatures accurate.
    curvatures, rotation = eigh(-hessian)
    return Eigen(scale, basis @ rotation, -curvatures, xp.where(afresh, flat, last.flat))


def scale_without_curvature(x: Array, value: Scalar, slope: Array) -> Array:
    """Where the loss is linear: a unit step changes it by about its own size, as elsewhere."""
    xp = namespace(x)
    root = xp.sqrt(xp.where(value == 0, 1, abs(value)))
    scale = root / abs(slope)
    return xp.where(xp.isfinite(scale), scale, xp.where(x == 0, 1, abs(x)) / root)

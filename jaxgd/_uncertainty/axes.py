"""Inverts a Hessian, and finds the directions in which it has no inverse.

The inverse is held as axes that have unit curvature and no coupling: it is `axes.T @ axes`. Only
moves that keep the active constraints count (Aitchison and Silvey, 1958). It takes up to three
rounds of Hessian products:

1. Along the parameters. That resolves curvatures down to `eps` times the largest.
2. If some are near that, along the eigenvectors of the first round, which reaches `eps**2`.
3. If some are small or the loss still slopes, at a point nearer the minimum. A real curvature stays
   as it was. One that was rounding, or came from being off the floor of a level valley, does not.

Every array is NumPy's, in float64, with a leading axis of runs. Axes are rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxgd._backend import finite
from jaxgd._objective.curvature import scale_without_curvature

# Curvatures, in units in which each parameter's own is one. The first five are powers of eps.
_REFINED_BELOW = 0.25  # a float32 sum over many rows may have lost half of its digits
_CLEAR = 0.5  # good enough in the first round to take a Newton step by
_ZERO_BELOW = 1.7  # rounding a repeated column leaves eps**2, with a margin
_TRACE = 1.5  # a zero counts as this much, so that rounding in its axis implicates no parameter
_GAP = 0.75  # beside a curvature this small, a zero may be only the next in a fading series
_CONFIRMED_BELOW = (
    0.05  # a level valley curves less than this at any point that passes as a minimum
)
_SOUND, _SPURIOUS = 0.05, 0.5  # changes of a curvature, as shares of it, in the third round
_LEVEL = 1e-3  # the most of the loss that a valley may offer; a tail that runs away offers it all
_NUDGE = 8  # units of rounding, at most, so that the third round's errors are not the first's
_TRIES = 3  # of the third round, while a curvature is in doubt
_DEPENDENT = 64  # units of rounding: a singular value of unit normals that counts as zero

# (point, directions, each parameter's unit) -> the Hessian times each direction
Products = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Site(NamedTuple):
    x: np.ndarray
    value: np.ndarray
    slope: np.ndarray  # the gradient, less the force of any constraints
    free: np.ndarray  # not held by a bound
    normals: np.ndarray  # of the active constraints; other rows are zero
    dtype: np.dtype  # in which the loss takes a direction
    eps: float


class Axes(NamedTuple):
    """In the parameters' own units."""

    sound: np.ndarray
    null: np.ndarray  # scaled as if they had the most curvature that could have gone unseen
    scale: np.ndarray  # for each parameter, a move of unit curvature
    rank: np.ndarray
    decrement: np.ndarray  # twice the fall that a Newton step predicts
    is_linear: np.ndarray  # most of that is from a slope with no curvature
    probe: np.ndarray  # a move of unit curvature, about equally along all sound axes
    is_saddle: np.ndarray
    is_unresolved: np.ndarray


class _Scaled:
    """The Hessian in units of each parameter's own curvature, on the face of the constraints.

    Across the face it has unit curvature, so that every run keeps a full set of axes.
    """

    def __init__(self, hessian: np.ndarray, times: Products, site: Site) -> None:
        diagonal = abs(np.diagonal(hessian, axis1=1, axis2=2))
        unfelt = scale_without_curvature(site.x, site.value[:, None], site.slope)
        self.site, self._times = site, times
        self.scale = scale = np.where(diagonal > 0, diagonal**-0.5, unfelt)
        self._face = face = _projector(site, scale)
        self.matrix, self.size = scale[..., None] * hessian * scale[:, None], scale.shape[1]
        self.dimensions = np.full(len(scale), self.size)
        if face is not None:
            self.matrix = face @ self.matrix @ face + np.eye(self.size) - face
            self.dimensions = np.trace(face, axis1=1, axis2=2).round().astype(int)
        self.is_finite = np.ones(len(scale), bool)

    def inside(self, axes: np.ndarray) -> np.ndarray:
        return axes if self._face is None else axes @ self._face

    def slopes(self, axes: np.ndarray) -> np.ndarray:
        return times_vector(self.inside(axes), self.scale * self.site.slope)

    def measured(self, x: np.ndarray, axes: np.ndarray) -> np.ndarray:
        inside = self.inside(axes)
        moves = (inside * self.scale[:, None]).astype(self.site.dtype).astype(float)
        products = self._times(x, moves, self.scale)
        self.is_finite &= np.isfinite(products).all((1, 2))
        return products @ moves.mT + (axes - inside) @ (axes - inside).mT


class _Confirmed(NamedTuple):
    """For each axis after the `rotation` that the third round calls for."""

    rotation: np.ndarray
    after: np.ndarray  # its curvature, which was one in size
    is_spurious: np.ndarray
    is_saddle: np.ndarray  # for each run
    is_unresolved: np.ndarray


def invert(hessian: np.ndarray, times: Products, site: Site) -> Axes:
    """`hessian` is finite, and was measured along the parameters."""
    scaled, eps = _Scaled(hessian, times, site), site.eps
    curvatures, axes = _eigen(scaled.matrix)
    lengths = np.where(curvatures > eps**_CLEAR, scaled.slopes(axes) / curvatures, 0)
    newton_step = -times_vector(scaled.inside(axes).mT, lengths) * scaled.scale
    if (curvatures < eps**_REFINED_BELOW).any():
        curvatures, axes = _refined(scaled, curvatures, axes)

    is_zero = abs(curvatures) <= eps**_ZERO_BELOW
    null = _rows(is_zero, axes) / eps ** (_TRACE / 2)
    linear = (scaled.slopes(_rows(is_zero, axes)) ** 2).sum(1) / eps
    axes = _rows(~is_zero, axes / np.sqrt(abs(curvatures))[..., None])
    decrement, mixture = (scaled.slopes(axes) ** 2).sum(1), ~is_zero * scattered(scaled.size)
    nulls, is_saddle, is_unresolved = is_zero.sum(1), *np.zeros((2, len(axes)), bool)

    is_sloping = decrement > _LEVEL * abs(site.value)
    if (~is_zero & (curvatures < _CONFIRMED_BELOW)).any() or is_sloping.any():
        found = _confirmed(scaled, axes, np.where(is_zero, 0, np.sign(curvatures)), newton_step)
        axes, mixture = found.rotation @ axes, times_vector(found.rotation, mixture)
        # Two null axes that share a row still implicate the same parameters.
        null += _rows(found.is_spurious, axes / np.sqrt(np.maximum(abs(found.after), 1))[..., None])
        axes, mixture = _without(found.is_spurious, axes), ~found.is_spurious * mixture
        nulls += found.is_spurious.sum(1)
        is_saddle, is_unresolved = found.is_saddle, found.is_unresolved.any(1)

    has_no_gap = (nulls > 0) & ((axes**2).sum((1, 2)) > eps**-_GAP)
    return Axes(
        sound=scaled.inside(axes) * scaled.scale[:, None],
        null=scaled.inside(null) * scaled.scale[:, None],
        scale=scaled.scale,
        rank=scaled.dimensions - nulls,
        decrement=decrement + linear,
        is_linear=linear > decrement,
        probe=_probe(mixture, axes, scaled.inside(axes)) * scaled.scale,
        is_saddle=is_saddle,
        is_unresolved=is_unresolved | has_no_gap | ~scaled.is_finite,
    )


def _refined(
    scaled: _Scaled, curvatures: np.ndarray, axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The second round. Its axes have unit length and no coupling, but need not be orthogonal."""
    rounding = scaled.site.eps * np.maximum(curvatures[:, :1], 1)
    axes = axes / np.sqrt(np.maximum(abs(curvatures), rounding))[..., None]
    curvatures, rotation = _eigen(scaled.measured(scaled.site.x, axes))
    axes = rotation @ axes
    lengths = np.linalg.norm(axes, axis=2)
    return curvatures / lengths**2, axes / lengths[..., None]


def _confirmed(
    scaled: _Scaled, axes: np.ndarray, signs: np.ndarray, newton_step: np.ndarray
) -> _Confirmed:
    """The third round. `signs` are the curvatures of `axes`, and zero for rows that are."""
    site, first = scaled.site, signs[..., None] * np.eye(scaled.size)

    def at(nudge: np.ndarray) -> _Confirmed:
        x = site.x + np.where(site.free, newton_step + nudge, 0)
        changes, rotation = _eigen(scaled.measured(x, axes) - first)
        before, turned = times_vector(rotation**2, signs), rotation @ axes
        is_soft = (turned**2).sum(2) > 1 / _CONFIRMED_BELOW
        is_level = scaled.slopes(turned) ** 2 <= _LEVEL * abs(site.value)[:, None]
        is_spurious = (abs(changes) > _SPURIOUS) & is_soft & is_level
        is_unresolved = (abs(changes) > _SOUND) & ~is_spurious
        # Unchanged axes mix freely, so what counts is how much of the negative ones they hold.
        negative = (times_vector(rotation**2, 1.0 * (signs < 0)) * ~is_spurious).sum(1)
        return _Confirmed(rotation, before + changes, is_spurious, negative > 0.5, is_unresolved)

    nudges = _NUDGE * site.eps * scattered(_TRIES * scaled.size).reshape(_TRIES, 1, -1) * site.x
    found = at(nudges[0])
    # Rounding may give nearly the same curvature twice by chance, but hardly again and again.
    is_faint = (axes**2).sum((1, 2)) > site.eps**-_GAP
    for nudge in nudges[1:]:
        in_doubt = found.is_unresolved.any(1) | (is_faint & ~found.is_spurious.any(1))
        if not in_doubt.any():
            break
        again = at(nudge)
        is_telling = in_doubt & (again.is_spurious.sum(1) > found.is_spurious.sum(1))
        for kept, new in zip(found, again):
            kept[is_telling] = new[is_telling]
    return found


def times_vector(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("rij,rj->ri", matrices, vectors)


def _projector(site: Site, scale: np.ndarray) -> np.ndarray | None:
    """On the scaled moves that keep the active constraints; None if all do."""
    if site.free.all() and not site.normals.any():
        return None
    face = site.free[..., None] * np.eye(scale.shape[1])
    if not site.normals.any():
        return face
    normals = site.normals * (scale * site.free)[:, None]
    normals = finite(normals / np.linalg.norm(normals, axis=2, keepdims=True))
    _, sizes, across = np.linalg.svd(normals, full_matrices=False)
    across = _rows(sizes > _DEPENDENT * site.eps, across)
    face -= across.mT @ across
    # A parameter that the constraints determine is left exactly still.
    moves = np.diagonal(face, axis1=1, axis2=2) > _DEPENDENT * np.finfo(float).eps
    return face * moves[:, None] * moves[..., None]


def _eigen(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Steepest first. Each coupling comes from the product along the later, softer axis."""
    values, vectors = np.linalg.eigh(-finite(matrices), "L")
    return -values, vectors.mT


def _probe(mixture: np.ndarray, axes: np.ndarray, inside: np.ndarray) -> np.ndarray:
    whole, part = times_vector(axes.mT, mixture), times_vector(inside.mT, mixture)
    curvature = (mixture**2).sum(1) - ((whole - part) ** 2).sum(1)
    return finite(part / np.sqrt(curvature)[:, None])


def _without(chosen: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """The others, less their parts along the chosen: those are free, and may be long."""
    if not chosen.any():
        return axes
    units = _rows(chosen, axes / np.linalg.norm(axes, axis=2, keepdims=True))
    return _rows(~chosen, axes - axes @ np.linalg.pinv(units) @ units)


def _rows(chosen: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    return np.where(chosen[..., None], matrices, 0)


def scattered(size: int) -> np.ndarray:
    """Fixed numbers of either sign, from a quarter to one in size."""
    numbers = np.random.default_rng(0).uniform(-0.75, 0.75, size)
    return numbers + np.sign(numbers) / 4

"""The covariance of each run in a group, or the reason why it has none.

With H the Hessian of the mean loss f, n observations, k parameters and s a row's share of the
gradient, the three kinds are:

    sandwich     inv(H) (sum of s s') inv(H)      (Huber, 1967; White, 1982)
    residual     2 f inv(H) / (n - k)
    likelihood   inv(n H)

Along axes of unit curvature inv(H) is the identity, which leaves only the factor in the middle.
"""

import enum
import functools
from typing import NamedTuple

import numpy as np

from jaxgd._backend import finite
from jaxgd._trees import Tree
from jaxgd._uncertainty import binding
from jaxgd._uncertainty.axes import Axes, Site, invert, times_vector
from jaxgd._uncertainty.fits import Fits
from jaxgd._verdict import tolerances

_NEAR = 0.1  # standard errors from the minimum; so small a shift changes no conclusion
_ROUNDING_UNITS = 4  # of the parameters, and of the loss
_SHORT, _LONG = 0.01, 0.1  # standard errors over which the curvature is checked
_LEAST_STEP = 64  # units of rounding, which leave a difference of gradients two digits
_BENT = 0.25  # a change of curvature over both steps, beyond which it means nothing
_KINKED = 2  # times the Gauss-Newton curvature, which the residuals' own may rival
_SADDLE = -1e-3  # of the Gauss-Newton curvature; rounding stays under this
_VANISHING = 0.2  # slope over curvature in a logarithm: 1 / k where the loss rises as x**k


class Failure(enum.IntEnum):
    NONE = 0
    DIVERGED = 1
    STALLED = 2
    NOT_FINITE = 3
    NOT_A_MINIMUM = 4
    TOO_FEW_ROWS = 5
    UNRESOLVED = 6
    SADDLE = 7
    NOT_SMOOTH = 8
    NEGATIVE = 9


class Recipe(NamedTuple):
    kind: str
    by_gauss_newton: bool
    constrains: bool
    positive: np.ndarray  # for each parameter, whether it is trained as a logarithm
    dtype: np.dtype
    eps: float


class Group(NamedTuple):
    """Each array has a leading axis of runs."""

    fits: Fits
    x: np.ndarray
    converged_at: np.ndarray  # the loss at which the verdict held; otherwise NaN
    observations: np.ndarray  # rows, or residuals, that have any weight
    total_weight: np.ndarray  # the negative log-likelihood over the loss
    rows: np.ndarray  # terms of the loss that have any weight
    clusters: np.ndarray | None  # how many have any weight


class Spread(NamedTuple):
    """In the coordinates that are trained. The covariance is `sound.T @ middle @ sound`."""

    sound: np.ndarray
    null: np.ndarray
    middle: np.ndarray
    at_bound: np.ndarray
    is_constrained: np.ndarray
    active: np.ndarray
    freedom: np.ndarray  # of Student's t; infinite for the normal distribution
    distance: np.ndarray  # from the minimum, in standard errors
    failure: np.ndarray


def spread_of(group: Group, recipe: Recipe) -> Spread:
    fits, x, eps = group.fits, group.x, recipe.eps
    value, gradient = fits.apply(binding.value_and_slope, x, None)
    held: Tree = binding.unbound(x)  # a Binding of NumPy arrays
    if recipe.constrains:
        held = fits.apply(binding.binding_at, x, value, gradient)
    products = binding.gauss_newton_products if recipe.by_gauss_newton else binding.hessian_products
    times = lambda *arrays: fits.apply(products, *arrays, held.multipliers)
    hessian = times(x, np.broadcast_to(np.eye(x.shape[1]), (*x.shape, x.shape[1])), 0 * x)

    # What a bound holds may have no derivative, as a square root has none at zero.
    slope = np.where(held.free, gradient - held.force, 0)
    hessian = np.where(held.free[:, None] & held.free[..., None], hessian, 0)
    is_finite = np.isfinite(value) & np.isfinite(slope).all(1) & np.isfinite(hessian).all((1, 2))
    value, slope, hessian = finite(value), finite(slope), finite(hessian)
    vanished = recipe.positive & _is_vanishing(value, slope, hessian, group.observations)
    site = Site(finite(x), value, slope, held.free & ~vanished, held.normals, recipe.dtype, eps)
    axes = invert(hessian, times, site)

    middle, freedom = _middle(group, recipe.kind, axes, value)
    variance = finite(np.trace(middle, axis1=1, axis2=2) / _count(axes, recipe.kind))
    size = np.linalg.norm(site.x / axes.scale, axis=1)
    # The verdict has seen more than is looked at here, but only for the loss that it was given.
    has_verdict = abs(value - group.converged_at) <= eps**0.5 * abs(value) + (eps * size) ** 2
    error = np.where(has_verdict, tolerances.loose(np.zeros(1), eps), _ROUNDING_UNITS * eps)
    is_at_rest = axes.decrement <= (error * size) ** 2 + _ROUNDING_UNITS * eps * abs(value)
    is_near = is_at_rest | (axes.decrement <= _NEAR**2 * variance)
    is_saddle = axes.is_saddle
    if recipe.by_gauss_newton and not (has_verdict | ~is_near).all():
        is_saddle = is_saddle | (~has_verdict & _curves_down(fits, x, axes, held.multipliers))
    least = _LEAST_STEP * eps * (size + abs(value) ** 0.5)
    steps = [np.maximum(share * variance**0.5, least) for share in (_SHORT, _LONG)]
    is_smooth = _is_smooth(group, axes, steps, held.multipliers, recipe.by_gauss_newton)
    too_few = (axes.rank > 0) & (group.observations <= axes.rank) & (recipe.kind != "likelihood")
    is_unresolved = axes.is_unresolved | ~np.isfinite(middle).all((1, 2))
    is_featureless = (axes.rank == 0) & axes.null.any((1, 2))
    failures = [  # the first that holds
        (~is_finite, Failure.NOT_FINITE),
        (~held.is_feasible, Failure.NOT_A_MINIMUM),
        ((value < 0) & (recipe.kind == "residual"), Failure.NEGATIVE),
        (too_few, Failure.TOO_FEW_ROWS),
        (is_unresolved & (is_near | axes.is_linear), Failure.UNRESOLVED),
        (is_featureless | (axes.is_linear & ~is_near), Failure.NOT_SMOOTH),
        (has_verdict & ~is_smooth, Failure.NOT_SMOOTH),
        (~is_near, Failure.NOT_A_MINIMUM),
        (is_saddle, Failure.SADDLE),
        (~is_smooth, Failure.NOT_SMOOTH),
    ]
    return Spread(
        sound=axes.sound,
        null=axes.null,
        middle=finite(middle),
        at_bound=(held.at_bound & ~held.is_fixed) | vanished,
        is_constrained=held.normals.any(1),
        active=held.active,
        freedom=freedom,
        distance=np.sqrt(axes.decrement / variance),
        failure=np.select(*zip(*failures)),
    )


def _is_vanishing(
    value: np.ndarray, slope: np.ndarray, hessian: np.ndarray, observations: np.ndarray
) -> np.ndarray:
    """A logarithm on its way to minus infinity, where the loss is lower by next to nothing."""
    negligible = _NEAR**2 * abs(value) / observations
    is_on_its_way = slope > _VANISHING * abs(np.diagonal(hessian, axis1=1, axis2=2))
    return is_on_its_way & (slope <= negligible[:, None])


def _middle(
    group: Group, kind: str, axes: Axes, value: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """And the degrees of freedom of an interval."""
    identity, normal = np.eye(group.x.shape[1]), np.full(len(value), np.inf)
    if kind == "likelihood":
        return identity / group.total_weight[:, None, None], normal
    if kind == "residual":
        freedom = (group.observations - axes.rank).astype(float)
        least_value = np.maximum(value - axes.decrement / 2, 0)
        return identity * (2 * least_value / freedom)[:, None, None], freedom
    middle = group.fits.score_products(group.x, axes.sound)
    if (clusters := group.clusters) is not None:  # the correction of Stata and statsmodels
        correction = clusters / (clusters - 1) * (group.rows - 1) / (group.rows - axes.rank)
        middle *= correction[:, None, None]
    return middle, normal


def _count(axes: Axes, kind: str) -> np.ndarray | int:
    """Of the axes that the middle factor has a variance for."""
    return axes.rank if kind == "sandwich" else axes.scale.shape[1]


def _curves_down(fits: Fits, x: np.ndarray, axes: Axes, multipliers: np.ndarray) -> np.ndarray:
    """Whether the whole Hessian does. Gauss-Newton's part of it never can."""
    lengths = np.linalg.norm(axes.null / axes.scale[:, None], axis=2, keepdims=True)
    moves = axes.sound + finite(axes.null / lengths)
    hessian = fits.apply(binding.hessian_products, x, moves, axes.scale, multipliers) @ moves.mT
    return np.linalg.eigvalsh(finite(hessian))[:, 0] < _SADDLE


def _is_smooth(
    group: Group, axes: Axes, steps: list[np.ndarray], multipliers: np.ndarray, roughly: bool
) -> np.ndarray:
    """Whether differences of the gradient show the curvature that autodiff does.

    At a kink they show far more. A step that leaves the loss's domain shows nothing, and passes.
    """

    @functools.cache
    def curvature(which: int) -> np.ndarray:
        move = steps[which][:, None] * axes.probe
        slope = lambda x: group.fits.apply(binding.value_and_slope, x, multipliers)[1]
        change = np.where(move == 0, 0, slope(group.x + move) - slope(group.x - move))
        return times_vector(change[:, None], axes.probe)[:, 0] / (2 * steps[which])

    if roughly:
        is_bent = curvature(0) > _KINKED
        return ~(is_bent & (curvature(0) > _KINKED * curvature(1))) if is_bent.any() else ~is_bent
    is_bent = (abs(curvature(0) - 1) > _BENT) & (axes.rank > 0)
    return ~(is_bent & ~(abs(curvature(1) - 1) <= _BENT)) if is_bent.any() else ~is_bent

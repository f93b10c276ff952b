"""The constraints that hold a point in place, and the Lagrangian that they leave.

These are operations on a landscape: they run on the host for one fit, and traced for many.
"""

from typing import NamedTuple

import numpy as np

from jaxgd._backend import Array, Scalar
from jaxgd._objective.feasible_set import FeasibleSet
from jaxgd._objective.gauss_newton import GaussNewtonLandscape
from jaxgd._objective.lagrangian import Lagrangian
from jaxgd._objective.landscape import Landscape


class Binding(NamedTuple):
    free: Array  # not held by a bound
    at_bound: Array  # whether or not it presses on it
    is_fixed: Array  # between equal bounds
    normals: Array  # of each simplex and relation; zero unless it is active
    multipliers: Array  # of the relations
    active: Array  # the same
    force: Array  # the part of the gradient that they balance
    is_feasible: Scalar


def binding_at(landscape: Landscape, x: Array, value: Scalar, gradient: Array) -> Binding:
    xp, region = landscape.xp, landscape.region(x, gradient)
    none = xp.zeros(0, x.dtype)
    in_box = Binding(
        free=region.free,
        at_bound=(x <= region.lower) | (x >= region.upper),
        is_fixed=xp.broadcast_to(region.lower == region.upper, x.shape),
        normals=xp.zeros((0, len(x)), x.dtype),
        multipliers=none,
        active=none > 0,
        force=xp.zeros_like(x),
        is_feasible=((x >= region.lower) & (x <= region.upper)).all(),
    )
    if not landscape.limits.couples:
        return in_box
    within = FeasibleSet(landscape)
    here = within.at(x)
    lagrangian = Lagrangian(within, here, value, gradient)
    normals = xp.where(lagrangian.active[:, None], here.jacobian, 0)
    return in_box._replace(
        free=lagrangian.balance.free,
        normals=xp.concat([normals, _simplex_normals(landscape)]),
        multipliers=lagrangian.multipliers,
        active=lagrangian.active,
        force=lagrangian.balance.force / lagrangian.scale,
        is_feasible=in_box.is_feasible & within.is_met(here) & within.sums_to_one(x),
    )


def _simplex_normals(landscape: Landscape) -> np.ndarray:
    """A row of ones over the entries of each simplex."""
    places = landscape.unflatten(np.arange(landscape.size))
    rows = [row for at in landscape.limits.simplex for row in _last_axes(places[at])]
    normals = np.zeros((len(rows), landscape.size), landscape.dtype)
    for normal, row in zip(normals, rows):
        normal[row] = 1
    return normals


def _last_axes(leaf: np.ndarray) -> np.ndarray:
    return leaf.astype(int).reshape(-1, leaf.shape[-1])


def unbound(x: np.ndarray) -> Binding:
    """For runs without constraints, which need no program to say so."""
    runs, nowhere = len(x), np.zeros(x.shape, bool)
    none, normals = np.zeros((runs, 0)), np.zeros((runs, 0, x.shape[1]))
    return Binding(~nowhere, nowhere, nowhere, normals, none, none > 0, 0 * x, np.ones(runs, bool))


def value_and_slope(
    landscape: Landscape, x: Array, multipliers: Array | None
) -> tuple[Scalar, Array]:
    """The loss, and with `multipliers` the Lagrangian's gradient."""
    value, gradient = landscape.value_and_gradient(x)
    if multipliers is None or landscape.limits.relations is None:
        return value, gradient
    return value, gradient - multipliers @ FeasibleSet(landscape).at(x).jacobian


def hessian_products(
    landscape: Landscape, x: Array, vectors: Array, scale: Array, multipliers: Array
) -> Array:
    products = landscape.hessian_times(x, vectors, scale)
    if landscape.limits.relations is None:
        return products
    return products - FeasibleSet(landscape).hessian_times(x, multipliers, vectors)


def gauss_newton_products(
    landscape: Landscape, x: Array, vectors: Array, scale: Array, multipliers: Array
) -> Array:
    """The constraints' curvature is left out with the residuals': both have a mean of zero."""
    return GaussNewtonLandscape.of(landscape).hessian_times(x, vectors)

"""Equalities, inequalities, simplices and bounds together, as functions of the flat vector."""

import functools
from typing import NamedTuple

import numpy as np

from jaxgd._backend import Array, Scalar, finite, map_rows
from jaxgd._objective import differences, relations
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.polyhedron import Polyhedron
from jaxgd._staging.cache import bound

# A constraint is met within eps to the first power of the size of its terms, which leaves room for
# rounding inside it. Terms that vanish have no size, so each parameter adds eps to the second.
_MET_WITHIN, _LEAST_SIZE = 0.75, 1.5


class Linearised(NamedTuple):
    x: Array
    values: Array
    jacobian: Array  # zero where it is not finite, as that of a norm is at the origin
    tolerances: Array


class FeasibleSet:
    """Without equalities or inequalities it has one that always holds, so no array is empty."""

    def __init__(self, landscape: Landscape) -> None:
        xp, limits, like = landscape.xp, landscape.limits, landscape.like
        self.landscape, self._relations = landscape, limits.relations
        self.is_equality = limits.relations.is_equality if limits.relations else np.zeros(1, bool)
        zeros = xp.zeros(landscape.size, landscape.dtype)
        box = landscape.region(zeros, zeros)
        self.lower, self.upper = zeros + box.lower, zeros + box.upper
        marks = [at in limits.simplex for at in range(len(like))]
        self.in_simplex = np.repeat(marks, [leaf.size for leaf in like])

    def at(self, x: Array) -> Linearised:
        landscape, xp = self.landscape, self.landscape.xp
        if self._relations is None:
            values, jacobian = xp.ones(1, x.dtype), xp.zeros((1, len(x)), x.dtype)
            return Linearised(x, values, jacobian, 0 * values)
        values, leaves = self._jacobian(landscape.unflatten(x))
        jacobian = finite(landscape.flatten(leaves, values.shape))
        eps = max(landscape.eps, self._relations.resolution)
        tolerances = abs(jacobian) @ (eps**_MET_WITHIN * abs(x) + eps**_LEAST_SIZE)
        return Linearised(x, xp.asarray(values, x.dtype), jacobian, finite(tolerances))

    def violations(self, here: Linearised, held: Array | bool = False) -> Array:
        """By how much each constraint fails; those `held` count as equalities."""
        xp, values = self.landscape.xp, here.values
        amounts = xp.where(self.is_equality | held, abs(values), xp.maximum(-values, 0))
        return xp.where(xp.isnan(values), xp.inf, amounts)

    def is_met(self, here: Linearised, held: Array | bool = False) -> Scalar:
        return (self.violations(here, held) <= here.tolerances).all()

    def sums_to_one(self, x: Array) -> Scalar:
        """Bounds that are traced cannot be checked beforehand, and may not allow it."""
        errors = self.landscape.xp.where(self.in_simplex, self._simplex_totals(x) - 1, 0)
        return (abs(errors) <= self.landscape.eps**0.5).all()

    def most_violated(self, here: Linearised) -> Scalar:
        xp, violations = self.landscape.xp, self.violations(here)
        excess = xp.where(violations > here.tolerances, violations / here.tolerances, 0)
        return excess.argmax().astype(xp.int32)

    def polyhedron(self, here: Linearised, scale: Array) -> tuple[Polyhedron, Array]:
        """For moves in units of `scale`; and the length that each row was divided by."""
        xp, rows = self.landscape.xp, here.jacobian * scale[None]
        largest = xp.abs(rows).max(1)  # so that no square overflows
        largest = xp.where(largest > 0, largest, 1)
        lengths = largest * xp.maximum(xp.linalg.norm(rows / largest[:, None], axis=1), 1)
        polyhedron = Polyhedron(
            matrix=finite(rows / lengths[:, None]),
            offsets=xp.where(rows.any(1), finite(here.values / lengths), 0),
            is_equality=xp.asarray(self.is_equality),
            lower=(self.lower - here.x) / scale,
            upper=(self.upper - here.x) / scale,
            weights=xp.where(self.in_simplex, scale, 0),
            total=self._simplex_totals if self.landscape.limits.simplex else None,
        )
        return polyhedron, lengths

    def moved(self, x: Array, move: Array, scale: Array) -> Array:
        """Exactly on any bound that the move reaches."""
        xp = self.landscape.xp
        point = xp.where(move <= (self.lower - x) / scale, self.lower, x + scale * move)
        return self.nearby(xp.where(move >= (self.upper - x) / scale, self.upper, point))

    def nearby(self, x: Array) -> Array:
        """A point within the bounds and simplices."""
        landscape = self.landscape
        return landscape.flatten(landscape.limits.feasible(landscape.unflatten(x)))

    def hessian_times(self, x: Array, multipliers: Array, vectors: Array) -> Array:
        """That of the constraints weighted by `multipliers`, with each row of `vectors`."""
        landscape, xp = self.landscape, self.landscape.xp
        if self._relations is None:
            return xp.zeros_like(vectors)
        if self._relations.is_twice_differentiable:
            weights = multipliers.astype(self._relations.function.outputs.dtype)
            leaves = self._products(landscape.unflatten(x), weights, landscape.unflatten(vectors))
            products = landscape.flatten(leaves, vectors.shape[:1])
        else:
            slope = lambda point: multipliers @ self.at(point).jacobian
            times = lambda v: differences.hessian_times(slope, x, v, 0 * x, landscape.eps)
            products = map_rows(times, vectors)
        return xp.where(multipliers.any(), products, 0)

    def _simplex_totals(self, vectors: Array) -> Array:
        landscape, xp = self.landscape, self.landscape.xp
        totals = [
            xp.broadcast_to(leaf.sum(-1, keepdims=True), leaf.shape)
            if at in landscape.limits.simplex
            else xp.zeros_like(leaf)
            for at, leaf in enumerate(landscape.unflatten(vectors))
        ]
        return landscape.flatten(totals, vectors.shape[:-1])

    @functools.cached_property
    def _jacobian(self) -> bound[tuple[Array, list[Array]]]:
        return bound(relations.values_and_jacobian, self._relations)

    @functools.cached_property
    def _products(self) -> bound[list[Array]]:
        return bound(relations.hessian_products, self._relations)

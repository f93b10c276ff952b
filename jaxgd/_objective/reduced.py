"""The landscape of a loss along the constraints that are active at a point.

Along them its slope and curvature are the Lagrangian's, so it has a minimum where the second-order
conditions hold (Nocedal and Wright, 2006, section 12.5). Across them it curves up and has no slope.
A constraint that is touched with hardly any force is left open, since the loss may curve
down away from it.
"""

from jaxgd._backend import Array, Scalar, finite, while_loop
from jaxgd._objective.feasible_set import FeasibleSet, Linearised
from jaxgd._objective.lagrangian import Lagrangian
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.polyhedron import Face
from jaxgd._objective.random_vectors import random_vector

_WEAK = 0.75  # a force under eps to this power of the largest may be rounding
_SOFTEST = 1 / 3  # eps to this power: beside less curvature, rounding would pass for a saddle
_CHORD_STEPS = 12  # back to the constraints; each gains as many digits as the probe is short
_NEARLY = 0.25  # the Lagrangian corrects for a miss of the tolerance over eps to this power


class ReducedLandscape(Landscape):
    # Neither a sample of the rows nor differences of its gradient would give its Hessian.
    sample_rows, has_dear_hessian = None, False

    def __init__(self, plain: Landscape, x: Array) -> None:
        super().__init__(plain.loss, plain.limits, plain.like)
        self._plain, self._within = plain, FeasibleSet(plain)
        xp, here = self.xp, self._within.at(x)
        self.lagrangian = lagrangian = Lagrangian(self._within, here, *plain.value_and_gradient(x))
        polyhedron, balance = lagrangian.polyhedron, lagrangian.balance
        forces, weak = abs(balance.force), self.eps**_WEAK
        is_weak = abs(lagrangian.pull + balance.force) <= weak * forces
        self._is_weak = ~balance.free & is_weak & (polyhedron.lower < polyhedron.upper)
        is_strong = balance.multipliers > weak * (xp.abs(polyhedron.matrix) @ abs(lagrangian.pull))
        active = polyhedron.is_equality | is_strong
        self.face = Face(polyhedron, balance.free | self._is_weak, xp.asarray(active))
        # The loss's curvature and the constraints' may nearly cancel, and beside a greater one
        # across the face what is left would pass for rounding.
        probe = self.face.along(random_vector(0, x))
        bend = self.face.along(lagrangian.hessian_times(probe))
        typical = finite(xp.linalg.norm(bend) / xp.linalg.norm(probe))
        self._stiffness = xp.where(typical > 0, xp.clip(typical, self.eps**_SOFTEST, 1), 1)

    def feasible(self, x: Array) -> Array:
        """Back on the active constraints, by Newton's method with the first Jacobian."""
        within, lagrangian, active = self._within, self.lagrangian, self.face.active

        def unfinished(carry: tuple[Scalar, Linearised]) -> Scalar:
            steps, there = carry
            is_off = self.xp.abs(there.values) > there.tolerances
            return (steps < _CHORD_STEPS) & (active & is_off).any()

        def chord(carry: tuple[Scalar, Linearised]) -> tuple[Scalar, Linearised]:
            steps, there = carry
            move = lagrangian.scale * self.face.across(there.values / lagrangian.lengths)
            return steps + 1, within.at(within.nearby(there.x - move))

        x = within.nearby(x)
        if self.limits.relations is None:
            return x
        return while_loop(unfinished, chord, (self.xp.int32(0), within.at(x)))[1].x

    def value(self, x: Array) -> Scalar:
        """Infinite outside the constraints."""
        return self._value_at(self._within.at(x), self._plain.value(x))

    def _value_at(self, there: Linearised, loss: Scalar) -> Scalar:
        xp, active = self.xp, self.face.active
        allowed = xp.where(active, there.tolerances / self.eps**_NEARLY, there.tolerances)
        is_inside = (self._within.violations(there, active) <= allowed).all()
        if self.limits.simplex:
            is_inside &= self._within.sums_to_one(there.x)
        return xp.where(is_inside, self.lagrangian.value(there, loss), xp.inf)

    def value_and_gradient(self, x: Array) -> tuple[Scalar, Array]:
        xp, lagrangian, there = self.xp, self.lagrangian, self._within.at(x)
        loss, gradient = self._plain.value_and_gradient(x)
        slope = lagrangian.slope(there, gradient)
        along = lagrangian.slope_along(self.face, xp.where(self._is_weak, 0, slope))
        slope = xp.where(self._is_weak, 0, xp.where(self.face.free, along, slope))
        return self._value_at(there, loss), slope / lagrangian.scale

    def hessian_times(self, x: Array, vectors: Array, scale: Array | None = None) -> Array:
        """At the point given to the constructor."""
        units = self.lagrangian.scale[None]
        scaled = self.xp.atleast_2d(vectors) / units
        products = self.face.along(self.lagrangian.hessian_products(self.face.along(scaled)))
        products += self._stiffness * self.face.aside(scaled)
        return (products / units).reshape(vectors.shape)

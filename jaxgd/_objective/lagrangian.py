"""The multipliers at a feasible point, and the slope and curvature that the constraints leave."""

from jaxgd._backend import Array, Scalar, finite, namespace
from jaxgd._objective.feasible_set import FeasibleSet, Linearised
from jaxgd._objective.polyhedron import Face, Polyhedron, project
from jaxgd._objective.preconditioner import precondition
from jaxgd._objective.random_vectors import random_vector

_ROUNDING_UNITS = 4
# No size is under eps to this power. All terms may vanish together at a point of no importance, and
# in units that shrank with them a constraint would look sharply bent.
_LEAST_SIZE = 1 / 3


class Metric:
    """Units in which the loss has a curvature of at most about one, and so would a linear one."""

    def __init__(self, within: FeasibleSet, here: Linearised, value: Scalar, gradient: Array):
        landscape, xp, x = within.landscape, within.landscape.xp, here.x
        value, gradient = finite(value), finite(gradient)
        self.hessian: Array | None = None  # of the loss, if it is small enough to form
        if landscape.has_dense_hessian:
            self.hessian = finite(landscape.hessian_times(x, xp.eye(len(x), dtype=x.dtype)))
            curvatures = xp.abs(self.hessian.diagonal())
        else:
            scale = precondition(landscape, x, value, 0 * x, xp.ones(x.shape, bool)).scale
            is_flat = landscape.hessian_times(x, scale * random_vector(0, x), scale) == 0
            curvatures = xp.where(is_flat, 0, finite(scale**-2))
        self.sizes = xp.where(within.in_simplex, 1, _sizes(here, value, gradient))
        # How much the loss changes as a parameter moves by its own size.
        bends = xp.where(curvatures > 0, curvatures * self.sizes**2, xp.inf).min()
        change = (abs(gradient) * self.sizes).max() + finite(bends)
        change = xp.where(change > 0, change, 1)
        self.scale = self.sizes / xp.sqrt(curvatures * self.sizes**2 + change)


def _sizes(here: Linearised, value: Scalar, gradient: Array) -> Array:
    """Below one, a parameter's size is the move that would rival the other terms of a function."""
    xp = namespace(gradient)
    size = xp.abs(here.x)
    slopes = abs(xp.concat([here.jacobian, gradient[None]]))
    terms = abs(finite(xp.append(here.values, value))) + slopes @ size
    reach = xp.where(slopes > 0, terms[:, None] / slopes, 0).max(0)
    least = float(xp.finfo(size.dtype).eps) ** _LEAST_SIZE
    return xp.maximum(size, xp.where(reach > 0, xp.clip(reach, least, 1), 1))


class Lagrangian:
    """The loss less the multiplied constraints. Vectors are in units of `scale`.

    The multipliers come from projecting the gradient on the cone of feasible directions, so they
    have the right signs, and exist for dependent constraints too.
    """

    def __init__(self, within: FeasibleSet, here: Linearised, value: Scalar, gradient: Array):
        xp, metric = within.landscape.xp, Metric(within, here, value, gradient)
        self.within, self.here, self.scale = within, here, metric.scale
        polyhedron, self.lengths = within.polyhedron(here, self.scale)
        touching = within.is_equality | (here.values <= here.tolerances)
        self.polyhedron = polyhedron._replace(offsets=xp.where(touching, 0, polyhedron.offsets))
        self.pull = finite(-self.scale * gradient)
        self.balance = project(_cone(self.polyhedron, touching), self.pull)
        self.multipliers = self.balance.multipliers / self.lengths  # in the user's units
        self.active = within.is_equality | (self.balance.multipliers > 0)
        self._hessian = metric.hessian
        if metric.hessian is not None:
            identity = xp.eye(len(gradient), dtype=gradient.dtype)
            bends = finite(within.hessian_times(here.x, self.multipliers, identity))
            self._hessian = metric.hessian - bends

    @property
    def is_dense(self) -> bool:
        return self._hessian is not None

    def value(self, there: Linearised, loss: Scalar) -> Scalar:
        return loss - self.multipliers @ finite(there.values)

    def slope(self, there: Linearised, gradient: Array) -> Array:
        """Its gradient at any point, without the force of the bounds."""
        turned = self.multipliers @ (there.jacobian - self.here.jacobian)
        return self.scale * (gradient - turned) - self.balance.force

    def slope_along(self, face: Face, slope: Array) -> Array:
        """Zero where it is within the rounding of the forces that cancel."""
        xp, normals = namespace(slope), abs(face.normals)
        forces = xp.where(face.free, abs(self.balance.force), 0)
        rounding = self.within.landscape.eps * (forces + (normals @ forces) @ normals)
        along = face.along(slope)
        return xp.where(abs(along) <= _ROUNDING_UNITS * rounding, 0, along)

    def hessian_times(self, vector: Array) -> Array:
        """For steps, to which a curvature that is not finite counts as none."""
        if self._hessian is not None:
            return self.scale * (self._hessian @ (self.scale * vector))
        return finite(self.hessian_products(vector[None])[0])

    def hessian_products(self, vectors: Array) -> Array:
        """Zero where they are within the rounding of the curvatures that cancel."""
        landscape, x, moves = self.within.landscape, self.here.x, vectors * self.scale[None]
        xp, of_loss = landscape.xp, landscape.hessian_times(x, moves, self.scale)
        left = of_loss - self.within.hessian_times(x, self.multipliers, moves)
        is_rounding = xp.abs(left) < _ROUNDING_UNITS * landscape.eps * xp.abs(of_loss)
        return self.scale[None] * xp.where(is_rounding, 0, left)


def _cone(polyhedron: Polyhedron, touching: Array) -> Polyhedron:
    xp = namespace(touching)
    return polyhedron._replace(
        matrix=xp.where(touching[:, None], polyhedron.matrix, 0),
        offsets=xp.zeros_like(polyhedron.offsets),
        lower=xp.where(polyhedron.lower < 0, -xp.inf, polyhedron.lower),
        upper=xp.where(polyhedron.upper > 0, xp.inf, polyhedron.upper),
    )

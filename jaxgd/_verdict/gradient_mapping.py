"""The landscape of a loss under a general projection or proximal map."""

import jax

from jaxgd._backend import Array, Scalar, into, map_rows
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Limits
from jaxgd._objective.reduced import ReducedLandscape
from jaxgd._objective.spectrum import extreme_curvatures
from jaxgd._staging.cache import compiled
from jaxgd._trees import Leaves

_LANCZOS_STEPS = 12  # the rate needs the largest curvature only to within a factor of two


def within_limits(plain: Landscape, x: Array) -> Landscape:
    """A landscape that has a minimum at `x`, within bounds, if the constrained loss has one."""
    if plain.limits.couples:
        return ReducedLandscape(plain, x)
    return plain if plain.limits.prox is None else ProjectedLandscape(plain, x)


class ProjectedLandscape(Landscape):
    """Its gradient is the gradient mapping `(x - prox(x - rate * gradient)) / rate`.

    That vanishes exactly where the constrained loss is stationary (Nesterov, 2013).
    """

    has_dear_hessian = False  # differences of the mapping would not be symmetric

    def __init__(self, plain: Landscape, x: Array) -> None:
        super().__init__(plain.loss, plain.limits, plain.like)
        xp, self._plain = self.xp, plain
        self._slope = plain.value_and_gradient(x)[1]
        steepest = xp.maximum(*map(abs, extreme_curvatures(plain, x, _LANCZOS_STEPS)))
        # The second term serves a linear loss, which has no curvature to set a rate by.
        steepest += xp.linalg.norm(self._slope) / xp.maximum(xp.linalg.norm(x), self.eps)
        self._rate = xp.where(steepest > 0, 0.5 / steepest, 1).astype(self.dtype)

    def value(self, x: Array) -> Scalar:
        return self._plain.value(x)

    def value_and_gradient(self, x: Array) -> tuple[Scalar, Array]:
        gradient = self.unflatten(self._plain.value_and_gradient(x)[1])
        mapped = self.limits.mapped_gradient(self.unflatten(x), gradient, self._rate)
        return self.value(self.feasible(x)), self.flatten(mapped)

    def hessian_times(self, x: Array, vectors: Array, scale: Array | None = None) -> Array:
        """At the point given to the constructor; the outer factor makes the product symmetric."""
        descend = lambda v: v - self._rate * self._plain.hessian_times(x, v, scale)
        moved = self.unflatten(x - self._rate * self._slope)

        def through(vector: Array) -> Array:
            change = _proximal_change(self.limits, moved, self._rate, self.unflatten(vector))
            return self.flatten(into(self.xp, change))

        descended = descend(vectors)
        mapped = through(descended) if vectors.ndim == 1 else map_rows(through, descended)
        return descend(vectors - mapped) / self._rate


@compiled
def _proximal_change(limits: Limits, params: Leaves, rate: Scalar, change: Leaves) -> Leaves:
    return jax.jvp(lambda params: limits.proximal(params, rate), (params,), (change,))[1]

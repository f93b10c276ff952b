"""A dense quasi-Newton method, for where the Hessian is dear but a matrix of its size is not."""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, namespace, select
from jaxgd._methods.line_search import line_search
from jaxgd._methods.monotone import Iterate, Monotone, MonotoneState
from jaxgd._objective.curvature import scale_without_curvature
from jaxgd._objective.landscape import Landscape
from jaxgd._trees import pytree

_MOST_FAILURES = 2  # one with its matrix and one afresh


class BFGSState(NamedTuple):
    age: Scalar  # steps since the last fresh start
    failures: Scalar
    inverse: Array  # of the Hessian, as estimated


@pytree
class BFGS(Monotone):
    def begin(self, landscape: Landscape, x: Array) -> BFGSState:
        xp = landscape.xp
        return BFGSState(xp.int32(0), xp.int32(0), xp.eye(len(x), dtype=x.dtype))

    def is_exhausted(self, state: MonotoneState) -> Scalar:
        return state.search.failures >= _MOST_FAILURES

    def search(
        self, state: BFGSState, landscape: Landscape, here: Iterate
    ) -> tuple[Iterate, BFGSState]:
        xp, region = landscape.xp, landscape.region(here.x, here.gradient)
        scale = scale_without_curvature(here.x, here.value, region.slope)
        inverse = select(state.age == 0, xp.diag(scale**2 / len(scale)), state.inverse)
        direction = xp.where(region.free, -(inverse @ region.slope), 0)
        new, moved = line_search(landscape, here, region, direction)
        inverse = updated_inverse(inverse, new.x - here.x, new.gradient - here.gradient)
        counts = select(moved, state.age + 1, 0), select(moved, 0, state.failures + 1)
        return new, BFGSState(*counts, inverse)


def updated_inverse(inverse: Array, step: Array, change: Array) -> Array:
    """The BFGS update (Nocedal and Wright, 2006, 6.17). A pair without curvature is skipped."""
    xp, image, rho = namespace(inverse), inverse @ change, 1 / (step @ change)
    half = rho * ((1 + rho * (change @ image)) / 2 * step - image)
    updated = inverse + xp.outer(half, step) + xp.outer(step, half)
    return select((rho > 0) & xp.isfinite(half).all(), updated, inverse)

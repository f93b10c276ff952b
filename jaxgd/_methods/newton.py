"""Trust-region Newton, for problems small enough to form the Hessian at every step."""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, select
from jaxgd._methods.monotone import Iterate, Monotone, MonotoneState
from jaxgd._methods.trust_region import Quadratic, trust_region_search
from jaxgd._objective.curvature import Eigen, decompose
from jaxgd._objective.landscape import Landscape
from jaxgd._trees import pytree


class NewtonState(NamedTuple):
    eigen: Eigen
    radius: Scalar  # zero: start afresh


@pytree
class Newton(Monotone):
    def begin(self, landscape: Landscape, x: Array) -> NewtonState:
        return NewtonState(Eigen.unknown(x), landscape.xp.zeros((), x.dtype))

    def is_exhausted(self, state: MonotoneState) -> Scalar:
        return state.search.radius == 0

    def search(
        self, state: NewtonState, landscape: Landscape, here: Iterate
    ) -> tuple[Iterate, NewtonState]:
        (x, value, gradient), afresh = here, state.radius == 0
        region = landscape.region(x, gradient)
        eigen = decompose(landscape, x, value, region, state.eigen, afresh)
        model = Quadratic.of(eigen, region, value, landscape.eps)
        radius = select(afresh, model.first_radius(value, landscape.eps), state.radius)
        trial = trust_region_search(landscape, here, region, model, radius)
        return trial.point, NewtonState(eigen, trial.radius)

"""L-BFGS (Liu and Nocedal, 1989), for problems too large to form the Hessian at every step.

Unlike optax's, it keeps to bounds, and where the parameters' units are unequal it starts each
update from a measured preconditioner.
"""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, cond, fori_loop, namespace, row_of, select, with_row
from jaxgd._data import plan
from jaxgd._methods.line_search import line_search
from jaxgd._methods.monotone import MOST_FAILURES, Iterate, Retrying
from jaxgd._methods.units import starting_scale
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Region
from jaxgd._objective.preconditioner import Preconditioner, precondition
from jaxgd._trees import pytree

# Pairs. Three to seven do nearly as well as more (Liu and Nocedal), and each is two long vectors.
_MEMORY, _SHORT_MEMORY = 10, 4
# Steps. Probing takes up to 50 products, so it must not come sooner; on a sample they are cheap.
_FIRST_REMEASURE, _FIRST_REMEASURE_ON_SAMPLE = 64, 16
_FORGET_UNTIL = 4  # steps; this early, a fresh dense model is better without the pairs


class LBFGSState(NamedTuple):
    age: Scalar  # steps since the last fresh start
    pairs: Scalar
    failures: Scalar
    steps: Array
    changes: Array  # of the gradient
    preconditioner: Preconditioner


@pytree
class LBFGS(Retrying):
    def begin(self, landscape: Landscape, x: Array) -> LBFGSState:
        xp, size = landscape.xp, landscape.size
        # The host writes a pair in place. A spare row leaves the state before the step whole.
        pairs = _SHORT_MEMORY if plan.saves_memory(size) else _MEMORY + 1
        zero, memory = xp.int32(0), lambda: xp.zeros((pairs, size), x.dtype)
        inverse = xp.zeros((size, size), x.dtype) if landscape.has_dense_sample else None
        return LBFGSState(zero, zero, zero, memory(), memory(), Preconditioner(x, inverse))

    def search(
        self, state: LBFGSState, landscape: Landscape, here: Iterate
    ) -> tuple[Iterate, LBFGSState]:
        trying = state.failures < MOST_FAILURES
        return cond(trying, lambda: _search(state, landscape, here), lambda: (here, state))


def _search(state: LBFGSState, landscape: Landscape, here: Iterate) -> tuple[Iterate, LBFGSState]:
    x, age = here.x, state.age
    region, dense = landscape.region(x, here.gradient), landscape.has_dense_sample
    # Curvature changes most at first, so it is measured when the age is a power of two.
    first = _FIRST_REMEASURE if landscape.sample_rows is None else _FIRST_REMEASURE_ON_SAMPLE
    due = (age & (age - 1) == 0) & (dense | (age == 0) | (age >= first))
    measure = lambda: _preconditioner(landscape, here, region, (age == 0) & (state.failures == 0))
    preconditioner = cond(due, measure, lambda: state.preconditioner)
    pairs = select((age == 0) | (due & dense & (age <= _FORGET_UNTIL)), 0 * age, state.pairs)
    state = state._replace(preconditioner=preconditioner, pairs=pairs)

    boxed = landscape.limits.is_box
    direction = -inverse_hessian_times(state, region.slope, region.free if boxed else None)
    direction = region.inwards(x, direction) if boxed else direction
    new, moved = line_search(landscape, here, region, direction)

    slot = pairs % len(state.steps)
    return new, state._replace(
        age=select(moved, age + 1, 0),
        pairs=pairs + 1,
        failures=select(moved, 0, state.failures + 1),
        steps=with_row(state.steps, slot, new.x - x),
        changes=with_row(state.changes, slot, new.gradient - here.gradient),
    )


def _preconditioner(
    landscape: Landscape, here: Iterate, region: Region, is_first: Scalar
) -> Preconditioner:
    if landscape.has_dense_sample:
        return precondition(landscape, here.x, here.value, region.slope, region.free)
    may_guess = is_first & (landscape.sample_rows is None)
    return Preconditioner(starting_scale(landscape, here, region, may_guess), None)


def inverse_hessian_times(state: LBFGSState, vector: Array, free: Array | None) -> Array:
    """The two-loop recursion (Nocedal, 1980), over the parameters that are not pinned."""
    xp, memory = namespace(vector), len(state.steps)
    stored = xp.minimum(state.pairs, min(memory, _MEMORY))
    keep = lambda vector: vector if free is None else xp.where(free, vector, 0)

    def pair(age: Scalar) -> tuple[Array, Array]:
        slot = (state.pairs - 1 - age) % memory
        return keep(row_of(state.steps, slot)), keep(row_of(state.changes, slot))

    def backwards(age: Scalar, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (vector, alphas, rhos), (step, change) = carry, pair(age)
        rho = 1 / (step @ change)
        rho = select((rho > 0) & xp.isfinite(rho), rho, 0)  # a pair without curvature is skipped
        alpha = rho * (step @ vector)
        return vector - alpha * change, with_row(alphas, age, alpha), with_row(rhos, age, rho)

    def forwards(number: Scalar, vector: Array) -> Array:
        age = stored - 1 - number
        step, change = pair(age)
        return vector + (alphas[age] - rhos[age] * (change @ vector)) * step

    unknown = xp.zeros(memory, vector.dtype), xp.zeros(memory, vector.dtype)
    vector, alphas, rhos = fori_loop(0, stored, backwards, (vector, *unknown))
    change = pair(0)[1]
    size = 1 / (rhos[0] * (change @ state.preconditioner.solve(change)))
    size = select(xp.isfinite(size), size, 1)
    return fori_loop(0, stored, forwards, size * keep(state.preconditioner.solve(vector)))

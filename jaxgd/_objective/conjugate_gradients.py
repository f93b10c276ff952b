"""Preconditioned conjugate gradients (Hestenes and Stiefel, 1952).

It keeps the fall of the quadratic and the softest direction met, and the solution only if asked.
It stops at negative curvature, as Steihaug's (1983) does.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxgd._backend import Array, Scalar, namespace, select, while_loop

_MOST_PRODUCTS = 2000


class Solve(NamedTuple):
    products: Scalar
    residual: Array
    direction: Array
    residual_product: Scalar  # with its own preconditioned self
    gain: Scalar  # rises to vector @ inverse(matrix) @ vector / 2
    softest: Array
    least_curvature: Scalar
    solution: Array  # empty, unless it is kept


def conjugate_gradients(
    times: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    vector: Array,
    done: Callable[[Solve], Scalar],
    keeps_solution: bool = False,
) -> Solve:
    xp = namespace(vector)

    def iterate(solve: Solve) -> Solve:
        length = xp.linalg.norm(solve.direction)
        unit = solve.direction / length
        image = times(unit)
        curvature = unit @ image
        distance = xp.where(curvature > 0, solve.residual_product / length / curvature, 0)
        residual = solve.residual - distance * image
        del image
        preconditioned = precondition(residual)
        product = residual @ preconditioned
        return Solve(
            solve.products + 1,
            residual,
            preconditioned + product / solve.residual_product * solve.direction,
            product,
            solve.gain + distance * solve.residual_product / length / 2,
            select(curvature < solve.least_curvature, unit, solve.softest),
            xp.minimum(curvature, solve.least_curvature),
            solve.solution + distance * unit if keeps_solution else solve.solution,
        )

    def unfinished(solve: Solve) -> Scalar:
        can_go_on = (solve.residual_product > 0) & (solve.least_curvature > 0)
        return can_go_on & (solve.products < _MOST_PRODUCTS) & ~done(solve)

    direction, zero = precondition(vector), xp.zeros((), vector.dtype)
    softest = xp.zeros(vector.shape, vector.dtype)
    solution = xp.zeros(len(vector) if keeps_solution else 0, vector.dtype)
    start = Solve(
        xp.int32(0), vector, direction, vector @ direction, zero, softest, zero + xp.inf, solution
    )
    return while_loop(unfinished, iterate, start)

"""Lowers the Lagrangian's quadratic model over the linearised constraints, within a radius.

As in TRON (Lin and Moré, 1999), conjugate gradients find a step along the present face, and a
projected search follows it onto a smaller face, until a step meets no new constraint.
"""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, namespace, select, while_loop
from jaxgd._objective.lagrangian import Lagrangian
from jaxgd._objective.polyhedron import Face, Polyhedron, project

_FACES = 30  # the next step goes on from where these end
_PROJECTED_LENGTHS = 4  # each a quarter of the last
_MOST_PRODUCTS = 250
_ROUGHLY = 1e-2  # of the slope is left unsolved, where a product is a pass over the data
_ROUNDING_UNITS = 16


class Move(NamedTuple):
    move: Array
    change: Scalar  # of the model
    slope: Array  # of the model, after the move
    free: Array
    active: Array


def lowering_move(lagrangian: Lagrangian, slope: Array, radius: Scalar) -> Move:
    xp, polyhedron = namespace(slope), lagrangian.polyhedron

    def modelled(move: Array, free: Array, active: Array) -> Move:
        bend = lagrangian.hessian_times(move)
        return Move(move, move @ (slope + bend / 2), slope + bend, free, active)

    def on_face(carry: tuple[Scalar, Move]) -> tuple[Scalar, Move]:
        faces, (move, _, _, free, active) = carry
        step = _conjugate_gradients(lagrangian, Face(polyhedron, free, active), carry[1], radius)
        to_bounds, to_rows = _room(polyhedron, move, step, free, active)
        room = xp.minimum(xp.minimum(to_bounds.min(), to_rows.min()), 1)
        bound = xp.where(step < 0, polyhedron.lower, polyhedron.upper)
        reached = xp.where(to_bounds <= room, bound, move + room * step)
        blocked = modelled(reached, free & (to_bounds > room), active | (to_rows <= room))

        def search(carry: tuple[Scalar, Move]) -> tuple[Scalar, Move]:
            found = project(polyhedron.on(free, active, move), move + carry[0] * step)
            bent = modelled(found.move, found.free, active | (found.multipliers > 0))
            return select(bent.change < blocked.change, (0 * room, bent), (carry[0] / 4, blocked))

        shortest = xp.maximum(room, 4.0**-_PROJECTED_LENGTHS)
        _, best = while_loop(lambda carry: carry[0] > shortest, search, (1 + 0 * room, blocked))
        return select(room < 1, faces + 1, _FACES), best

    nothing = xp.zeros_like(slope)
    first = Move(nothing, nothing[0], slope, lagrangian.balance.free, lagrangian.active)
    return while_loop(lambda carry: carry[0] < _FACES, on_face, (xp.int32(0), first))[1]


def _room(
    polyhedron: Polyhedron, move: Array, step: Array, free: Array, active: Array
) -> tuple[Array, Array]:
    """The share of `step` at which each bound, and each row, would be reached."""
    xp, rates = namespace(step), polyhedron.matrix @ step
    gaps = xp.where(step < 0, polyhedron.lower, polyhedron.upper) - move
    slacks = polyhedron.matrix @ move + polyhedron.offsets
    # A row that depends on the active ones changes only by rounding.
    rounding = _ROUNDING_UNITS * xp.finfo(step.dtype).eps * (xp.abs(polyhedron.matrix) @ abs(step))
    return (
        xp.where(free & (step != 0), xp.maximum(gaps / step, 0), xp.inf),
        xp.where(~active & (rates < -rounding), xp.maximum(-slacks / rates, 0), xp.inf),
    )


class _Solve(NamedTuple):
    products_left: Scalar
    step: Array
    residual: Array
    direction: Array


def _conjugate_gradients(lagrangian: Lagrangian, face: Face, start: Move, radius: Scalar) -> Array:
    """Steihaug's (1983): it ends at the radius, which is where negative curvature leads."""
    xp, eps = namespace(start), lagrangian.within.landscape.eps
    norm, first = xp.linalg.norm, face.along(lagrangian.slope_along(face, start.slope))
    rounding = _ROUNDING_UNITS * eps * norm(xp.where(face.free, start.slope, 0))
    enough = xp.maximum((eps**0.5 if lagrangian.is_dense else _ROUGHLY) * norm(first), rounding)

    def iterate(solve: _Solve) -> _Solve:
        left, step, residual, direction = solve
        unit, so_far = direction / norm(direction), start.move + step
        image = lagrangian.hessian_times(unit)
        curvature, outwards = unit @ image, so_far @ unit
        spare = xp.maximum(radius**2 - so_far @ so_far, 0)
        to_edge, to_least = xp.sqrt(outwards**2 + spare) - outwards, -(residual @ unit) / curvature
        is_inside = (curvature > 0) & (to_least < to_edge)
        length = select(is_inside, to_least, to_edge)
        after = face.along(residual + length * image)
        direction = (norm(after) / norm(residual)) ** 2 * direction - after
        return _Solve(select(is_inside, left - 1, 0), step + length * unit, after, direction)

    unfinished = lambda solve: (solve.products_left > 0) & (norm(solve.residual) > enough)
    limit = xp.int32(min(4 * len(first), _MOST_PRODUCTS))
    return while_loop(unfinished, iterate, _Solve(limit, xp.zeros_like(first), first, -first)).step

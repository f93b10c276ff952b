"""The moves that linearised constraints allow: the nearest such move, and the faces of the set.

Bounds and simplices have a direct projection, so only the other constraints get multipliers. Those
maximize the dual, which is concave and piecewise quadratic, by Newton's method on an active set
(Hager and Zhang, 2016). The work grows as the parameters times the square of those constraints.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxgd._backend import Array, Scalar, namespace, select, while_loop

_ROUNDING_UNITS = 4
_RIDGE = 16  # units of rounding: lets the dual's Newton step exist for dependent constraints
_DEPENDENT = 64  # units of rounding: a singular value of unit rows that counts as zero
_STEPS, _STEPS_PER_ROW = 30, 3  # of the dual; only rounding makes it cycle
_LINE_TRIES = 60
_STILL_STEEP, _PAST_THE_TOP = 0.5, 1e-3  # shares of the dual's first slope along a line


class Polyhedron(NamedTuple):
    """Moves `d` within bounds, with `matrix @ d + offsets >= 0` and `total(weights * d) == 0`."""

    matrix: Array  # rows of unit length, or zero
    offsets: Array
    is_equality: Array
    lower: Array
    upper: Array
    weights: Array  # zero outside a simplex
    total: Callable[[Array], Array] | None  # for each entry, the sum over its simplex

    def on(self, free: Array, active: Array, move: Array) -> "Polyhedron":
        """The face on which the active constraints hold exactly, and only the free leave `move`."""
        xp = namespace(move)
        lower, upper = xp.where(free, self.lower, move), xp.where(free, self.upper, move)
        return self._replace(is_equality=self.is_equality | active, lower=lower, upper=upper)

    def within_sums(self, free: Array, vectors: Array) -> Array:
        """The part of a vector, or of each row, that moves only the free and keeps the sums."""
        xp = namespace(free, vectors)
        return self.rebalanced(free, xp.where(xp.broadcast_to(free, vectors.shape), vectors, 0))

    def rebalanced(self, free: Array, vectors: Array) -> Array:
        """With the least change of the free entries that keeps the sums."""
        if self.total is None:
            return vectors
        xp = namespace(free, vectors)
        spread = lambda vector: xp.broadcast_to(vector, vectors.shape)
        weights = xp.where(free, self.weights, 0)
        squares = self.total(weights**2)
        shares = weights / xp.where(squares > 0, squares, 1)
        return vectors - spread(shares) * self.total(spread(self.weights) * vectors)


class Projection(NamedTuple):
    move: Array
    free: Array  # not held by a bound
    multipliers: Array
    force: Array  # of all but the bounds: `move` is `target + force`, clipped


def project(polyhedron: Polyhedron, target: Array, damping: Scalar = 0.0) -> Projection:
    """The move nearest to `target`.

    With `damping`, the rows may be violated at a cost of their square over it, so they need not
    be consistent.
    """
    xp, (matrix, offsets, is_equality, *_) = namespace(target), polyhedron
    eps = xp.finfo(target.dtype).eps

    def at(multipliers: Array) -> Projection:
        force = multipliers @ matrix
        move, free, shift = _onto_simple_set(polyhedron, target + force)
        return Projection(move, free, multipliers, force + shift)

    def residuals(found: Projection) -> Array:
        return matrix @ found.move + offsets + damping * found.multipliers

    def is_unmet(found: Projection) -> Array:
        forces = xp.abs(target) + abs(found.force) + xp.abs(found.multipliers) @ abs(matrix)
        terms = xp.abs(found.move) + xp.where(found.free, forces, 0)
        rounding = _ROUNDING_UNITS * eps * (xp.abs(matrix) @ terms + abs(offsets))
        errors = residuals(found)
        return xp.where(is_equality | (found.multipliers > 0), abs(errors), -errors) > rounding

    def improve(carry: tuple[Scalar, Projection]) -> tuple[Scalar, Projection]:
        left, found = carry
        errors, multipliers = residuals(found), found.multipliers
        rows = polyhedron.within_sums(found.free, matrix)
        gram = rows @ rows.T
        gram += xp.diag(damping + _RIDGE * eps * (gram.diagonal() + eps))
        at_zero = ~is_equality & (multipliers <= 0)
        change = _newton_step(gram, errors, ~at_zero | is_unmet(found), at_zero)
        limits = xp.where(~is_equality & (change < 0), -multipliers / change, xp.inf)

        def along(length: Scalar) -> tuple[Projection, Scalar, Scalar]:
            new = at(xp.where(limits <= length, 0, multipliers + length * change))
            pushed = polyhedron.within_sums(new.free, change @ matrix)
            return new, change @ residuals(new), pushed @ pushed + damping * (change @ change)

        new = _line_search(along, found, change @ errors, xp.minimum(limits.min(), 1))
        return select((new.multipliers == multipliers).all(), 0, left - 1), new

    first = xp.int32(_STEPS + _STEPS_PER_ROW * len(offsets)), at(xp.zeros_like(offsets))
    return while_loop(lambda carry: (carry[0] > 0) & is_unmet(carry[1]).any(), improve, first)[1]


def _newton_step(gram: Array, errors: Array, working: Array, at_zero: Array) -> Array:
    """Over the `working` multipliers, less those at zero that it would make negative."""
    xp = namespace(gram)
    identity = xp.eye(len(errors), dtype=gram.dtype)

    def solve(carry: tuple[Scalar, Array, Array]) -> tuple[Scalar, Array, Array]:
        working = carry[1]
        system = xp.where(working[:, None] & working[None], gram, identity)
        change = xp.linalg.solve(system, xp.where(working, -errors, 0))
        dropped = working & at_zero & (change < 0)
        return dropped.any(), working & ~dropped, change

    return while_loop(lambda carry: carry[0], solve, (xp.bool_(True), working, errors))[2]


class _Bracket(NamedTuple):
    tries: Scalar
    length: Scalar
    too_short: Scalar
    too_long: Scalar
    best: Projection


def _line_search(
    along: Callable[[Scalar], tuple[Projection, Scalar, Scalar]],
    here: Projection,
    first_slope: Scalar,
    longest: Scalar,
) -> Projection:
    """Towards the zero of a slope that rises piecewise linearly; `along` also gives its rate."""

    def attempt(bracket: _Bracket) -> _Bracket:
        length, (new, slope, rate) = bracket.length, along(bracket.length)
        is_short = slope <= -_PAST_THE_TOP * first_slope
        done = is_short & ((slope >= _STILL_STEEP * first_slope) | (length == longest))
        low, high = select(is_short, (length, bracket.too_long), (bracket.too_short, length))
        root, middle = length - slope / rate, select(low > 0, (low + high) / 2, high / 8)
        length = select((low < root) & (root < high), root, middle)
        tries = select(done, _LINE_TRIES, bracket.tries + 1)
        return _Bracket(tries, length, low, high, select(is_short, new, bracket.best))

    first = _Bracket(namespace(here).int32(0), longest, 0 * longest, longest, here)
    unfinished = lambda bracket: (bracket.tries < _LINE_TRIES) & (first_slope < 0)
    return while_loop(unfinished, attempt, first).best


def _onto_simple_set(polyhedron: Polyhedron, target: Array) -> tuple[Array, Array, Array]:
    """The nearest move that keeps the bounds and sums, which entries are free, and the sums' force.

    Entries are fixed on their bounds in rounds, as Bitran and Hax (1981) do.
    """
    xp, (*_, lower, upper, weights, total) = namespace(target), polyhedron
    move, shift = xp.clip(target, lower, upper), xp.zeros_like(target)
    free = (lower < upper) & ((move == target) | (weights > 0))
    if total is None:
        return move, free, shift

    def fix(carry: tuple[Scalar, Array, Array, Array]) -> tuple[Scalar, Array, Array, Array]:
        _, move, free, shift = carry
        squares = total(xp.where(free, weights**2, 0))
        surplus = total(weights * xp.where(free, target, move))
        shift = xp.where(squares > 0, -weights * surplus / squares, shift)
        aim = xp.where(free, target + shift, move)
        move = xp.clip(aim, lower, upper)
        raised = total(weights * (move - aim))
        fixed = ((move > aim) & (raised >= 0)) | ((move < aim) & (raised <= 0))
        return fixed.any(), move, free & ~fixed, shift

    return while_loop(lambda carry: carry[0], fix, (xp.bool_(True), move, free, shift))[1:]


class Face:
    """The directions along a face of a polyhedron, and across it. Its rows may be dependent."""

    def __init__(self, polyhedron: Polyhedron, free: Array, active: Array) -> None:
        xp = namespace(free, active)
        self.polyhedron, self.free, self.active = polyhedron, free, active
        rows = polyhedron.within_sums(free, xp.where(active[:, None], polyhedron.matrix, 0))
        left, sizes, right = xp.linalg.svd(rows, full_matrices=False)
        counts = sizes > _DEPENDENT * xp.finfo(rows.dtype).eps
        # Exact zeros keep a parameter that no active constraint involves apart from the others.
        self.normals = xp.where(counts[:, None] & rows.any(0)[None], right, 0)
        self._inverse = left / xp.where(counts, sizes, xp.inf)[None]

    def along(self, vectors: Array) -> Array:
        """The part of a vector, or of each row, that lies in the face."""
        vectors = self.polyhedron.within_sums(self.free, vectors)
        return vectors - (vectors @ self.normals.T) @ self.normals

    def aside(self, vectors: Array) -> Array:
        """What `along` leaves. Subtracting that would lose the digits of a slight remainder."""
        within = self.polyhedron.within_sums(self.free, vectors)
        return (vectors - within) + (within @ self.normals.T) @ self.normals

    def across(self, changes: Array) -> Array:
        """The shortest move that changes the active rows by so much."""
        changes = namespace(changes).where(self.active, changes, 0)
        return (changes @ self._inverse) @ self.normals

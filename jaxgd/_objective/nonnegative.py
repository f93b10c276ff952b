"""Non-negative least squares, by the active-set method of Lawson and Hanson (1974)."""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, namespace, select, while_loop

_SOLVES_PER_COLUMN = 3  # their limit; only rounding makes the method cycle


class _Solve(NamedTuple):
    solves_left: Scalar
    x: Array
    is_positive: Array


def nonnegative_least_squares(matrix: Array, target: Array) -> Array:
    """The `x >= 0` for which `matrix @ x` is nearest to `target`. Both must be finite."""
    xp, (rows, columns) = namespace(matrix, target), matrix.shape
    lengths = xp.linalg.norm(matrix, axis=0)
    lengths = xp.where(lengths > 0, lengths, 1)
    matrix, places = matrix / lengths[None], xp.arange(columns)
    rounding = rows**0.5 * xp.finfo(matrix.dtype).eps * xp.linalg.norm(target)

    def improve(solve: _Solve) -> _Solve:
        left, x, is_positive = solve
        aim = xp.linalg.lstsq(xp.where(is_positive[None], matrix, 0), target)[0]
        aim = xp.where(is_positive, aim, 0)
        blocks = is_positive & (aim <= 0)
        shares = xp.where(blocks, x / xp.where(x > aim, x - aim, 1), xp.inf)
        stays = is_positive & (places != shares.argmin())
        partway = xp.where(stays, xp.maximum(x + xp.minimum(shares.min(), 1) * (aim - x), 0), 0)
        pull = xp.where(is_positive, 0, (target - matrix @ aim) @ matrix)
        left_after = select(pull.max() > rounding, left - 1, 0 * left)
        widened = _Solve(left_after, aim, is_positive | (places == pull.argmax()))
        return select(blocks.any(), _Solve(left - 1, partway, stays), widened)

    limit = xp.int32(_SOLVES_PER_COLUMN * columns + 1)
    first = _Solve(limit, xp.zeros(columns, matrix.dtype), xp.zeros(columns, bool))
    return while_loop(lambda solve: solve.solves_left > 0, improve, first).x / lengths

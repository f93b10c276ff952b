"""A symmetric matrix that is rescaled and updated at every step, and yet seldom written.

Writing a large matrix takes several times as long as reading it. So updates wait as rows of a thin
array, and are folded in together by one matrix product.
"""

from typing import NamedTuple

import numpy as np

from jaxgd._backend import Array, Scalar, fori_loop, namespace, row_of, with_row

_MOST_ROWS = 96  # enough for the fold to run at the speed of arithmetic, and not of memory
_SIZE_PER_ROW = 8  # so that reading the rows adds little to reading the matrix
_BLOCK = 128  # rows of the matrix that the host folds at once, within its cache
MOST_TERMS = 3  # in one update


class DelayedMatrix(NamedTuple):
    """`factor * matrix + rows.T @ diag(weights) @ rows`.

    On the host an update writes in place, but only to rows that had no weight. So earlier
    matrices stay as they were.
    """

    matrix: Array
    factor: Scalar
    rows: Array
    weights: Array
    count: Scalar  # of the rows in use

    @classmethod
    def of(cls, matrix: Array) -> "DelayedMatrix":
        xp, size, dtype = namespace(matrix), len(matrix), matrix.dtype
        room = min(max(size // _SIZE_PER_ROW, MOST_TERMS), _MOST_ROWS)
        waiting = xp.zeros((room, size), dtype), xp.zeros(room, dtype)
        return cls(matrix, xp.ones((), dtype), *waiting, xp.int32(0))

    def times(self, vector: Array) -> Array:
        waiting = (self.weights * (self.rows @ vector)) @ self.rows
        return self.factor * (self.matrix @ vector) + waiting

    def row(self, index: Scalar) -> Array:
        waiting = (self.weights * self.rows[:, index]) @ self.rows
        return self.factor * row_of(self.matrix, index) + waiting

    def updated(self, factor: Scalar, rows: Array, weights: Array) -> "DelayedMatrix":
        """`factor * self + rows.T @ diag(weights) @ rows`, for up to `MOST_TERMS` finite rows."""
        buffer, all_weights = self.rows, factor * self.weights
        for number in range(len(rows)):
            buffer = with_row(buffer, self.count + number, rows[number])
            all_weights = with_row(all_weights, self.count + number, weights[number])
        count = self.count + len(rows)
        new = DelayedMatrix(self.matrix, factor * self.factor, buffer, all_weights, count)
        # A loop of one trip or none: `cond` would copy the matrix, and under `vmap` always fold.
        is_full = count + MOST_TERMS > len(buffer)
        return fori_loop(0, is_full, lambda _, full: full._folded(), new)

    def _folded(self) -> "DelayedMatrix":
        xp = namespace(self.matrix)
        weighted = self.rows.T * self.weights[None]
        if xp is np:
            matrix = weighted @ self.rows
            for start in range(0, len(matrix), _BLOCK):
                matrix[start : start + _BLOCK] += self.factor * self.matrix[start : start + _BLOCK]
        else:
            matrix = self.factor * self.matrix + weighted @ self.rows
        return DelayedMatrix.of(matrix)

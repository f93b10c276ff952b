"""The eigenvectors of many tiny symmetric matrices, by cyclic Jacobi rotations.

The method is that of Golub and Van Loan (2013), section 8.5. LAPACK spends microseconds on each
matrix, however small, whereas here one NumPy operation serves them all.
"""

import itertools

import numpy as np

_LARGEST = 5  # rows; the rotations cost as its cube
_FEWEST_RUNS = 64  # for each pair of rows: fewer would not repay NumPy's overhead
_MOST_SWEEPS = 12  # convergence is quadratic, and five are seldom needed


def eigh_of_runs(matrices: np.ndarray) -> list[np.ndarray]:
    """The vectors and the rising values, from lower triangles. The runs are on the last axis.

    Both are NaN for a matrix that is not finite.
    """
    size, runs = matrices.shape[1:]
    finite = np.isfinite(matrices).all((0, 1))
    if not (are_finite := finite.all()):
        matrices = np.where(finite, matrices, 0)
    is_worthwhile = size <= _LARGEST and runs >= _FEWEST_RUNS * size * (size - 1) // 2
    if is_worthwhile and matrices.dtype.kind == "f":
        vectors, values = _by_rotations(matrices)
    else:
        found = np.linalg.eigh(matrices.transpose(2, 0, 1))
        vectors, values = found.eigenvectors.transpose(1, 2, 0).copy(), found.eigenvalues.T.copy()
    return [x if are_finite else np.where(finite, x, np.nan) for x in (vectors, values)]


def _by_rotations(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    size, eps = len(matrices), np.finfo(matrices.dtype).eps
    pairs = list(itertools.combinations(range(size), 2))
    # A power of two, so that no square overflows and no digit is lost.
    exponent = np.frexp(abs(matrices).max((0, 1)))[1]
    matrices = np.ldexp(matrices, -exponent)
    values = [matrices[i, i] for i in range(size)]
    off = {frozenset(pair): matrices[pair[::-1]] for pair in pairs}
    columns = list(np.eye(size, dtype=matrices.dtype)[..., None])

    def is_coupled(i: int, j: int) -> bool:
        """Relative to the two values, which keeps small ones accurate (Demmel and Veselić)."""
        return (off[frozenset((i, j))] ** 2 > eps**2 * abs(values[i] * values[j])).any()

    def rotate(i: int, j: int) -> None:
        coupling, gap = off[frozenset((i, j))], (values[j] - values[i]) / 2
        length = abs(gap) + np.sqrt(gap * gap + coupling * coupling)
        tangent = coupling / np.copysign(np.maximum(length, abs(coupling) + tiny), gap)
        cosine = 1 / np.sqrt(1 + tangent * tangent)
        sine, shift = tangent * cosine, tangent * coupling
        turned = lambda a, b: (cosine * a - sine * b, sine * a + cosine * b)
        values[i], values[j] = values[i] - shift, values[j] + shift
        off[frozenset((i, j))] = np.zeros(1, coupling.dtype)
        columns[i], columns[j] = turned(columns[i], columns[j])
        for k in set(range(size)) - {i, j}:
            a, b = frozenset((i, k)), frozenset((j, k))
            off[a], off[b] = turned(off[a], off[b])

    tiny = np.finfo(matrices.dtype).tiny
    for _ in range(_MOST_SWEEPS):
        if not any(is_coupled(*pair) for pair in pairs):
            break
        for pair in pairs:
            rotate(*pair)
    for i, j in pairs:  # a selection sort
        if (swap := values[j] < values[i]).any():
            for each in (values, columns):
                each[i], each[j] = (
                    np.where(swap, each[j], each[i]),
                    np.where(swap, each[i], each[j]),
                )
    vectors = np.stack([np.broadcast_to(column, matrices.shape[1:]) for column in columns], 1)
    return vectors, np.ldexp(np.stack(values), exponent)

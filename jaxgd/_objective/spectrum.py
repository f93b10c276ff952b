"""The Hessian's extreme eigenvalues, in the user's own units unless a scale is given."""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, eigh, fori_loop, with_row
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.random_vectors import random_signs

_BREAKDOWN = 16  # units of rounding: a Lanczos residual this small is noise


class _Lanczos(NamedTuple):
    vector: Array
    previous: Array
    coupling: Scalar
    diagonal: Array
    off_diagonal: Array


def extreme_curvatures(
    landscape: Landscape, x: Array, products: int, scale: Array | float = 1.0
) -> tuple[Scalar, Scalar]:
    """(least, greatest): exact with no more parameters than `products`, else by Lanczos (1950)."""
    xp = landscape.xp
    scale = scale * xp.ones_like(x)
    if landscape.size <= products:
        matrix = scale[None] * landscape.hessian_times(x, xp.diag(scale))
    else:
        matrix = _tridiagonal(landscape, x, products, scale)
    curvatures = eigh((matrix + matrix.T) / 2)[0]
    return curvatures[0], curvatures[-1]


def _tridiagonal(landscape: Landscape, x: Array, products: int, scale: Array) -> Array:
    xp, start = landscape.xp, random_signs(0, x) / landscape.size**0.5

    def iterate(number: Scalar, last: _Lanczos) -> _Lanczos:
        image = scale * landscape.hessian_times(x, scale * last.vector)
        curvature = last.vector @ image
        rest = image - curvature * last.vector - last.coupling * last.previous
        length = xp.linalg.norm(rest)
        exhausted = length <= _BREAKDOWN * landscape.eps * xp.linalg.norm(image)
        coupling = xp.where(exhausted, 0, length)
        return _Lanczos(
            xp.where(exhausted, start, rest / length),
            last.vector,
            coupling,
            with_row(last.diagonal, number, curvature),
            with_row(last.off_diagonal, number, coupling),
        )

    bands = (xp.zeros(products, x.dtype) for _ in range(2))
    first = _Lanczos(start, xp.zeros_like(x), xp.zeros((), x.dtype), *bands)
    *_, diagonal, off_diagonal = fori_loop(0, products, iterate, first)
    return xp.diag(diagonal) + xp.diag(off_diagonal[:-1], 1) + xp.diag(off_diagonal[:-1], -1)

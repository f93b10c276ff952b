"""Sets aside negative curvature that only moves out of the bounds could use.

Between two parameters that sit on bounds, a coupling that raises the loss as both move inwards
can be dropped: a semidefinite matrix plus a nonnegative one is copositive (Diananda, 1962).
"""

from collections.abc import Callable

import numpy as np

from jaxgd._backend import Array, Scalar, cond, fori_loop, namespace, with_row
from jaxgd._objective.limits import Region

_MOST_MEASURED = 1024  # parameters; each takes a Hessian product, and a row of a dense matrix


def inwards(x: Array, region: Region) -> Array:
    """1 or -1, whichever way leads off a parameter's bound, and 0 if it is on none."""
    return (x <= region.lower).astype(np.int8) - (x >= region.upper).astype(np.int8)


def helpful(hessian: Array, signs: Array) -> Array:
    """The couplings that can be dropped. `signs` are from `inwards`."""
    xp = namespace(hessian)
    helps = (signs[:, None] * hessian * signs[None] > 0) & ~xp.eye(len(signs), dtype=bool)
    return xp.where(helps, hessian, 0)


def helpful_product(
    times: Callable[[Array], Array], signs: Array, priority: Array, spare: float
) -> Callable[[Array], Array]:
    """The product with `helpful` couplings, for a Hessian that is known only by `times`.

    It measures the parameters on bounds that have most `priority`; leaving out others only drops
    less. Their own curvatures give up `spare` as well, so that what passes is a strict minimum.
    """
    xp, size, dtype = namespace(priority), len(priority), priority.dtype
    most = min(size, _MOST_MEASURED)
    count = xp.minimum((signs != 0).sum(), most).astype(xp.int32)

    def choose(slot: Scalar, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        places, slots = carry
        place = xp.where((signs != 0) & (slots == most), xp.fmax(priority, 0), -1).argmax()
        return with_row(places, slot, place), with_row(slots, place, slot)

    unchosen = xp.zeros(most, xp.int32), xp.full(size, most, xp.int32)
    places, slots = fori_loop(0, count, choose, unchosen)

    def measure(slot: Scalar, block: Array) -> Array:
        return with_row(block, slot, times((slots == slot).astype(dtype))[places])

    block = fori_loop(0, count, measure, xp.zeros((most, most), dtype))
    chosen = xp.where(xp.arange(most) < count, signs[places], 0).astype(dtype)
    block = helpful((block + block.T) / 2, chosen) + xp.diag(spare * abs(chosen))
    product = lambda vector: xp.pad(block @ vector[places], (0, 1))[slots]
    return lambda vector: cond(count > 0, lambda: product(vector), lambda: xp.zeros_like(vector))

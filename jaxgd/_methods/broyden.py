"""The self-scaled Broyden update of an inverse Hessian `H` (Al-Baali, 1998).

For a step `s` that changed the gradient by `y`, and with `v = s / s'y - Hy / y'Hy`, it is

    (H - Hy y'H / y'Hy + phi * y'Hy * v v') / tau + s s' / s'y.

BFGS has `phi = tau = 1`. It soon mends an `H` that is too large, but is slow with one that is too
small, as it always is where the curvature fades. So `tau` enlarges all of `H` when a step proves
short. A cautious update does only that (Oren and Luenberger, 1974). A bold one enlarges `H` more,
and has `phi` lean towards the symmetric rank-one update, by the formulas and letters of Urbán,
Stefanou and Pons (2025). Its steps often overshoot, which only a long run repays.
"""

from typing import NamedTuple

from jaxgd._backend import Array, Scalar, namespace, select


class Update(NamedTuple):
    """Turns `H` into `factor * H + rows.T @ diag(weights) @ rows`."""

    factor: Scalar
    rows: Array
    weights: Array


def broyden_update(step: Array, change: Array, image: Array, expected: Scalar) -> Update:
    """`image` is `H @ change`, and `expected` is `step @ inv(H) @ step`, or zero to be cautious.

    A pair without curvature changes nothing.
    """
    xp, curvature, length = namespace(step), step @ change, change @ image
    phi, tau = _self_scaling(expected / curvature, length / curvature, len(step))
    new, old = step / xp.sqrt(curvature), image / xp.sqrt(length)
    rows = xp.stack([new, old, xp.sqrt(length / curvature) * new - old])
    one = xp.ones((), step.dtype)
    update = Update(one / tau, rows, xp.stack([one, -one / tau, one * phi / tau]))
    unchanged = Update(one, xp.zeros_like(rows), xp.zeros_like(update.weights))
    return select(xp.isfinite(rows).all() & xp.isfinite(update.factor), update, unchanged)


def _self_scaling(b: Scalar, h: Scalar, size: int) -> tuple[Scalar, Scalar]:
    xp = namespace(b)
    a = xp.maximum(b * h - 1, xp.finfo(b.dtype).eps)  # at zero, all the family's updates agree
    # h * (1 - sqrt(a / (1 + a))), without the cancellation.
    least = xp.minimum(1, h / (1 + a) / (1 + xp.sqrt(a / (1 + a))))
    theta = xp.maximum((least - 1) / a, xp.minimum(1 / least, (1 - b) / b))
    sigma = xp.maximum(1 + a * theta, least)
    shrink, spread = xp.minimum(1, 1 / b), sigma ** (-1 / max(size - 1, 1))
    tau = select(
        theta <= 0, xp.minimum(shrink * spread, sigma), shrink * xp.minimum(spread, 1 / theta)
    )
    phi = (1 - theta) / sigma
    return select((b > 0) & xp.isfinite(phi / tau), (phi, tau), (1, xp.minimum(1, h)))

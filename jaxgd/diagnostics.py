"""Questions to ask of a loss: is my gradient right, which rate, what curvature, is it convex?

Each function takes `loss`, `params` and `data` as [`minimize`][jaxgd.minimize] does.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks as checks
from jaxgd._api.call import Call
from jaxgd._api.prepare import prepare
from jaxgd._api.sweep import sweep
from jaxgd._backend import Scalar, like_xla
from jaxgd._objective import derivatives
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._objective.spectrum import extreme_curvatures
from jaxgd._staging.cache import compiled
from jaxgd._status import Status
from jaxgd._trees import Leaves, Tree, norm
from jaxgd._verdict.quadratic_model import quadratic_model

_EXACT_UP_TO = 128  # parameters; past this, so many Lanczos steps

__all__ = [
    "ConvexityTest",
    "Curvature",
    "GradientCheck",
    "RateTest",
    "check_convexity",
    "check_gradient",
    "curvature",
    "learning_rate_test",
]


@dataclasses.dataclass(frozen=True)
class GradientCheck:
    """True if every leaf agrees.

    Attributes:
        errors: For each leaf's name, the norm of the difference over the larger of the two norms.
        wrong: The names of the leaves that disagree.
    """

    errors: dict[str, float]
    wrong: list[str]

    def __bool__(self) -> bool:
        return not self.wrong


def check_gradient(
    loss: Callable[..., Any],
    grad: Callable[..., Any],
    params: Tree,
    data: Any = None,
    *,
    rtol: float | None = None,
) -> GradientCheck:
    """Compare `grad` with autodiff, leaf by leaf, at a point that is not a minimum.

    `rtol` is by default the square root of the machine epsilon.
    """
    prepared = prepare(Call(loss, params, data, grad=checks.function("grad", grad)))
    errors = map(float, _gradient_errors(prepared.landscape().loss, prepared.start.params))
    named = dict(zip((slot.name for slot in prepared.layout.trained), errors))
    allowed = max(prepared.problem.settings.resolutions) ** 0.5 if rtol is None else rtol
    return GradientCheck(named, [name for name, error in named.items() if not error <= allowed])


def _gradient_errors(loss: Loss, params: Leaves) -> list[Scalar]:
    given, derived = (
        jax.device_get(derivatives.gradient_program(each, params)(params)[1])
        for each in (loss, loss.with_objective(gradients={}))
    )
    # A leaf whose gradient is zero but for rounding is judged against the whole gradient.
    floor = jnp.finfo(given[0].dtype).eps ** 0.5 * norm(derived) + jnp.finfo(given[0].dtype).tiny
    with like_xla():
        return [norm([a - b]) / max(norm([a]), norm([b]), floor) for a, b in zip(given, derived)]


@dataclasses.dataclass(frozen=True)
class RateTest:
    """The loss after a short run at each of many rates.

    Attributes:
        rates: In rising order.
        losses: The loss after each run; infinite if it diverged.
        suggestion: The best rate, or half of it if a rate three times as high does harm.
    """

    rates: np.ndarray
    losses: np.ndarray
    suggestion: float


def learning_rate_test(
    loss: Callable[..., Any],
    params: Tree,
    data: Any = None,
    *,
    rates: Any = None,
    steps: int = 100,
    **options: Any,
) -> RateTest:
    """Try many rates for `steps` steps each, all from `params`.

    By default the rates span seven decades around one over the loss's curvature, or from 1e-6 to 10
    for an `optimizer` factory. `options`, such as `batch_size`, go to [`sweep`][jaxgd.sweep].
    """
    if rates is None:
        rates = np.logspace(-6, 1, 36)
        if options.get("optimizer") is None:
            extras = options.get("extras")
            steepest = np.abs(
                _extremes(prepare(Call(loss, params, data, extras=extras)).landscape())
            ).max()
            rates = rates * (100 / steepest if 0 < steepest < np.inf else 1)
    rates = np.sort(np.asarray(rates, float))
    runs = sweep(loss, params, data, learning_rate=rates, max_steps=steps, stop=None, **options)
    losses = np.where(runs.status == Status.DIVERGED, np.inf, runs.loss)
    if not np.isfinite(losses).any():
        raise ValueError(
            f"Every rate diverged, down to {rates[0]:.2g}. Check the loss and the data."
        )
    best = rates[losses.argmin()]
    near_the_edge = (losses[rates <= 3 * best] > losses[0]).any()
    return RateTest(rates, losses, float(best / 2 if near_the_edge else best))


@dataclasses.dataclass(frozen=True)
class Curvature:
    """The Hessian at a point.

    Attributes:
        smallest: Its smallest eigenvalue.
        largest: Its largest eigenvalue, L.
        condition_number: Their ratio; infinite unless they have the same sign.
        max_stable_rate: 2 / L. Plain descent diverges from here at any higher rate.
        kind: What the point is if its gradient is zero. `"degenerate"`: curvature cannot tell.
        gradient_norm: The norm of that gradient.
    """

    smallest: float
    largest: float
    condition_number: float
    max_stable_rate: float
    kind: Literal["minimum", "maximum", "saddle", "degenerate"]
    gradient_norm: float


def curvature(loss: Callable[..., Any], params: Tree, data: Any = None) -> Curvature:
    """Measure the Hessian by its products with vectors.

    Past 128 parameters the eigenvalues are Lanczos estimates, which err towards the middle.
    """
    prepared = prepare(Call(loss, params, data))
    problem, landscape = prepared.problem, prepared.landscape()
    smallest, largest = map(float, _extremes(landscape))
    least, greatest, gradient_norm = map(float, _scaled_extremes(landscape))
    if not math.isfinite(smallest + largest + gradient_norm):
        raise ValueError("The gradient or the curvature is not finite at params.")
    rounding = 16 * max(problem.settings.resolutions) * max(-least, greatest)
    kind: Any = "degenerate"
    if least > rounding or greatest < -rounding:
        kind = "minimum" if least > 0 else "maximum"
    elif least < -rounding and greatest > rounding:
        kind = "saddle"
    ratio = largest / smallest if smallest * largest > 0 else math.inf
    rate = 2 / largest if largest > 0 else math.inf
    return Curvature(smallest, largest, max(ratio, 1 / ratio), rate, kind, gradient_norm)


def _extremes(landscape: Landscape) -> tuple[Scalar, Scalar]:
    with landscape.full_precision(), like_xla():
        return extreme_curvatures(landscape, landscape.flatten(landscape.like), _EXACT_UP_TO)


def _scaled_extremes(landscape: Landscape) -> tuple[Scalar, Scalar, Scalar]:
    """Scaling keeps the eigenvalues' signs, and lifts small ones clear of rounding."""
    x = landscape.flatten(landscape.like)
    with landscape.full_precision(), like_xla():
        value, gradient = landscape.value_and_gradient(x)
        scale = quadratic_model(landscape, x, value, gradient, landscape.region(x, gradient)).scale
        return *extreme_curvatures(landscape, x, _EXACT_UP_TO, scale), norm([gradient])


@dataclasses.dataclass(frozen=True)
class ConvexityTest:
    """The outcome of sampling. No number of samples can prove a loss convex.

    Attributes:
        violation: Two points whose midpoint's loss is above the mean of theirs, or None.
        excess: By how much.
        message: The same in words.
    """

    violation: tuple[Tree, Tree] | None
    excess: float
    message: str


def check_convexity(
    loss: Callable[..., Any],
    params: Tree,
    data: Any = None,
    *,
    radius: float = 1.0,
    samples: int = 256,
    seed: Any = 0,
) -> ConvexityTest:
    """Look for a segment along which the loss is not convex.

    The segments' ends are within `radius` of `params` in each coordinate.
    """
    if not 0 < radius < math.inf:
        raise ValueError(f"radius must be a positive number, but is {radius!r}.")
    prepared = prepare(Call(loss, params, data, seed=seed))
    if prepared.problem.settings.reads_loader:
        raise ValueError("A test of convexity needs its data as arrays, but data is a loader.")
    key = jax.random.wrap_key_data(jnp.asarray(prepared.start.seed), impl="threefry2x32")
    keys = jax.random.split(key, checks.whole_number("samples", samples) or 1)
    excess, tested, ends = _worst_segment(
        prepared.landscape().loss, prepared.start.params, keys, radius
    )
    if excess > 0:
        first, second = map(prepared.layout.restore, ends)
        message = f"Not convex: a midpoint lies {excess:.3g} above its chord."
        return ConvexityTest((first, second), float(excess), message)
    message = f"No violation on {tested} segments where the loss is finite. That is not a proof."
    return ConvexityTest(None, 0.0, message)


@compiled
def _worst_segment(loss: Loss, params: Leaves, keys: jax.Array, radius: Scalar) -> Tree:
    landscape = Landscape(loss, Limits(), params)
    x = landscape.flatten(params)

    def ends(key: jax.Array) -> jax.Array:
        place, size = jax.random.split(key)
        first, second = x + radius * jax.random.uniform(place, (2, len(x)), x.dtype, -1, 1)
        # Short segments find small dents, and long ones find separate basins.
        share = jnp.minimum(1, 10 ** jax.random.uniform(size, (), x.dtype, -2, 1))
        return jnp.stack([first, first + share * (second - first)])

    def excess(key: jax.Array) -> jax.Array:
        values = jax.lax.map(landscape.value, jnp.vstack([ends(key), ends(key).mean(0)]))
        above = values[2] - values[:2].mean()
        reach = (
            jnp.abs(values[1] - values[0])
            * jnp.max(jnp.abs(ends(key)))
            / jnp.max(jnp.abs(jnp.diff(ends(key), axis=0)))
        )
        return above, above - 64 * landscape.eps * (jnp.abs(values).max() + reach)  # type: ignore[return-value]

    above, clear = jax.lax.map(excess, keys)
    worst = jnp.argmax(jnp.where(jnp.isfinite(clear), clear, -jnp.inf))
    found = jnp.where(clear[worst] > 0, above[worst], 0)
    return found, jnp.isfinite(above).sum(), list(map(landscape.unflatten, ends(keys[worst])))

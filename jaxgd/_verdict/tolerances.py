"""Every tolerance of the verdict. docs/verdicts.md sets them out with the tests that use them.

`eps` is the machine epsilon, `f` the loss, and `u` the parameters in units of their own curvature,
in which a move of `d` raises the loss by about `d @ d / 2`.
"""

from jaxgd._backend import Array, Scalar, namespace

FINEST = 1e-12  # no fit's data supports more digits, and the last few cost many steps
ROOT_EPS_64 = 2e-8  # a float64 loss cannot tell points apart more finely than sqrt(eps)
NOISE_FACTOR = 4  # four samples of noise can underestimate its range by about this much
CLEAR_CURVATURE = 16  # times a curvature's rounding error: good to a digit
CLEAR_RISE = 64  # margins: a probe that has risen this far has left the minimum behind
RUNAWAY_GROWTH = 100  # times its start; it decides a verdict only beside a pole of the loss
CLEAR_BEND = 1e-2  # of the steepest slope; over a short chord, curvature drops it far less
SOUND = 3e-5  # a loss with more relative noise than this has under five sound digits


def tight(resolution: Array, tol: Scalar) -> Array:
    """The relative error that is always allowed: two units of rounding, or the user's `tol`."""
    xp = namespace(resolution)
    return xp.maximum(xp.maximum(2 * resolution, FINEST), tol)


def loose(tight: Array, eps: float) -> Array:
    """The relative error allowed in a run that can get no further: a little under sqrt(eps)."""
    return namespace(tight).maximum(tight, max(eps**0.55, ROOT_EPS_64))


def near(tight: Array, eps: float) -> Array:
    """The relative length of a Newton step that counts as none, while the run still moves."""
    return namespace(tight).maximum(tight, max(eps**0.55 / 10, ROOT_EPS_64))


def negligible_gain(noise: Scalar, f: Scalar, eps: float, tight: Array, u: Array) -> Scalar:
    """The loss's noise and rounding, plus its rise over an error of `tight`."""
    return noise + eps * abs(f) + ((tight * u) ** 2).sum() / 2


def stuck_gain(achieved: Scalar, eps: float, loose: Array, u: Array) -> Scalar:
    """What a stuck run may leave: the rise over `loose`, if that is rounding beside its fall."""
    return namespace(u).minimum(((loose * u) ** 2).sum(), eps * achieved)


def faint_gain(f: Scalar, eps: float, stuck: Scalar) -> Scalar:
    """The most gain along curvatures lost in rounding, where the true gain may be far larger."""
    return abs(f) * namespace(f, stuck).where(stuck, 1e-5, eps**0.7)


def is_drowned(least_curvature: Scalar, negligible: Scalar, f: Scalar, eps: float) -> Scalar:
    """A valley with no curvature above rounding, in a loss with under five sound digits."""
    return (least_curvature < 64 * eps) & (negligible > SOUND * abs(f))


def is_noisy(noise: Scalar, f: Scalar, achieved: Scalar, resolution: Array, u: Array) -> Scalar:
    """Far more noise than rounding the parameters explains: the loss has lost digits inside."""
    error = namespace(u).linalg.norm(resolution * u)
    explained = resolution.max() * (abs(f) + achieved) + error * (abs(f) ** 0.5 + error)
    return (noise > 256 * explained) & (noise > SOUND * abs(f))


def negative_curvature(loose: Array) -> Scalar:
    """A level valley that bends looks as negative as this from a point `loose` off its floor."""
    return -namespace(loose).minimum(16 * loose.max(), 1e-2)


def is_zero_loss(f: Scalar, negligible: Scalar) -> Scalar:
    """An exact fit: relative tests of the loss mean nothing there."""
    return abs(f) <= 16 * negligible


def is_cancelling(u: Array, u_at_start: Array, fall: Scalar) -> Scalar:
    """Parameters that have grown far past what the fall needed, as they do when running away."""
    length = namespace(u).linalg.norm
    return length(u) > 16 * (length(u_at_start) + fall**0.5)


def margin(tolerable: Scalar, f: Scalar, eps: float, vanished: Array) -> Scalar:
    """How much lower a probe must be to count: well past what is tolerated, and past rounding.

    `vanished` is `u` for the parameters that are taken to be zero.
    """
    return 4 * tolerable + 16 * eps * abs(f) + 4 * (vanished**2).sum()


def kink_margin(noise: Scalar, f: Scalar, eps: float) -> Scalar:
    """How much lower than a kink a point must be to count. A plane may be twice as far below."""
    return 2 * noise + max(16 * eps, FINEST) * abs(f)


def level_slope(eps: float) -> float:
    """Of each parameter's steepest slope nearby: what rounding leaves of slopes that cancel."""
    return eps**0.7


def is_kink_resolved(margin: Scalar, f: Scalar, tol: Scalar) -> Scalar:
    """The loss has three sound digits, or is an exact fit, or the user has asked for less."""
    return (margin <= 1e-3 * abs(f)) | is_zero_loss(f, margin) | (tol > 0)

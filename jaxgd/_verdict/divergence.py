"""Every rule by which a run counts as diverged.

The loop applies only the first, which is cheap and may be wrong; the others settle the matter.
"""

from jaxgd._backend import Scalar, namespace
from jaxgd._trees import Leaves, difference, l1_norm

# How far above its start a loss must be, in units of its own size: to end a run that is steadily
# rising; to end one at once; and to condemn a mini-batch run that has spent its budget.
_STEADY_GROWTH, _SUDDEN_GROWTH, _FINAL_GROWTH = 1e3, 1e12, 1e2
_STEADY_EPOCHS = 5
_PARAMETER_GROWTH = 10
_NO_FLOOR = 1e18  # a fall this large is no problem's natural scale


def has_soared(loss: Scalar, first: Scalar, lowest: Scalar, rising: Scalar) -> Scalar:
    """`rising` counts consecutive epochs; `first` is the first batch's loss."""
    xp = namespace(loss)
    size = abs(first) + xp.where(xp.isfinite(lowest), abs(lowest), 0)
    allowed = xp.where(rising >= _STEADY_EPOCHS, _STEADY_GROWTH, _SUDDEN_GROWTH)
    return (size > 0) & (loss - first > allowed * size)


def has_blown_up(params: Leaves, best: Leaves) -> Scalar:
    """A loss can soar because it began near zero; in a blow-up the parameters soar too."""
    return ~(l1_norm(params) <= _PARAMETER_GROWTH * l1_norm(best))


def is_far_worse(loss: Scalar, at_start: Scalar, lowest: Scalar) -> Scalar:
    """Both on all the data and at one step number, so no batch or annealed weight can mislead."""
    fall = namespace(at_start, lowest).fmax(at_start - lowest, 0)  # a loss may start near zero
    size = abs(at_start) + fall
    return ~(loss - at_start <= _FINAL_GROWTH * size) & (size != 0)


def has_left_its_start(params: Leaves, start: Leaves) -> Scalar:
    """Noise around a start that was nearly perfect also multiplies the loss, but goes nowhere."""
    return l1_norm(difference(params, start)) > l1_norm(start) / 2


def is_unbounded(first: float, lowest: float, last: float) -> bool:
    return lowest < -_STEADY_GROWTH * abs(first) - _NO_FLOOR or last == -float("inf")

"""What the loop and the driver may ask of a method. They know no method by name."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

from jaxgd._backend import Scalar, cond, namespace, select
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss, Outputs
from jaxgd._trees import Leaves, Tree, difference, norm


@dataclasses.dataclass(frozen=True)
class Traits:
    # Its steps are the user's to define, so a checkpoint must recognise them.
    is_users: bool = False
    # It accepts only steps that lower the loss. It cannot blow up, can stall, and may be restarted.
    is_monotone: bool = False
    # It retreats from a batch whose loss is not finite, and goes on.
    backs_off: bool = False
    # Its step is written against `_backend`, so outside `jit` the loop need not be compiled.
    steps_on_host: bool = False
    # The point that it reports trails its steps, whose losses therefore say little about that one.
    lags: bool = False


class Step(NamedTuple):
    params: Leaves
    state: Tree
    outputs: Outputs  # at the point before the step, penalty included
    gradient: Leaves  # at that point too; of a table only its norm, and for `move` its L1 norm
    move: Leaves  # before rounding, where that is known
    is_last: Scalar = False  # the method expects no more gain, so a verdict is due


class Method(Protocol):
    """A pytree. Its state is any pytree of arrays that keeps its shapes and dtypes."""

    traits: ClassVar[Traits]
    tables: tuple[int, ...] = ()  # the leaves that it updates by rows

    def start(self, params: Leaves, loss: Loss, limits: Limits) -> Leaves:
        """The point to step from, for `params` that are within any bounds."""
        return params

    def init(self, params: Leaves, loss: Loss) -> Tree: ...

    def step(self, state: Tree, params: Leaves, loss: Loss, limits: Limits) -> Step:
        """One step on `loss`, which it evaluates and differentiates as it needs."""

    def point(self, state: Tree, params: Leaves, limits: Limits) -> Leaves:
        """The point to report, which need not be the one that it steps from."""
        return params

    def reset(self, state: Tree, moved_to: Leaves | None) -> Tree:
        """Its state once the loss may have changed, or the point has been replaced."""
        return state

    def rate(self, state: Tree, step: Scalar) -> Scalar | None:
        """The learning rate of the step that led to `state`, if it is known."""
        return None

    def optimizer_state(self, state: Tree) -> Tree:
        """The part of its state that a callback sees."""
        return state

    def with_optimizer_state(self, state: Tree, new: Tree) -> Tree:
        return new

    def is_exhausted(self, state: Tree) -> Scalar:
        """Whether it has failed to find any step, even afresh."""
        return False


def in_each_step[T](
    loss: Loss, condition: Scalar, if_true: Callable[[], T], if_false: Callable[[], T]
) -> T:
    """`cond`. A GPU would wait for the host to test it, which takes longer than doing both."""
    if loss.objective.platform == "cpu":
        return cond(condition, if_true, if_false)
    return select(condition, if_true(), if_false())


def evaluate(loss: Loss, limits: Limits, params: Leaves) -> tuple[Outputs, Leaves]:
    """The loss's outputs with the penalty, and its gradient without."""
    outputs, gradient = loss.outputs_and_gradient(params)
    if not limits.constrains:
        return outputs, gradient
    value = (outputs.value + limits.penalty(params)).astype(outputs.value.dtype)
    return outputs._replace(value=value), gradient


def projected_slope(params: Leaves, gradient: Leaves, limits: Limits, length: Scalar) -> Leaves:
    """What a projection leaves of the gradient, over a step of this length.

    A method that scales each parameter's step by itself must be shown only this. The part that the
    projection undoes would otherwise set those scales, and hold it away from the optimum.
    """
    xp = namespace(params)
    # Over a shorter step, the projection's own rounding would pass for a slope.
    shortest = max(float(xp.finfo(leaf.dtype).eps) for leaf in params) ** 0.5 * norm(params)
    rate = xp.maximum(length, shortest) / norm(gradient)
    is_usable = (rate > 0) & (rate < xp.inf)
    mapped = limits.mapped_gradient(params, gradient, select(is_usable, rate, 1))
    return select(is_usable, mapped, gradient)


def updated(
    params: Leaves, updates: Leaves, gradient: Leaves, limits: Limits, rate: Scalar = 0.0
) -> tuple[Leaves, Leaves]:
    """The parameters after `updates`, within the limits, and the move that they made."""
    moved = limits.moved(params, updates, gradient, rate)
    return moved, difference(moved, params) if limits.constrains else updates

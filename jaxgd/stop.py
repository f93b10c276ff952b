"""Rules that end a run, for `minimize(..., stop=...)`.

Rules are tested at the end of each epoch and combine with `|` (either) and `&` (both). They give
the status `STOPPED`; only [`converged`][jaxgd.stop.converged] can give `CONVERGED`.
"""

import dataclasses
import numbers
import operator
from collections.abc import Callable
from typing import Any, Protocol

import jax

from jaxgd._backend import Scalar, select
from jaxgd._trees import Tree, pytree, static

__all__ = ["converged", "gradient_norm", "loss_change", "plateau", "step_size", "target_loss"]


class Reading(Protocol):
    """What a rule can ask about an epoch. Only what it asks for is computed."""

    @property
    def epoch_loss(self) -> Scalar: ...
    @property
    def previous_loss(self) -> Scalar: ...
    @property
    def loss(self) -> Scalar: ...
    @property
    def gradient_norm(self) -> Scalar: ...
    @property
    def largest_move(self) -> Scalar: ...
    @property
    def sign(self) -> int: ...


@pytree
class Test:
    """A rule's compiled side: `fires(settings, memory, reading)` gives (fired, new memory)."""

    settings: Tree
    memory: Tree
    fires: Callable[[Tree, Tree, Reading], tuple[Scalar, Tree]] = static()


@dataclasses.dataclass(frozen=True)
class Rule:
    """A stop rule. Make one with the functions of this module."""

    test: Test | None = None
    tolerance: float | None = None  # of the convergence verdict, if that is asked for

    def __or__(self, other: "Rule") -> "Rule":
        tolerances = [rule.tolerance for rule in (self, other) if rule.tolerance is not None]
        return Rule(_joined(self.test, other.test, _either), max(tolerances, default=None))

    def __and__(self, other: "Rule") -> "Rule":
        if self.tolerance is not None or other.tolerance is not None:
            raise ValueError("stop.converged() cannot wait for another rule: combine it with |.")
        return Rule(_joined(self.test, other.test, _both))


def converged(tol: float = 0.0) -> Rule:
    """The default rule: stop at a confirmed minimum.

    Args:
        tol: The relative error allowed in the parameters, weighted by curvature. The default is
            the working precision, or 1e-12 if that is larger.
    """
    return Rule(tolerance=_at_least(0, "tol", tol))


def step_size(tol: float) -> Rule:
    """Stop when an epoch moves every parameter by less than `tol`."""
    return Rule(Test(_at_least(0, "tol", tol), (), _small_step))


def gradient_norm(tol: float) -> Rule:
    """Stop when the norm of the gradient on all the data is at most `tol`.

    With mini-batches this takes one more pass over the data each epoch.
    """
    return Rule(Test(_at_least(0, "tol", tol), (), _small_gradient))


def loss_change(tol: float = 0.0, *, rtol: float = 0.0) -> Rule:
    """Stop when the epoch's loss is within `tol + rtol * |loss|` of the previous epoch's."""
    return Rule(Test((_at_least(0, "tol", tol), _at_least(0, "rtol", rtol)), (), _small_change))


def plateau(patience: int, *, min_delta: float = 0.0) -> Rule:
    """Stop after `patience` epochs that do not beat the best by more than `min_delta`."""
    settings = (_at_least(1, "patience", patience), _at_least(0, "min_delta", min_delta))
    return Rule(Test(settings, (float("inf"), 0.0), _no_new_best))


def target_loss(value: float) -> Rule:
    """Stop when the loss on all the data is at most `value` (for `maximize`, at least).

    With mini-batches this takes one more pass over the data each epoch.
    """
    return Rule(Test(_at_least(-float("inf"), "value", value), (), _reached))


def _at_least(least: float, name: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        return value
    if not (isinstance(value, numbers.Real) or hasattr(value, "dtype")) or not value >= least:
        raise ValueError(f"{name} must be a number of at least {least}, but is {value!r}.")
    return float(value)


def _small_step(tol: Any, memory: Tree, reading: Reading) -> tuple[Scalar, Tree]:
    return reading.largest_move < tol, memory


def _small_gradient(tol: Any, memory: Tree, reading: Reading) -> tuple[Scalar, Tree]:
    return reading.gradient_norm <= tol, memory


def _small_change(tols: Any, memory: Tree, reading: Reading) -> tuple[Scalar, Tree]:
    change = abs(reading.epoch_loss - reading.previous_loss)
    return change <= tols[0] + tols[1] * abs(reading.epoch_loss), memory


def _no_new_best(settings: Any, memory: Tree, reading: Reading) -> tuple[Scalar, Tree]:
    (patience, min_delta), (best, waited) = settings, memory
    better = reading.epoch_loss < best - min_delta
    waited = select(better, 0, waited + 1)
    return waited >= patience, (select(better, reading.epoch_loss, best), waited)


def _reached(target: Any, memory: Tree, reading: Reading) -> tuple[Scalar, Tree]:
    return reading.loss <= reading.sign * target, memory


def _combining(combine: Callable[[Any, Any], Any]) -> Callable[..., tuple[Scalar, Tree]]:
    def fires(tests: Tree, memories: Tree, reading: Reading) -> tuple[Scalar, Tree]:
        fired, memories = zip(*(t.fires(t.settings, m, reading) for t, m in zip(tests, memories)))
        return combine(*fired), memories

    fires.__name__ = combine.__name__
    return fires


_either, _both = _combining(operator.or_), _combining(operator.and_)


def _joined(first: Test | None, second: Test | None, fires: Callable[..., Any]) -> Test | None:
    if first is None or second is None:
        return first or second
    return Test((first, second), (first.memory, second.memory), fires)

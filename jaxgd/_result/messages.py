"""Says how a run ended: the cause, then the remedy."""

import dataclasses

import numpy as np

from jaxgd._status import MOST_STEPS, Status
from jaxgd._verdict.diagnosis import Cause, Diagnosis

_UNBOUNDED = "The loss improves without limit. Check its sign, and what is meant to bound it."


@dataclasses.dataclass(frozen=True)
class Notes:
    """What a result has to remember of its call in order to explain itself."""

    sign: int
    exact: bool
    has_verdict: bool
    own_method: bool
    plain_descent: bool
    default_budget: bool
    data_names: tuple[str, ...]
    needs_rate: bool = False  # jaxgd may not choose the method
    can_go_on: bool = True  # its data can be read again
    constraint_names: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Ending:
    status: Status
    steps: int
    got_worse: bool
    diagnosis: Diagnosis
    param_names: list[str]
    param_shapes: list[tuple[int, ...]]
    is_float64: bool
    notes: Notes


def message(ending: Ending) -> str:
    steps = f"{ending.steps:,} step{'s' * (ending.steps != 1)}"
    optimum = "minimum" if ending.notes.sign > 0 else "maximum"
    if ending.diagnosis.cause == Cause.INFEASIBLE:
        how = {Status.BUDGET: "The budget ran out", Status.STOPPED: "Stopped"}
        name = ending.notes.constraint_names[ending.diagnosis.row]
        return (
            f"{how.get(ending.status, 'Stalled')} after {steps} at a point that violates {name}. No"
            " point that meets every constraint was found: check that they and any bounds agree,"
            " or start nearer to one."
        )
    match ending.status:
        case Status.CONVERGED:
            return f"Converged to a {optimum} after {steps}."
        case Status.STOPPED:
            return f"Stopped after {steps} by a stop rule, early stopping or a callback."
        case Status.BUDGET:
            return f"The budget ran out after {steps}. {_about_budget(ending, optimum)}"
        case Status.STALLED:
            why = _about_stall(ending, optimum)
            return f"Stalled after {steps} at a point not shown to be a {optimum}. {why}"
        case _:
            return f"Diverged after {steps}. {_about_divergence(ending)}"


def _about_budget(ending: Ending, optimum: str) -> str:
    notes = ending.notes
    if ending.steps == MOST_STEPS:
        return "That is the most that one run can take: start another from these parameters."
    if ending.got_worse and not notes.own_method:
        return "The loss ended worse than it began: lower the learning rate."
    more = "raise the budget or pass resume=" if notes.can_go_on else "pass resume= and more data"
    if not notes.exact:
        return f"That is how a stochastic run usually ends. For more, {more}."
    if not notes.has_verdict:
        return "Convergence was not tested."
    remedy = f"No {optimum} was confirmed: {more}"
    if notes.own_method:
        return f"{remedy}. If the parameters keep growing, there may be no {optimum}."
    if notes.needs_rate:
        return f"{remedy}."
    return f"{remedy}, or leave out learning_rate and optimizer so that jaxgd chooses."


def _about_stall(ending: Ending, optimum: str) -> str:
    cause, leaf, place, _ = ending.diagnosis
    index = np.unravel_index(place, ending.param_shapes[leaf])
    name = ending.param_names[leaf] + (str(list(map(int, index))) if index else "")
    match cause:
        case Cause.WRONG_GRADIENT:
            name = ending.param_names[leaf]
            return f"grad disagrees with autodiff at {name}: see jaxgd.diagnostics.check_gradient."
        case Cause.UNBOUNDED:
            return _UNBOUNDED
        case Cause.FLAT:
            return f"The loss is flat in {name} here. Start it where it affects the loss."
        case Cause.SADDLE:
            return f"It is a saddle, chiefly in {name}, with no way down found. Try another start."
        case Cause.RUNAWAY:
            return (
                f"{name} is running away: the loss does not rise as it goes on, so there may be no"
                f" {optimum}. Limit or penalise it, or choose a model that the data can pin down."
            )
        case Cause.UNRESOLVED:
            remedy = (
                "Remove a nearly redundant parameter, or write the loss with less cancellation."
                if ending.is_float64
                else "Use float64 parameters and data, with jax_enable_x64."
            )
            return f"Rounding in the loss leaves {name} unresolved. {remedy}"
        case Cause.KINK:
            return (
                f"It is at a kink of the loss, and the gradients nearby neither show a {optimum}"
                " nor lead on. The point may well be good; for a verdict, smooth the kink."
            )
        case _:
            precision = "" if ending.is_float64 else " It may also need float64."
            return f"The loss may have a kink, which needs smoothing, or no {optimum}.{precision}"


def _about_divergence(ending: Ending) -> str:
    cause, leaf, row, rate = ending.diagnosis
    kept = "The result holds the best point seen."
    match cause:
        case Cause.START:
            return f"The start is not finite at {ending.param_names[leaf]}. Give finite values."
        case Cause.DATA:
            name = ending.notes.data_names[leaf]
            return f"Row {row} of {name} holds NaN or infinity. Drop that row or fill it in."
        case Cause.LOSS_AT_START if ending.notes.constraint_names:
            return (
                "The loss is not finite at the start, once that is moved onto the constraints."
                " State the loss's domain as bounds, or start at a feasible point inside it."
            )
        case Cause.LOSS_AT_START:
            return (
                "The loss is not finite at the start. Start inside its domain, and check any log,"
                " sqrt or division."
            )
        case Cause.GRADIENT_AT_START:
            return (
                f"The gradient for {ending.param_names[leaf]} is not finite at the start, as that"
                " of a norm or sqrt is at zero. Start elsewhere, or add a small constant under"
                " the root."
            )
        case Cause.UNBOUNDED:
            return f"{_UNBOUNDED} {kept}"
        case Cause.RATE if not ending.notes.own_method:
            whose = (
                "learning_rate"
                if ending.notes.plain_descent
                else "plain descent with learning_rate"
            )
            stable = f": near the best point, {whose}={rate:.2g} would be stable" if rate else ""
            remedy = (
                "Lower the learning rate or scale the features to similar ranges"
                if ending.notes.needs_rate
                else "Lower the learning rate, scale the features to similar ranges, or leave the"
                " rate out so that jaxgd chooses"
            )
            return f"The steps are too large{stable}. {remedy}. {kept}"
        case _:
            return f"The run blew up or stopped being finite. Check the start and the data. {kept}"

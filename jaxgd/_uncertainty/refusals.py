"""Says why a fit has no standard errors: in a few words for one of many, and else with a remedy."""

import numpy as np

from jaxgd._result.result import Result
from jaxgd._uncertainty.covariance import Failure

MARKS = {
    Failure.NONE: "",
    Failure.DIVERGED: "diverged",
    Failure.STALLED: "stalled",
    Failure.NOT_FINITE: "not finite",
    Failure.NOT_A_MINIMUM: "not a minimum",
    Failure.TOO_FEW_ROWS: "too few rows",
    Failure.UNRESOLVED: "ill-conditioned",
    Failure.SADDLE: "saddle",
    Failure.NOT_SMOOTH: "not smooth",
    Failure.NEGATIVE: "negative loss",
}


def refusal(failure: Failure, result: Result, distance: float) -> str:
    is_float64 = all(slot.dtype == np.float64 for slot in result._record.layout.trained)
    optimum = "minimum" if result._notes.sign > 0 else "maximum"
    in_float64 = "Fit with float64 parameters and data, with jax_enable_x64."
    finish = (
        "Finish the fit from result.params with all the rows and nothing tuned: leave out"
        " batch_size, learning_rate, optimizer, stop and validation."
    )
    match failure:
        case Failure.DIVERGED | Failure.STALLED:
            has_logs = any(slot.positive for slot in result._record.layout.trained)
            return f"Standard errors need a {optimum}, and the fit found none. {result.message}" + (
                " For a positive parameter that belongs at zero, use lower=0." if has_logs else ""
            )
        case Failure.NOT_FINITE:
            return (
                "The loss, its gradient or its curvature is not finite at result.params. Check that"
                " data is the fit's and has no NaN, and that the fit did not end on a kink."
            )
        case Failure.NOT_A_MINIMUM:
            far = (
                f", but about {distance:.2g} standard errors from one" if 0 < distance < 1e6 else ""
            )
            remedy = (
                "Give the loss and the data of the fit. If you have, it may have ended on a kink"
                " or with a loose tol."
                if result.converged
                else finish
            )
            return f"result is not at a {optimum} of this loss on this data{far}. {remedy}"
        case Failure.TOO_FEW_ROWS:
            return (
                "There are no more observations than parameters, so their scatter is unknown. If"
                ' the loss is scaled by known errors, use kind="likelihood".'
            )
        case Failure.UNRESOLVED:
            remedy = "Centre the features, or remove a parameter that is redundant or running away."
            return (
                "The Hessian is too poor to invert: rounding, or the rest of the way to the"
                f" {optimum}, changes its least curvature. {remedy if is_float64 else in_float64}"
                + ("" if result.converged else f" {finish}")
            )
        case Failure.NEGATIVE:
            return (
                'kind="residual" needs squared residuals, but the loss is negative. Leave kind out.'
            )
        case Failure.SADDLE:
            return f"result is at a saddle of the loss, not a {optimum}. Fit from another start."
        case _:
            precision = "" if is_float64 else f" It may also be rounding. {in_float64}"
            return (
                "The loss's curvature is zero, or does not hold over a hundredth of a standard"
                " error: the fit is on a kink, as with absolute, pinball and hinge losses, or a"
                " parameter is running away. Smooth the kink, or bootstrap with sweep(datasets=)."
                + precision
            )

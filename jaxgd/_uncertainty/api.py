"""Standard errors of a fit: the signature, and the way from its arguments to a table."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxgd._api.meshes import with_automatic_axes
from jaxgd._backend import like_xla
from jaxgd._options import Constraints, Extras
from jaxgd._result.result import Result
from jaxgd._status import Status
from jaxgd._uncertainty.covariance import Failure
from jaxgd._uncertainty.kinds import check_choices
from jaxgd._uncertainty.recall import checked_result, recalled
from jaxgd._uncertainty.refusals import MARKS, refusal
from jaxgd._uncertainty.request import Request, dataset_numbers
from jaxgd._uncertainty.table import Basis, Uncertainty
from jaxgd._uncertainty.units import in_user_units
from jaxgd._warnings import outside_level


@with_automatic_axes
def uncertainty(
    loss: Callable[..., Any],
    result: Result,
    data: Any = None,
    *,
    kind: Literal["sandwich", "residual", "likelihood"] | None = None,
    reduction: Literal["sum", "mean"] | None = None,
    clusters: Any = None,
    datasets: Any = None,
    names: Sequence[str] | dict[str, Any] | None = None,
    extras: Extras | None = None,
    constraints: Constraints | None = None,
) -> Uncertainty:
    """The standard errors and covariance of a fit's parameters, or of every run's in a sweep.

    Args:
        loss: The loss that was minimized or maximized.
        result: What the fit returned. It supplies the constraints, `args` and weights.
        data: The fit's data, in any form that `minimize` takes; or a sweep's `datasets`.
        kind: `"sandwich"` is right whatever the loss's scale and the errors' distribution, and is
            the default for a loss with a value for each row. `"residual"` estimates one variance
            from the residuals, as `curve_fit` does, and is the default for `least_squares`.
            `"likelihood"` takes the loss for a negative log-likelihood.
        reduction: For a loss that returns a scalar: whether that is the `"sum"` or the `"mean"`
            over the rows. The default `kind` is then `"likelihood"`.
        clusters: A label for each row. Rows that share one may be correlated in the sandwich.
        datasets: In place of `data`, each run's own, as `sweep` takes them.
        names: A name for each number in the parameters, or a dict from a leaf's name to a list.
        extras: In place of the fit's, for a result that does not hold them.
        constraints: The same. Which leaves are frozen or positive is always the result's.

    Returns:
        The errors in the parameters' own units, with intervals and a table.

    Raises:
        ValueError: If `result` is not at a smooth minimum of this loss on this data, or rounding
            hides its curvature. Among many runs, such a run is marked and gets NaN.
    """
    check_choices(kind, reduction, clusters)
    if data is not None and datasets is not None:
        raise ValueError("Give data, which all runs share, or datasets, but not both.")
    status = np.atleast_1d(checked_result(result).status)
    is_many, endings = np.ndim(result.status) > 0, (Status.DIVERGED, Status.STALLED)
    failure = np.select([status == end for end in endings], [Failure[end.name] for end in endings])
    is_wide = any(slot.dtype == np.float64 for slot in result._record.layout.trained)

    # A fit may have been made in 64-bit mode, as an estimator's is, which has since been left.
    with jax.enable_x64(is_wide or jax.config.jax_enable_x64), like_xla():
        model, weights = recalled(loss, result, extras, constraints)
        if failure[0] and not is_many:
            raise ValueError(refusal(Failure(failure[0]), result, math.nan))
        request = Request(result, model, kind, reduction, clusters)
        if datasets is None and (data is None or dataset_numbers(result) is None):
            chosen, spread = request.on_data(data, weights)
        else:
            chosen, spread = request.on_datasets(data if datasets is None else datasets, weights)
        failure = np.where(failure, failure, spread.failure)
        if failure[0] and not is_many:
            raise ValueError(refusal(Failure(failure[0]), result, spread.distance[0]))
        entries, variation = in_user_units(result, spread)

    marks = np.array([MARKS[reason] for reason in Failure], object)[failure]
    if failure.all():
        message = f"No run has standard errors; the first is marked {marks[0]!r}. For the cause,"
        warnings.warn(f"{message} ask for those of result[0].", stacklevel=outside_level())
    relations = model.limits.relations.names if model.limits.relations else ()
    clustered = clusters is not None
    basis = Basis(chosen, is_many, spread.freedom, marks, spread.active, relations, clustered)
    return Uncertainty(entries, variation, basis, names)

"""Recovers the terms of a fit from its result, and refuses those that have no standard errors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks as checks
from jaxgd._api.call import Call, checked_extras
from jaxgd._backend import is_key, is_staging, to_host
from jaxgd._objective.constraints import build_limits
from jaxgd._objective.layout import Layout
from jaxgd._objective.limits import Limits
from jaxgd._options import Constraints, Extras
from jaxgd._result.result import Result
from jaxgd._result.terms import LARGEST_KEPT, Terms
from jaxgd._trees import Leaves, Tree, is_traced
from jaxgd._uncertainty.fits import Each, Model

MOST_PARAMETERS = 4096  # each eigendecomposition then takes seconds, and each matrix 130 MB
_MOST_ENTRIES = 2**27  # in the covariances of all the runs: a gigabyte


def checked_result(result: Any) -> Result:
    if not isinstance(result, Result):
        raise TypeError(f"result must be what minimize or sweep returned, but is {result!r:.80}.")
    record = result._record
    if is_traced(record) or is_staging():
        raise TypeError(
            "uncertainty cannot run inside jit, vmap or grad. Return the result from there, and"
            " give it to uncertainty with all its runs."
        )
    runs = np.shape(record.outcome.status)
    if len(runs) > 1:
        raise ValueError(f"result has runs of shape {runs}. Map over one axis of runs.")
    for slot in record.layout.trained:
        if not jnp.issubdtype(slot.dtype, jnp.floating) or jnp.finfo(slot.dtype).bits < 32:
            raise TypeError(
                f"Standard errors need float32 or float64, but {slot.name} is"
                f" {np.dtype(slot.dtype)}. For a complex leaf, fit two real ones."
            )
    count = runs[0] if runs else 1
    size = sum(leaf.size for leaf in record.outcome.params) // count
    if size > MOST_PARAMETERS:
        raise ValueError(
            f"{size:,} parameters are too many for a dense covariance; the most is"
            f" {MOST_PARAMETERS:,}. Fit again from result.params with the others frozen, which"
            " takes them as known; or bootstrap with sweep(datasets=)."
        )
    if count * size**2 > _MOST_ENTRIES:
        raise ValueError(
            f"The covariances of {count:,} runs of {size:,} parameters are too large to hold"
            " together. Take one run at a time, as result[i]."
        )
    return result


def recalled(
    loss: Callable[..., Any], result: Result, extras: Any, constraints: Any
) -> tuple[Model, Any]:
    """The model, and the weights. `extras` and `constraints`, if given, replace the fit's."""
    record, is_many = result._record, bool(np.ndim(result._record.outcome.status))
    terms, layout, params = to_host((record.terms, record.layout, record.outcome.params))
    if terms is None:
        _refuse_without_structure(layout)
    like = [leaf[0] for leaf in params] if is_many else params
    first = jax.tree.map(lambda leaf: leaf[0], layout) if is_many else layout
    by_run: Callable[[Tree], Any] = lambda tree: (
        jax.tree.map(_shared_or_each, tree) if is_many else tree
    )

    if constraints is None:
        limits = by_run(_own_limits(terms))
    else:
        limits = _given_limits(checks.of_type("constraints", constraints, Constraints), first, like)
    if extras is None:
        inputs = terms and dataclasses.replace(terms, inputs=by_run(terms.inputs))
        extras = _own_extras(inputs, "weights" in result._notes.data_names)
    extras = checked_extras(Call(loss, None, extras=extras))
    if extras.key or extras.step or extras.state is not None:
        raise ValueError(_RANDOM)
    plain = Extras(args=extras.args, aux=extras.aux, chunk_size=extras.chunk_size)
    return Model(loss, result._notes.sign, plain, by_run(layout), limits, like), extras.weights


_RANDOM = (
    "A loss that takes a key, the step or state has no one curvature. Give a loss without them,"
    " and extras=jaxgd.Extras(...) with whatever else it needs."
)


def _own_extras(terms: Terms | None, is_weighted: bool) -> Extras:
    if terms is None and not is_weighted:
        return Extras()
    if terms is not None and terms.is_random:
        raise ValueError(_RANDOM)
    if terms is None or terms.extras is None:
        raise ValueError(
            "result does not hold the fit's weights and args. It keeps only numbers, strings and"
            f" arrays of up to {LARGEST_KEPT:,} elements, and a checkpoint keeps none. Pass the"
            " fit's extras= again."
        )
    return terms.extras


def _own_limits(terms: Terms | None) -> Limits:
    if terms is None or terms.limits is None:
        raise ValueError(
            "result does not hold the fit's constraints, as after jaxgd.load or pickle. Pass"
            " constraints= and any extras= again; if it had none, constraints=jaxgd.Constraints()."
        )
    return _smooth(terms.limits, terms.is_mapped)


def _given_limits(constraints: Constraints, layout: Layout, like: Leaves) -> Limits:
    limits = build_limits(constraints, layout.restore(like), layout, like)
    return _smooth(limits, limits.prox is not None)


def _smooth(limits: Limits, is_mapped: bool) -> Limits:
    if is_mapped:
        raise ValueError(
            "A fit with project= or prox= does not show which directions are free. State its limits"
            " as lower, upper, simplex, equality or inequality; or bootstrap with sweep(datasets=)."
        )
    if any(np.any(strength) for strength in limits.l1 or ()):
        raise ValueError(
            "An l1 penalty chooses the parameters and shrinks them, so its curvature gives no valid"
            " standard errors. Fit the chosen ones without it, best on other rows; or bootstrap."
        )
    return dataclasses.replace(limits, l1=None)


def _refuse_without_structure(layout: Layout) -> None:
    node = layout.structure.node_data()
    if (
        node
        and isinstance(node[1], list | tuple)
        and list(node[1]) == [x.name for x in layout.trained]
    ):
        raise ValueError(
            "result was loaded without the structure of its parameters, which the loss needs. Use"
            " jaxgd.load(directory, like=params)."
        )


def _shared_or_each(leaf: Any) -> Any:
    """`vmap` repeats for each run even what they share."""
    is_shared = not is_key(leaf) and (leaf.strides[0] == 0 or (leaf == leaf[:1]).all())
    return leaf[0] if is_shared else Each(leaf)

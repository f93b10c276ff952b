"""Turns `Constraints` into the limits that a step keeps to."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks as checks
from jaxgd._objective.layout import Layout, Trained
from jaxgd._objective.limits import Limits
from jaxgd._objective.params import per_leaf
from jaxgd._options import Constraints
from jaxgd._staging.derivatives import Derivative
from jaxgd._staging.traced import FORMULA_CONSTANTS, Traced, trace
from jaxgd._trees import Leaves, Tree, is_traced


def build_limits(constraints: Constraints, tree: Tree, layout: Layout, params: Leaves) -> Limits:
    boxed = any(getattr(constraints, name) is not None for name in ("lower", "upper", "l1"))
    maps = [name for name in ("project", "prox") if getattr(constraints, name) is not None]
    if (constraints.prox is None) != (constraints.penalty is None):
        raise ValueError("prox and penalty go together: the penalty is part of the reported loss.")
    if maps and (len(maps) > 1 or boxed or constraints.positive is not None):
        raise ValueError(
            f"{maps[0]} cannot be combined with another constraint (except frozen), since each"
            " would undo the other. Write one function that does both."
        )
    if maps:
        return _mapped(constraints, layout, params)
    if not boxed:
        return Limits()

    def values(name: str, default: float) -> Leaves:
        given = per_leaf(name, getattr(constraints, name), tree)
        given = [value for value, slot in zip(given, layout.slots) if isinstance(slot, Trained)]
        return [_checked(name, *item, default) for item in zip(given, layout.trained, params)]

    lower, upper, l1 = values("lower", -np.inf), values("upper", np.inf), values("l1", 0)
    for slot, low, high, strength in zip(layout.trained, lower, upper, l1):
        if not is_traced((low, high)) and not np.all(low <= high):
            raise ValueError(f"lower must not exceed upper, but does for {slot.name} (or is NaN).")
        if not is_traced(strength) and not np.all((strength >= 0) & (strength < np.inf)):
            raise ValueError(f"l1 must be finite and not negative, but is not for {slot.name}.")
    return Limits(lower, upper, None if constraints.l1 is None else l1)


def _checked(name: str, value: Any, slot: Trained, leaf: Any, default: float) -> Any:
    if leaf.dtype.kind == "c":
        raise ValueError(f"Bounds and l1 need real parameters, but {slot.name} is complex.")
    if value is not None and slot.positive:
        raise ValueError(f"{slot.name} cannot have both positive and {name}. Use lower=0 instead.")
    array = (jnp if is_traced(value) else np).asarray(
        default if value is None else value, leaf.dtype
    )
    if array.ndim > leaf.ndim or any(
        a not in (1, b) for a, b in zip(array.shape[::-1], leaf.shape[::-1])
    ):
        raise ValueError(f"{name} has shape {array.shape}, but {slot.name} has {leaf.shape}.")
    return array


def _mapped(constraints: Constraints, layout: Layout, params: Leaves) -> Limits:
    def traced(name: str, *more: Any) -> Traced:
        function = checks.function(name, getattr(constraints, name))

        def on_leaves(params: Leaves, *rate: Any) -> Any:
            result = function(layout.restore(params), *(rate if name == "prox" else ()))
            if name == "penalty":
                return jnp.reshape(result, ())
            if list(map(jnp.shape, moved := layout.pick(result))) != list(map(jnp.shape, params)):
                raise ValueError(f"{name} must return parameters of the shapes that it was given.")
            return moved

        with checks.explaining_trace_errors(name):
            kind = Derivative.VJP if name == "penalty" else Derivative.JVP
            return trace(on_leaves, params, *more, keep=FORMULA_CONSTANTS, derivative=kind)

    rate = jax.ShapeDtypeStruct((), jnp.result_type(float))
    if constraints.project is not None:
        return Limits(prox=traced("project", rate))
    return Limits(prox=traced("prox", rate), prox_penalty=traced("penalty"))

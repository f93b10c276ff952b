"""Turns `Constraints` into the limits that a step keeps to."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks as checks
from jaxgd._objective.layout import Layout, Trained
from jaxgd._objective.limits import Limits
from jaxgd._objective.params import marked, per_leaf
from jaxgd._objective.relations import Relations
from jaxgd._options import Constraints
from jaxgd._staging.derivatives import Derivative
from jaxgd._staging.traced import FORMULA_CONSTANTS, Traced, trace
from jaxgd._trees import Leaves, Tree, is_traced, shape_of

# The Jacobian of the equalities and inequalities is dense, and is factorised at every step.
MOST_RELATIONS, MOST_JACOBIAN_ENTRIES = 1000, 2**24
_SUM_ROUNDING = 1e-6  # bounds such as three thirds may miss one by this much


def build_limits(constraints: Constraints, tree: Tree, layout: Layout, params: Leaves) -> Limits:
    given = lambda *names: [name for name in names if getattr(constraints, name) is not None]
    boxed, maps = given("lower", "upper", "l1", "simplex"), given("project", "prox")
    related = given("equality", "inequality")
    if (constraints.prox is None) != (constraints.penalty is None):
        raise ValueError("prox and penalty go together: the penalty is part of the reported loss.")
    if maps and (len(maps) > 1 or boxed or related or given("positive")):
        raise ValueError(
            f"{maps[0]} cannot be combined with another constraint (except frozen), since each"
            " would undo the other. Write one function that does both."
        )
    if maps:
        return _mapped(constraints, layout, params)
    if given("l1") and (coupled := related + given("simplex")):
        raise ValueError(
            f"l1 cannot be combined with {coupled[0]}. Write each penalised leaf as the difference"
            " of two with lower=0, and add their sum to the loss."
        )
    limits = _box(constraints, tree, layout, params) if boxed else Limits()
    if not related:
        return limits
    return dataclasses.replace(limits, relations=_relations(constraints, related, layout, params))


def _box(constraints: Constraints, tree: Tree, layout: Layout, params: Leaves) -> Limits:
    def of_trained(given: list[Any]) -> list[Any]:
        return [value for value, slot in zip(given, layout.slots) if isinstance(slot, Trained)]

    def values(name: str, default: float) -> Leaves:
        given = of_trained(per_leaf(name, getattr(constraints, name), tree))
        return [_checked(name, *item, default) for item in zip(given, layout.trained, params)]

    lower, upper, l1 = values("lower", -np.inf), values("upper", np.inf), values("l1", 0)
    for slot, low, high, strength in zip(layout.trained, lower, upper, l1):
        if not is_traced((low, high)) and not np.all(low <= high):
            raise ValueError(f"lower must not exceed upper, but does for {slot.name} (or is NaN).")
        if not is_traced(strength) and not np.all((strength >= 0) & (strength < np.inf)):
            raise ValueError(f"l1 must be finite and not negative, but is not for {slot.name}.")
    marks = of_trained(marked("simplex", constraints.simplex, tree))
    simplex = tuple(at for at, mark in enumerate(marks) if mark)
    for at in simplex:
        lower[at] = _simplex_floor(layout.trained[at], params[at].shape, lower[at], upper[at])
    return Limits(lower, upper, None if constraints.l1 is None else l1, simplex=simplex)


def _simplex_floor(slot: Trained, shape: tuple[int, ...], lower: Any, upper: Any) -> Any:
    if slot.positive:
        raise ValueError(f"{slot.name} cannot have both positive and simplex. Leave out positive.")
    if not shape or not shape[-1]:
        raise ValueError(f"simplex needs an axis to sum over, but {slot.name} has shape {shape}.")
    if is_traced((lower, upper)):
        return jnp.maximum(lower, 0)
    lower = np.asarray(np.maximum(lower, 0))
    least, most = (np.broadcast_to(bound, shape).sum(-1) for bound in (lower, upper))
    if np.any(least > 1 + _SUM_ROUNDING) or np.any(most < 1 - _SUM_ROUNDING) or np.any(upper < 0):
        raise ValueError(f"{slot.name} is a simplex, but cannot sum to one within its bounds.")
    return lower


def _relations(
    constraints: Constraints, kinds: list[str], layout: Layout, params: Leaves
) -> Relations | None:
    """None if the functions return no numbers."""
    if any(leaf.dtype.kind == "c" for leaf in params):
        raise ValueError(
            f"{kinds[0]} needs real parameters. Use two real leaves for a complex one."
        )
    functions = {kind: checks.function(kind, getattr(constraints, kind)) for kind in kinds}
    places: list[tuple[str, jax.ShapeDtypeStruct]] = []

    def as_vector(params: Leaves) -> jax.Array:
        parts, held = [jnp.zeros(0, jnp.float32)], list(map(jnp.asarray, layout.held))
        tree = dataclasses.replace(layout, held=held).restore(params)
        for kind, function in functions.items():
            for path, leaf in jax.tree.leaves_with_path(function(tree)):
                name, leaf = f"{kind}(params){jax.tree_util.keystr(path)}", jnp.asarray(leaf)
                if not jnp.issubdtype(leaf.dtype, jnp.floating):
                    raise TypeError(
                        f"{name} must be real numbers, but is {leaf.dtype}. For a >= b or a == b,"
                        " return a - b."
                    )
                places.append((name, shape_of(leaf)))
                parts.append(leaf.ravel())
        return jnp.concat(parts)

    with checks.explaining_trace_errors(" or ".join(kinds)):
        traced = trace(as_vector, params, keep=FORMULA_CONSTANTS)
    count, size = traced.outputs.size, sum(leaf.size for leaf in params)
    if count > MOST_RELATIONS or count * size > MOST_JACOBIAN_ENTRIES:
        raise ValueError(
            f"{count:,} equalities and inequalities on {size:,} parameters are too many: the limits"
            f" are {MOST_RELATIONS:,}, and {MOST_JACOBIAN_ENTRIES:,} for the product of the two."
            " lower, upper, simplex and project have no limit."
        )
    names = tuple(
        name + (str(list(index)) if index else "")
        for name, like in places
        for index in np.ndindex(like.shape)
    )
    equalities = sum(name.startswith("equality") for name in names)
    dtypes = [slot.dtype for slot in layout.trained] + [like.dtype for _, like in places]
    resolution = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
    return Relations(traced, equalities, names, resolution) if names else None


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

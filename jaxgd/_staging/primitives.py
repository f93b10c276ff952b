"""Everything that jaxgd knows about JAX's primitives, their parameters and its other internals.

If JAX renames something here, its equations are no longer understood, and their keys are unique.
Under the `*3` upgrade flags an operation is an object, and is known by the name of its class.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.extend.linear_util import WrappedFun

Params = Mapping[str, Any]

_CUSTOM_VJP = {"custom_vjp_call", "CustomVJPTraced"}
# A debug print is left out: it runs none of the user's code, and has every derivative.
_CALLBACKS = {"pure_callback", "io_callback", "debug_callback", "buffer_callback"}
_FOREIGN_CODE = _CALLBACKS | {"ffi_call", "check"}

# Parameters that hold Python which only differentiation runs.
JVP_RULES = {"custom_jvp_call": "jvp_jaxpr_fun", "CustomJVPTraced": "jvp_rule"}
OTHER_RULES = {
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "custom_lin": ("bwd", "out_trees"),
    "remat_opt": ("fun_jaxpr_thunk",),
    "linear_call": ("transpose_thunk",),
    "CustomVJPTraced": ("fwd", "bwd", "remat_rules", "bwd_accums"),
    "OptRemat": ("orig",),
}
# Parameters whose Python runs with the program, or chooses only what is recomputed.
BY_IDENTITY = dict.fromkeys(_CALLBACKS, "callback") | {"remat2": "policy", "RematTraced": "policy"}
# These only evaluate their inner jaxprs. Any other operation might differentiate one as it is
# lowered, as `custom_root` and Lineax's solves do.
EVALUATORS = {
    *("jit", "closed_call", "eval_jaxpr", "shard_map", "custom_linear_solve"),
    *("cond", "while", "scan", "Scan3", "remat2", "RematTraced"),
    *JVP_RULES,
    *OTHER_RULES,
}
# These run their one inner jaxpr once, on their own operands.
_CALLS = {
    *("jit", "closed_call", "eval_jaxpr", "remat2", "RematTraced"),
    *JVP_RULES,
    *_CUSTOM_VJP,
}
_COMMUTATIVE = {"add", "add_any", "mul", "max", "min", "and", "or", "eq", "ne"}
# Parameters that leave the values of an operation alone.
_HINTS = {"weak_type", "sharding", "out_sharding", "unroll", "name", "_outer"}
# Captured variables that add nothing to a key: an equation's own types, and a traceback.
INERT_VARIABLES = {
    "jax._src.linear_util": {"out_store"},
    "equinox._errors": {"stack"},
}
# Operations for each element produced, over the matrix's size (Golub and Van Loan, 2013).
_FACTORISATIONS = {
    "cholesky": 1 / 3,
    "lu": 2 / 3,
    "triangular_solve": 1,
    "qr": 4 / 3,
    "eigh": 9,
    "svd": 11,
}


def operation(eqn: JaxprEqn) -> tuple[str, Params]:
    """The name and parameters of what an equation does."""
    if "_prim" not in eqn.params:
        return eqn.primitive.name, eqn.params
    params = dict(eqn.params)
    inner = params.pop("_prim")
    while (name := type(inner).__name__) == "VmapOf":
        params["vmaps"] = params.get("vmaps"), {**inner.params, "prim": None}
        inner = inner.params["prim"]
    # A rule's trees can hold its static arguments, which count only through the rule.
    trees = None if name in EVALUATORS else (inner.in_tree, inner.out_tree)
    return name, {**inner.params, "_outer": (type(inner), trees, params)}


def contents(value: Any) -> Any:
    """What matters in one of JAX's wrappers; anything else as it is."""
    if isinstance(value, WrappedFun):
        # A staged rule sits in a memo, around a function that only traces it.
        rule = _captured(_captured(value.f, "fn"), "jvp")
        is_staged = isinstance(rule, WrappedFun) and not value.transforms
        return contents(rule) if is_staged else (value.f, *value.transforms, value.params)
    return value.jaxpr if isinstance(value, jax.stages.Traced) else value


def _captured(function: Any, name: str) -> Any:
    """A variable in one of the closures that JAX stages with; otherwise None."""
    module = getattr(function, "__globals__", {}).get("__name__")
    if module != "jax._src.interpreters.partial_eval" or name not in function.__code__.co_freevars:
        return None
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def is_placeholder(kind: type) -> bool:
    """Whether this is the class of the shardings that an inner `jit` leaves open."""
    return kind.__name__ == "UnspecifiedValue"


def inner_jaxprs(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    for param in operation(eqn)[1].values():
        for value in param if isinstance(param, tuple) else (param,):
            if isinstance(value, ClosedJaxpr | jax.stages.Traced):
                yield contents(value).jaxpr
            elif isinstance(value, Jaxpr):
                yield value


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, nested ones included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from equations(inner)


def applied(jaxpr: Jaxpr, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """One equation of `jaxpr`, on these operands."""
    given = {var: x for var, x in zip(eqn.invars, operands) if not isinstance(var, core.Literal)}
    alone = jaxpr.replace(constvars=[], invars=list(given), eqns=[eqn], outvars=eqn.outvars)
    return jax.core.eval_jaxpr(alone, [], *given.values())


def evaluate(
    jaxpr: Jaxpr,
    inputs: Sequence[Any],
    special: Callable[[JaxprEqn, list[Any]], Sequence[Any] | None],
) -> list[Any]:
    """`jaxpr` on its constants and inputs. `special` may give an equation's outputs its own way."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
    read = lambda atom: atom.val if isinstance(atom, core.Literal) else values[atom]
    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        outputs = special(eqn, operands)
        values.update(
            zip(eqn.outvars, applied(jaxpr, eqn, operands) if outputs is None else outputs)
        )
    return list(map(read, jaxpr.outvars))


def rewritten[T](
    compute: Callable[[], T],
    applies: Callable[[JaxprEqn], bool],
    rule: Callable[[JaxprEqn, list[Any]], Sequence[Any] | None],
) -> T:
    """`compute()`, with `rule` tried on each equation that it `applies` to, inside `jit` too."""

    def special(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any] | None:
        body = jit_body(eqn)
        if body is not None and any(map(applies, equations(body.jaxpr))):
            return evaluate(body.jaxpr, [*body.consts, *operands], special)
        return rule(eqn, operands) if applies(eqn) else None

    closed, outputs = jax.make_jaxpr(compute, return_shape=True)()
    leaves = map(jnp.asarray, evaluate(closed.jaxpr, closed.consts, special))
    return jax.tree.unflatten(jax.tree.structure(outputs), leaves)


def is_explicitly_sharded(jaxpr: Jaxpr) -> bool:
    avals = (var.aval for eqn in equations(jaxpr) for var in eqn.outvars)
    return any(any(aval.sharding.spec) for aval in avals if hasattr(aval, "sharding"))


def is_callback(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _FOREIGN_CODE


def is_custom_vjp(eqn: JaxprEqn) -> bool:
    return operation(eqn)[0] in _CUSTOM_VJP


def is_while(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "while"


def has_bare_while(jaxpr: Jaxpr) -> bool:
    """Whether it has a loop of unknown length with no derivative rule around it."""
    ruled = {*JVP_RULES, *OTHER_RULES, "custom_linear_solve"}
    bare = (eqn for eqn in jaxpr.eqns if operation(eqn)[0] not in ruled)
    return any(is_while(eqn) or any(map(has_bare_while, inner_jaxprs(eqn))) for eqn in bare)


def is_convolution(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "conv_general_dilated"


def is_cholesky(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "cholesky"


def rows_read(eqn: JaxprEqn) -> int:
    """From its first operand. Zero for anything but a lookup by row."""
    name, params = eqn.primitive.name, eqn.params
    if name not in ("gather", "dynamic_slice") or params["slice_sizes"][:1] != (1,):
        return 0
    if name == "dynamic_slice":
        return 1
    numbers = params["dimension_numbers"]
    by_row = 0 in numbers.start_index_map and not numbers.operand_batching_dims
    is_known = params["mode"].name in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS")
    return math.prod(shape(eqn.invars[1])[:-1]) if by_row and is_known else 0


def is_stop_gradient(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "stop_gradient"


def jit_body(eqn: JaxprEqn) -> ClosedJaxpr | None:
    return eqn.params["jaxpr"] if eqn.primitive.name == "jit" else None


def called_body(eqn: JaxprEqn, closed: bool = False) -> Any | None:
    """The jaxpr of an equation that only calls one. With `closed`, its constants come too."""
    name, params = operation(eqn)
    if name not in _CALLS:
        return None
    kinds = Jaxpr | ClosedJaxpr | jax.stages.Traced
    for body in (contents(value) for value in params.values() if isinstance(value, kinds)):
        jaxpr = getattr(body, "jaxpr", body)
        if (len(jaxpr.invars), len(jaxpr.outvars)) == (len(eqn.invars), len(eqn.outvars)):
            return body if closed else jaxpr
    return None


def called_name(eqn: JaxprEqn) -> str | None:
    """The name of the function that `called_body` was traced from."""
    body = called_body(eqn)
    return None if body is None else getattr(body.debug_info, "func_name", None)


def bodies_and_operands(eqn: JaxprEqn) -> list[tuple[Jaxpr, list[int]]]:
    """The jaxprs of a loop or a branch, each with the positions of the operands that it takes."""
    every, params = list(range(len(eqn.invars))), eqn.params
    if is_while(eqn):
        tested, constant = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return [
            (params["cond_jaxpr"].jaxpr, every[:tested] + every[constant:]),
            (params["body_jaxpr"].jaxpr, every[tested:]),
        ]
    if eqn.primitive.name not in ("scan", "cond"):
        return []
    return [(body, every[len(every) - len(body.invars) :]) for body in inner_jaxprs(eqn)]


def rounds_integers(eqn: JaxprEqn) -> bool:
    """Whether it converts any integer operand to float32 or less."""
    if eqn.primitive.name not in ("convert_element_type", "dot_general"):
        return False
    new = dtype(eqn.outvars[0])
    return jnp.issubdtype(new, jnp.floating) and new.itemsize < 8


def keeps_value(eqn: JaxprEqn) -> bool:
    is_copy = eqn.primitive.name in ("convert_element_type", "copy", "name")
    return is_copy and dtype(eqn.invars[0]) == dtype(eqn.outvars[0])


def normal_form(eqn: JaxprEqn, operands: list[str]) -> tuple[str, Params, list[str]]:
    """One spelling of an operation, its parameters and its operands, where there are several."""
    name, params = operation(eqn)
    if name == "square" or (name == "integer_pow" and params["y"] == 2):
        return "mul", {}, operands * 2
    params = {
        key: value for key, value in params.items() if key not in _HINTS and value is not None
    }
    return name, params, sorted(operands) if name in _COMMUTATIVE else operands


def exponent_position(eqn: JaxprEqn) -> int | None:
    return 1 if eqn.primitive.name == "pow" else None


def repeats(eqn: JaxprEqn) -> int:
    """How often the inner jaxprs run, where that is known."""
    name, params = operation(eqn)
    return params["length"] if name in ("scan", "Scan3") else 1


def shape(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def dtype(var: Any) -> Any:
    return getattr(var.aval, "dtype", None)


def flops_per_element(eqn: JaxprEqn) -> int:
    name, params = operation(eqn)
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return 2 * math.prod(shape(eqn.invars[0])[axis] for axis in contracted)
    if name in _FACTORISATIONS:
        return 1 + int(_FACTORISATIONS[name] * min(shape(eqn.invars[0])[-2:]))
    if name == "sparse_product":
        return 2 * params["typical"].mean
    if name == "conv_general_dilated":
        channels = params["dimension_numbers"].rhs_spec[0]
        kernel = shape(eqn.invars[1])
        return 2 * math.prod(size for axis, size in enumerate(kernel) if axis != channels)
    return 1


def writes_to_inputs(closed: ClosedJaxpr) -> bool:
    return any(type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in closed.effects)


def is_transformed() -> bool:
    """Whether the caller is under `jit`, `vmap`, `grad` or their like."""
    return type(core.find_top_trace(())).__name__ != "EvalTrace"


def may_be_differentiated() -> bool:
    """Whether the caller is under any transformation but `vmap`."""
    current = core.find_top_trace(())
    while type(current).__name__ == "BatchTrace":
        current = current.parent_trace
    return type(current).__name__ != "EvalTrace"


def numpy_equivalent(eqn: JaxprEqn) -> Callable[..., np.ndarray] | None:
    """For an equation that only copies, repeats or converts a value. It may return a view."""
    name, params = operation(eqn)
    if name == "empty":
        return lambda: np.broadcast_to(np.zeros((), params["dtype"]), params["shape"])
    if name in ("copy", "stop_gradient"):
        return lambda x: x
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return lambda x: x.reshape(shape(eqn.outvars[0]))
    if name == "broadcast_in_dim":
        target, kept = params["shape"], list(params["broadcast_dimensions"])
        added = [axis for axis in range(len(target)) if axis not in kept]
        if kept == sorted(kept):
            return lambda x: np.broadcast_to(np.expand_dims(x, added) if kept else x, target)
    if name == "convert_element_type":
        operand: Any = eqn.invars[0].aval
        old, new = operand.dtype, params["new_dtype"]
        # NumPy and XLA disagree on floats that no integer can hold.
        kinds = (jnp.inexact, jnp.complexfloating)
        if all(jnp.issubdtype(new, kind) or not jnp.issubdtype(old, kind) for kind in kinds):
            return lambda x: x.astype(new, copy=False)
    return None

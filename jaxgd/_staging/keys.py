"""Cache keys that are equal only when two functions compute the same thing.

Whatever a key cannot account for makes it unequal to every other, so the cache misses.
"""

import functools
import hashlib
import types
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxgd._trees import is_key

_JAX, _OPTAX = (str(Path(library.__file__ or "").parent / "_")[:-1] for library in (jax, optax))
_IMPLICIT_RULE = str(Path(__file__).parents[1] / "_run" / "implicit.py")
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_DERIVATIVE_ORDER = 2  # the verdict takes Hessian-vector products, and nothing goes higher
_known_jaxprs: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


class Key:
    """A nested tuple, hashed once."""

    def __init__(self, *parts: Hashable) -> None:
        self.parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Key) and self.parts == other.parts)


def array_key(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer):
        return object()
    array = np.ascontiguousarray(jax.random.key_data(value) if is_key(value) else value)
    return array.dtype, array.shape, hashlib.sha1(array.reshape(-1).view(np.uint8)).digest()


def jaxpr_key(jaxpr: Jaxpr) -> Hashable:
    return _Walk(_DERIVATIVE_ORDER).jaxpr(jaxpr)


class _Walk:
    def __init__(self, order: int) -> None:
        self.order = order
        self.mutable_parts = 0

    def jaxpr(self, jaxpr: Jaxpr) -> Hashable:
        if (known := _known_jaxprs.get(jaxpr)) is not None:
            return known
        mutable_before = self.mutable_parts
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        numbers = {var: number for number, var in enumerate(inputs)}

        def atom(value: Any) -> Hashable:
            if isinstance(value, Literal):
                return value.aval, np.asarray(value.val).tobytes()
            return numbers[value]

        parts: list[Hashable] = [tuple(var.aval for var in inputs)]
        for eqn in jaxpr.eqns:
            parts.append((eqn.primitive, eqn.ctx, self._params(eqn), *map(atom, eqn.invars)))
            for var in eqn.outvars:
                numbers[var] = len(numbers)
        key = Key(*parts, *map(atom, jaxpr.outvars))
        if self.mutable_parts == mutable_before:
            _known_jaxprs[jaxpr] = key
        return key

    def _params(self, eqn: JaxprEqn) -> Hashable:
        if eqn.primitive.name not in _CUSTOM_DERIVATIVES:
            return tuple((name, self._value(value)) for name, value in eqn.params.items())
        primal = self._value(eqn.params["call_jaxpr"])
        if rule := _library_rule(eqn):
            return primal, rule
        # A user's rule is Python that has not run yet, so run it.
        self.mutable_parts += 1
        return primal, self.order and _Walk(self.order - 1)._value(_derivative(eqn))

    def _value(self, value: Any) -> Hashable:
        if isinstance(value, ClosedJaxpr):
            self.mutable_parts += len(value.consts)
            return self.jaxpr(value.jaxpr), *map(array_key, value.consts)
        if isinstance(value, Jaxpr):
            return self.jaxpr(value)
        if isinstance(value, tuple | list):
            return tuple(map(self._value, value))
        if isinstance(value, np.ndarray | jax.Array):
            return array_key(value)
        try:
            hash(value)
        except TypeError:
            return object()
        return value


def _library_rule(eqn: JaxprEqn) -> str | None:
    """Where the derivative rule is defined, if JAX or optax wrote it and so it cannot change."""

    def source(function: Any) -> str:
        return getattr(getattr(function, "debug_info", None), "func_src_info", "")

    primal, rule = source(eqn.params["call_jaxpr"].jaxpr), source(eqn.params.get("jvp_jaxpr_fun"))
    if _IMPLICIT_RULE in rule:  # of a nested fit, whose every input shows in its primal
        return rule
    if "custom_derivatives.py" in rule:  # `defjvps` hides its author
        rule = primal if primal.startswith("relu") else ""
    return rule if all(_JAX in place or _OPTAX in place for place in (primal, rule)) else None


def _derivative(eqn: JaxprEqn) -> Any:
    def pull_back(*inputs: Any) -> Any:
        call = functools.partial(eqn.primitive.bind, **eqn.primitive.get_bind_params(eqn.params))
        fixed = eqn.params["num_consts"]
        outputs, vjp = jax.vjp(lambda *free: call(*inputs[:fixed], *free), *inputs[fixed:])
        # The outputs stand in for cotangents: all that matters is that they are not constants.
        cotangents = [
            out if jnp.issubdtype(out.dtype, jnp.inexact) else np.zeros(out.shape, jax.float0)
            for out in outputs
        ]
        return outputs, vjp(cotangents)

    shapes = [var.aval for var in eqn.invars]
    try:
        return jax.make_jaxpr(pull_back)(*shapes)
    except Exception:
        return object()


def closure_key(value: Any) -> Hashable | None:
    """A key for an optimizer made of optax's own functions and plain numbers; otherwise None.

    It saves tracing the update, which takes longer than a short run when there are many leaves.
    """
    seen: dict[int, int] = {}

    def walk(item: Any) -> Any:
        if item is None or isinstance(item, bool | int | float | str | np.generic | np.dtype):
            return type(item), repr(item)
        if isinstance(item, tuple | list):
            return type(item), *map(walk, item)
        if isinstance(item, dict):
            return dict, *map(walk, item.items())
        if isinstance(item, types.FunctionType) and item.__code__.co_filename.startswith(_OPTAX):
            if id(item) in seen:
                return seen[id(item)]
            seen[id(item)] = len(seen)
            cells = [cell.cell_contents for cell in item.__closure__ or ()]
            return item.__code__, walk((cells, item.__defaults__, item.__kwdefaults__))
        raise LookupError

    try:
        return Key(walk(value))
    except (LookupError, ValueError):  # ValueError: a closure cell that was never filled
        return None

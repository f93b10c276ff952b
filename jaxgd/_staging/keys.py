"""Cache keys that are equal only when two functions compute the same thing.

Whatever a key cannot account for makes it unequal to every other, so the cache misses.
"""

import functools
import types
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxgd._staging import primitives
from jaxgd._staging.derivatives import inner_derivative
from jaxgd._staging.values import Identity, Key, Reader, Unreadable, array_key

# Their derivative rules and optimizers are recognised without being traced.
_TRUSTED = frozenset({"jax", "optax", "jaxgd"})
# These put closures and objects of their own among an equation's parameters.
_LIBRARIES = _TRUSTED | {"equinox", "lineax", "diffrax", "optimistix"}


class JaxprKey(NamedTuple):
    key: Hashable
    omits_rules: bool  # if so, equal keys promise equal values but not equal derivatives


_known_jaxprs: weakref.WeakKeyDictionary[Jaxpr, JaxprKey] = weakref.WeakKeyDictionary()


def jaxpr_key(jaxpr: Jaxpr | ClosedJaxpr) -> JaxprKey:
    walk = _Walk()
    try:
        return JaxprKey(walk.jaxpr(jaxpr), walk.omits_rules)
    except (Unreadable, RecursionError):
        return JaxprKey(object(), omits_rules=False)


def rule_holders(jaxpr: Jaxpr) -> Hashable | None:
    """The identities of the inner `jit`s, if they hold every rule that a key omits; else None."""
    walk, bodies = _Walk(), []
    for eqn in jaxpr.eqns:
        if (body := primitives.jit_body(eqn)) is not None:
            bodies.append(weakref.ref(body))
        else:
            walk.params(eqn)
        if walk.omits_rules:
            return None
    return tuple(bodies)


def closure_key(value: Any) -> Hashable | None:
    """A key for an optimizer or a rule made of trusted functions and plain values; otherwise None.

    It saves tracing, which takes longer than a short run when there are many leaves.
    """

    def jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> Hashable:
        key, omits_rules = jaxpr_key(jaxpr)
        return _refuse(jaxpr) if omits_rules else key

    def other(value: Any) -> Hashable:
        return reader.key(_bound_parts(value))

    reader = Reader(_TRUSTED, jaxpr, other)
    try:
        return Key(reader.key(value))
    except (Unreadable, RecursionError):
        return None


def trace_context() -> Hashable:
    """Equal only while the settings that affect tracing are the same."""
    # JAX's own cache knows of meshes and other contexts, but overlooks a few options.
    return _fresh_token.eval_shape(), repr(jax.config.values)


@jax.tree_util.register_static
class _Token:
    pass


_fresh_token = jax.jit(lambda: _Token())


class _Walk:
    """Keys one jaxpr, and notes what it meets there."""

    def __init__(self) -> None:
        self.omits_rules = False
        self.holds_arrays = False  # which can change in place, so the key is not remembered
        self._evaluated = Reader(_LIBRARIES, self.jaxpr, self._other)
        self._differentiated = Reader(_LIBRARIES, self._with_derivative, self._other)
        self._at_run_time = Reader(_LIBRARIES, self.jaxpr, _by_identity)

    def jaxpr(self, jaxpr: Jaxpr | ClosedJaxpr) -> Hashable:
        if not isinstance(jaxpr, ClosedJaxpr):
            return self._open(jaxpr)
        return self._open(jaxpr.jaxpr), *map(self._evaluated.key, jaxpr.consts)

    def _open(self, jaxpr: Jaxpr) -> Hashable:
        if (known := _known_jaxprs.get(jaxpr)) is None:
            outer = self.omits_rules, self.holds_arrays
            self.omits_rules = self.holds_arrays = False
            known = JaxprKey(self._body(jaxpr), self.omits_rules)
            if not self.holds_arrays:
                _known_jaxprs[jaxpr] = known
            self.omits_rules, self.holds_arrays = outer[0], outer[1] or self.holds_arrays
        self.omits_rules |= known.omits_rules
        return known.key

    def _body(self, jaxpr: Jaxpr) -> Key:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        numbers = {var: number for number, var in enumerate(inputs)}

        def atom(value: Any) -> Hashable:
            if isinstance(value, Literal):
                return value.aval, np.asarray(value.val).tobytes()
            return numbers[value]

        parts: list[Hashable] = [tuple(var.aval for var in inputs)]
        for eqn in jaxpr.eqns:
            parts.append((eqn.primitive, eqn.ctx, self.params(eqn), *map(atom, eqn.invars)))
            for var in eqn.outvars:
                numbers[var] = len(numbers)
        return Key(*parts, *map(atom, jaxpr.outvars))

    def params(self, eqn: JaxprEqn) -> Hashable:
        name, params = primitives.operation(eqn)
        reader = self._evaluated if name in primitives.EVALUATORS else self._differentiated
        jvp_rule, by_identity = primitives.JVP_RULES.get(name), primitives.BY_IDENTITY.get(name)
        other_rules = primitives.OTHER_RULES.get(name, ())
        parts: list[Hashable] = []
        for label, value in params.items():
            if label == jvp_rule or label in other_rules:
                key = closure_key(value) if label == jvp_rule else None
                self.omits_rules |= key is None
            else:
                key = (self._at_run_time if label == by_identity else reader).key(value)
            parts += label, key
        return tuple(parts)

    def _with_derivative(self, jaxpr: Jaxpr | ClosedJaxpr) -> Hashable:
        """For a jaxpr in an operation that might differentiate it as it is lowered."""
        body, consts = (
            (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, [])
        )
        # Lowering cannot read a tracer. Equinox leaves some here, and passes their values too.
        consts = [None if isinstance(value, jax.core.Tracer) else value for value in consts]
        inner = _Walk()
        key: Hashable = inner._open(body), self._evaluated.key(consts)
        if inner.omits_rules:
            key = key, inner.jaxpr(inner_derivative(body) or _refuse(body))
        self.omits_rules |= inner.omits_rules
        self.holds_arrays |= inner.holds_arrays or inner.omits_rules
        return key

    def _other(self, value: Any) -> Hashable:
        if isinstance(value, np.ndarray | jax.Array):
            self.holds_arrays |= isinstance(value, np.ndarray)
            return array_key(value)
        return self._differentiated.key(_bound_parts(value))


def _by_identity(value: Any) -> Hashable:
    # Each `thing.method` is a new object, which compares by the identity of `thing`.
    is_method = isinstance(value, types.MethodType | types.BuiltinMethodType)
    return value if is_method else Identity(value)


def _bound_parts(value: Any) -> tuple[Any, ...]:
    if type(value) in (functools.partial, jax.tree_util.Partial):
        return "partial", value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return "method", value.__func__, value.__self__
    _refuse(value)


def _refuse(value: object) -> NoReturn:
    raise Unreadable(type(value))

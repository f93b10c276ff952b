"""A digest of what a traced function computes, which holds from one process to the next.

Each value is named by a hash of its operation and its operands' names, as in a Merkle tree. So
Python names, `jit`, the order of independent statements and unused values leave no mark, while
every operation and constant that reaches an output does. Derivative rules are not read.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxgd._backend import is_key
from jaxgd._staging import primitives
from jaxgd._staging.traced import Traced

Value = str | np.ndarray  # the name of a computed value, or a constant


def fingerprint(traced: Traced) -> str:
    captured = zip(traced.program.jaxpr.invars, [*traced.arrays, *traced.scalars])
    return _of_function(traced.program.jaxpr, [_constant(value, var) for var, value in captured])


def _of_function(function: Jaxpr | ClosedJaxpr, known: Sequence[Value] = ()) -> str:
    count = len(getattr(function, "jaxpr", function).invars) - len(known)
    outputs = _outputs(function, [*known, *(f"input {at}" for at in range(count))])
    return _hash(*map(_name, outputs))


def _outputs(function: Any, inputs: Sequence[Value]) -> list[Value]:
    jaxpr = getattr(function, "jaxpr", function)
    consts = map(_constant, getattr(function, "consts", ()), jaxpr.constvars)
    values = dict(zip(jaxpr.constvars, consts)) | dict(zip(jaxpr.invars, inputs))
    read = lambda x: _constant(x.val, x) if isinstance(x, Literal) else values.get(x, "unknown")
    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if (body := primitives.called_body(eqn, closed=True)) is not None:
            made = _outputs(body, operands)
        elif primitives.keeps_value(eqn):
            made = operands
        elif (fold := primitives.numpy_equivalent(eqn)) and all(map(_is_scalar, operands)):
            made = [fold(*operands)]
        else:
            name, params, names = primitives.normal_form(eqn, list(map(_name, operands)))
            settings = [(label, _of_param(value)) for label, value in sorted(params.items())]
            whole = _hash(name, settings, names)
            made = [f"{whole} {at}" for at in range(len(eqn.outvars))]
        values.update(zip(eqn.outvars, made))
    return list(map(read, jaxpr.outvars))


def _of_param(value: Any) -> object:
    if isinstance(value, Jaxpr | ClosedJaxpr | jax.stages.Traced):
        return _of_function(primitives.contents(value))
    if isinstance(value, tuple | list):
        return list(map(_of_param, value))
    return None if callable(value) else re.sub(r"0x[0-9a-f]+|\S*\.py\S*", "", str(value))


def _constant(value: Any, var: Any) -> Value:
    if is_key(value):
        return _name(np.asarray(jax.random.key_data(value)))
    array = np.asarray(value, primitives.dtype(var))
    return _name(array) if array.ndim else array


def _is_scalar(value: Value) -> bool:
    return not isinstance(value, str) and not value.ndim


def _name(value: Value) -> str:
    if isinstance(value, str):
        return value
    return _hash(value.dtype.name, value.shape, hashlib.sha256(value.tobytes()).hexdigest())


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()

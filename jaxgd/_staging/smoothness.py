"""Reads off a traced function whether its gradient could jump anywhere.

It errs towards "could": Huber's loss is built from kinks that cancel, and only its values show so.
"""

import enum
import functools
import operator
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxgd._staging import primitives
from jaxgd._staging.traced import Program, Traced


class Dependence(enum.Flag):
    """How a value may depend on the parameters."""

    NONE = 0
    SLOPES = enum.auto()
    CURVES = enum.auto()
    KINKS = enum.auto()
    JUMPS = enum.auto()
    FADES = enum.auto()  # it is no piecewise polynomial, so its slope may round to zero on a tail


_KINKS = {
    *("abs", "max", "min", "clamp", "sort", "top_k", "reduce_max", "reduce_min", "cummax"),
    *("cummin", "reduce_window_max", "reduce_window_min", "scatter-max", "scatter-min"),
}
_ROOTS = {"sqrt", "pow"}  # a norm has a kink at zero, and so has the sum of singular values
_JUMPS = {"lt", "le", "gt", "ge", "sign", "floor", "ceil", "round", "argmax", "argmin"}
_GUARDS = {"eq", "ne", "is_finite"}  # each is the same almost everywhere
_KEEPS_SIGN = {"reduce_sum", "broadcast_in_dim", "reshape", "squeeze", "convert_element_type"}
_PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
_POLYNOMIAL = {
    *("add", "add_any", "sub", "neg", "square", "sparse_product", "cumsum"),
    *("select_n", "and", "or", "not", "copy", "name", "transpose", "rev", "concatenate", "stack"),
    *("split", "unstack", "slice", "dynamic_slice", "dynamic_update_slice", "gather", "pad"),
    *("scatter", "scatter-add", "real", "imag", "conj", "stop_gradient"),
    *_KEEPS_SIGN,
    *_KINKS,
    *_PRODUCTS,
}
# JAX's smooth functions that use `max` and `abs` against overflow.
_SMOOTH_CALLS = {"logaddexp", "logaddexp2", "_softmax"}


def dependence(traced: Traced, leaves: int) -> Dependence:
    """Of the first output on the first argument, which has so many leaves."""
    return _dependence(traced.program, len(traced.arrays) + len(traced.scalars), leaves)


@functools.lru_cache(128)
def _dependence(program: Program, first: int, leaves: int) -> Dependence:
    is_parameter = [first <= at < first + leaves for at in range(len(program.jaxpr.invars))]
    inputs = [Dependence.SLOPES if flag else Dependence.NONE for flag in is_parameter]
    return _follow(program.jaxpr, inputs)[0]


def _follow(jaxpr: Jaxpr, inputs: Sequence[Dependence]) -> list[Dependence]:
    known, positive = dict(zip(jaxpr.invars, inputs)), set()
    read = lambda x: Dependence.NONE if isinstance(x, Literal) else known.get(x, Dependence.NONE)
    for eqn in jaxpr.eqns:
        operands, name = list(map(read, eqn.invars)), eqn.primitive.name
        if not (given := _union(operands)):
            continue
        body = primitives.called_body(eqn)
        is_positive = operands[0] and eqn.invars[0] in positive
        if name == "exp" or (is_positive and name in _KEEPS_SIGN):
            positive.add(eqn.outvars[0])
        if name == "abs" and is_positive:  # as in `logsumexp`
            outputs = [given]
        elif body is None:
            outputs = [_after(eqn, operands)] * len(eqn.outvars)
        elif primitives.called_name(eqn) in _SMOOTH_CALLS:
            outputs = [given | Dependence.FADES] * len(eqn.outvars)
        else:
            outputs = _follow(body, operands)
        known.update(zip(eqn.outvars, outputs))
    return list(map(read, jaxpr.outvars))


def _after(eqn: JaxprEqn, operands: list[Dependence]) -> Dependence:
    name, found = eqn.primitive.name, _union(operands)
    if inner := list(primitives.inner_jaxprs(eqn)):  # in a loop, any input may reach any other
        return found | _union(x for j in inner for x in _follow(j, [found] * len(j.invars)))
    if name in _JUMPS and jnp.issubdtype(primitives.dtype(eqn.invars[0]), jnp.inexact):
        return Dependence.JUMPS
    if name in _GUARDS or name in _JUMPS:
        return found & Dependence.JUMPS
    if name == "stop_gradient":  # as around the maximum that `softmax` subtracts
        found &= ~Dependence.KINKS
    # Where the base of a root is linear, its zero is the edge of the domain and no kink.
    is_norm = name in _ROOTS and operands[0] & ~Dependence.SLOPES
    if name in _KINKS or name == "svd" or is_norm:
        found |= Dependence.KINKS
    factors = sum(Dependence.SLOPES in operand for operand in operands)
    if name in ("square", "integer_pow") or (name in _PRODUCTS and factors > 1):
        found |= Dependence.CURVES
    is_polynomial = (
        name in _POLYNOMIAL
        or (name == "div" and not operands[1])
        or (name == "integer_pow" and eqn.params["y"] >= 0)
    )
    return found if is_polynomial else found | Dependence.FADES


def _union(found: Iterable[Dependence]) -> Dependence:
    return functools.reduce(operator.or_, found, Dependence.NONE)

"""Proves that an optimizer leaves a row with no gradient alone, and runs it on the other rows.

The proof is an abstract interpretation (Cousot and Cousot, 1977) of the traced update. It follows
what each value holds in an idle row, one whose gradient is zero. The update there must be zero and
the state unchanged, and rows may meet only in sums to which idle ones add nothing.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxgd._staging import primitives
from jaxgd._staging.elementwise import ELEMENTWISE, IN_NUMPY
from jaxgd._staging.primitives import shape
from jaxgd._staging.traced import Traced
from jaxgd._trees import Leaves, Tree, is_traced

Owners = Sequence[int | None]  # for each leaf, the table whose rows it shares

_NEUTRAL = {"reduce_sum": 0, "reduce_or": False, "reduce_and": True}
_REDUCTIONS = {*_NEUTRAL, "reduce_max", "reduce_min"}
_RESHAPES = {"broadcast_in_dim", "reshape", "squeeze"}
_LINEAR = {"neg", "copy", "convert_element_type", "mul", "add", "add_any", "sub"}


class _Value(NamedTuple):
    table: int | None = None
    known: Any = None  # every element, in a table's idle rows or else throughout
    unchanged: int | None = None  # in idle rows it equals this leaf of the state
    is_linear: bool = False  # in the table's gradient
    is_uniform: bool = False  # of no table, and alike in every row


class _RowsMeet(Exception):
    """Its arguments are the tables whose rows cannot be updated apart."""


class Proof(NamedTuple):
    tables: frozenset[int]
    additive: frozenset[int]  # the updates for parts of a row's gradient may simply be added


def prove(update: Traced, leaves: int, owners: Owners, tables: Iterable[int]) -> Proof:
    """Those of `tables` that `update(gradient, state, params, ...)` can update by rows.

    `owners` is of the state. The update returns (updates, state).
    """
    left = frozenset(tables)
    while left:
        try:
            return _prove(update, leaves, [at if at in left else None for at in owners], left)
        except _RowsMeet as refusal:
            left -= set(refusal.args)
    return Proof(left, left)


def _prove(update: Traced, leaves: int, owners: Owners, tables: frozenset[int]) -> Proof:
    places = [at if at in tables else None for at in range(leaves)]
    inputs = [
        *[_Value()] * len(update.arrays),
        *(_Value(known=None if is_traced(x) else np.asarray(x)) for x in update.scalars),
        *(_Value() if at is None else _Value(at, np.zeros(()), is_linear=True) for at in places),
        *(_Value() if at is None else _Value(at, unchanged=n) for n, at in enumerate(owners)),
        *map(_Value, places),
    ]
    jaxpr = update.program.jaxpr
    summed: set[int] = set()
    outputs = _follow(jaxpr, inputs + [_Value()] * (len(jaxpr.invars) - len(inputs)), summed)
    updates, state = outputs[:leaves], outputs[leaves:]
    for at, value in zip(places, updates):
        if value.table not in (at, None) or (at is not None and not _is_zero(value)):
            raise _RowsMeet(at, value.table)
    for number, (at, value) in enumerate(zip(owners, state, strict=True)):
        if value.table != at or (at is not None and value.unchanged != number):
            raise _RowsMeet(at, value.table)
    linear = {at for at in tables if updates[at].is_linear}
    return Proof(tables, frozenset(linear - summed - set(owners)))


def _follow(jaxpr: Jaxpr, inputs: Sequence[_Value], summed: set[int]) -> list[_Value]:
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _Value:
        if isinstance(atom, Literal):
            return _Value(known=None if shape(atom) else np.asarray(atom.val))
        return values[atom]

    for eqn in jaxpr.eqns:
        operands, name = list(map(read, eqn.invars)), eqn.primitive.name
        tables = {value.table for value in operands} - {None}
        if (body := _body(eqn)) is not None:
            outputs = _follow(body, operands, summed)
        elif name in ELEMENTWISE and len(tables) <= 1:
            outputs = [_elementwise(eqn, operands)]
        elif name in _RESHAPES:
            outputs = [_reshaped(eqn, operands[0])]
        elif name in _REDUCTIONS and tables:
            outputs = [_reduced(eqn, operands[0], summed)]
        elif tables:
            raise _RowsMeet(*tables)
        else:
            outputs = [_Value()] * len(eqn.outvars)
        values.update(zip(eqn.outvars, outputs))
    return list(map(read, jaxpr.outvars))


def _body(eqn: JaxprEqn) -> Jaxpr | None:
    body = primitives.called_body(eqn)
    return None if body is None or body.constvars else body


def _is_zero(value: _Value) -> bool:
    return value.known is not None and not value.known


def _elementwise(eqn: JaxprEqn, operands: list[_Value]) -> _Value:
    table = next((value.table for value in operands if value.table is not None), None)
    is_uniform = all(
        value.is_uniform or value.table is not None or shape(var)[:1] in ((), (1,))
        for value, var in zip(operands, eqn.invars)
    )
    if table is not None and not is_uniform:
        raise _RowsMeet(table)
    idle = _in_idle_rows(eqn, operands)
    is_linear = table is not None and _is_linear(eqn, operands)
    return _Value(table, idle.known, idle.unchanged, is_linear, is_uniform and table is None)


def _in_idle_rows(eqn: JaxprEqn, operands: list[_Value]) -> _Value:
    name, first, last = eqn.primitive.name, operands[0], operands[-1]
    known = lambda value: _Value(known=np.asarray(value, primitives.dtype(eqn.outvars[0])))
    if name in IN_NUMPY and all(value.known is not None for value in operands):
        with np.errstate(all="ignore"):
            as_given = (
                np.asarray(x.known, primitives.dtype(v)) for x, v in zip(operands, eqn.invars)
            )
            return known(IN_NUMPY[name](*as_given))
    is_power = name == "integer_pow" and eqn.params["y"] > 0
    # Zero times infinity would make the dense result NaN, which is no result to match.
    if (_is_zero(first) and (is_power or name in ("mul", "div"))) or (
        _is_zero(last) and name == "mul"
    ):
        return known(0)
    if primitives.keeps_value(eqn) or (name in ("add", "add_any", "sub") and _is_zero(last)):
        return first
    if name in ("add", "add_any") and _is_zero(first):
        return last
    if name == "select_n" and first.known is not None:
        return operands[1 + int(first.known)]
    if name == "select_n" and len({(str(x.known), x.unchanged) for x in operands[1:]}) == 1:
        return last
    return _Value()


def _is_linear(eqn: JaxprEqn, operands: list[_Value]) -> bool:
    name, varying = eqn.primitive.name, [value for value in operands if value.table is not None]
    is_inexact = jnp.issubdtype(primitives.dtype(eqn.outvars[0]), jnp.inexact)
    if not (is_inexact and all(value.is_linear for value in varying)):
        return False
    if name in ("mul", "div"):
        return len(varying) == 1 and (name == "mul" or operands[1].table is None)
    return name in _LINEAR and len(varying) == len(operands)


def _reshaped(eqn: JaxprEqn, value: _Value) -> _Value:
    name, old, new = eqn.primitive.name, shape(eqn.invars[0]), shape(eqn.outvars[0])
    keeps_rows = old[:1] == new[:1]
    if name == "broadcast_in_dim":
        keeps_rows &= tuple(eqn.params["broadcast_dimensions"][:1]) == (0,)
    elif name == "reshape":
        keeps_rows &= eqn.params["dimensions"] is None
    if value.table is None:
        adds_rows = name == "broadcast_in_dim" and not keeps_rows
        return _Value(known=value.known, is_uniform=adds_rows or (keeps_rows and value.is_uniform))
    if not keeps_rows:
        raise _RowsMeet(value.table)
    return _Value(value.table, value.known)


def _reduced(eqn: JaxprEqn, value: _Value, summed: set[int]) -> _Value:
    assert value.table is not None
    neutral = _NEUTRAL.get(eqn.primitive.name)
    adds_nothing = neutral is not None and value.known is not None and value.known == neutral
    if 0 not in eqn.params["axes"]:
        return _Value(value.table, value.known if adds_nothing or _is_zero(value) else None)
    if not adds_nothing:
        raise _RowsMeet(value.table)
    summed.add(value.table)
    return _Value()


def on_rows(update: Traced, *args: Tree) -> Tree:
    """`update(*args)`, where each table of a proof, and its state, has only some of its rows."""
    inputs = [*update.arrays, *update.scalars, *jax.tree.leaves(args)]
    outputs = map(jnp.asarray, primitives.evaluate(update.program.jaxpr, inputs, _on_fewer_rows))
    updates, state = jax.tree.unflatten(jax.tree.structure(update.outputs), outputs)
    return [x[: len(like)] if x.ndim else x for x, like in zip(updates, args[0])], state


def _on_fewer_rows(eqn: JaxprEqn, operands: Leaves) -> Leaves | None:
    few = [len(x) for x, var in zip(operands, eqn.invars) if jnp.shape(x) != shape(var)]
    if not few:
        return None
    if (body := _body(eqn)) is not None:
        return primitives.evaluate(body, operands, _on_fewer_rows)
    return [_with_rows(eqn, operands, few[0])]


def _with_rows(eqn: JaxprEqn, operands: Leaves, rows: int) -> jax.Array:
    new = (rows, *shape(eqn.outvars[0])[1:])
    if eqn.primitive.name == "broadcast_in_dim":
        return jax.lax.broadcast_in_dim(operands[0], new, eqn.params["broadcast_dimensions"])
    if eqn.primitive.name in _RESHAPES:
        return operands[0].reshape(new)
    # Any other operand with more rows is uniform.
    return eqn.primitive.bind(*(x[:rows] if jnp.ndim(x) else x for x in operands), **eqn.params)

"""Proves that a function treats its rows alike and apart, from its traces for two counts of rows.

An axis whose length differs between the two is the axis of rows. Every operation that meets one
must carry it through, row for row, and all else must be the same in both. So a mean over the rows,
a running sum, a row's number and a division by their count each spoil the proof.
"""

import math
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxgd._staging import primitives
from jaxgd._staging.elementwise import ELEMENTWISE
from jaxgd._staging.primitives import shape
from jaxgd._staging.traced import Traced

# Each would lose the axis of rows, or change its length, if it worked along that one.
_ALONG_OTHER_AXES = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "dot_general"),
    *("concatenate", "stack", "split", "unstack"),
    *("reduce_sum", "reduce_prod", "reduce_max", "reduce_min"),
}
_SHAPE_PARAMETERS = {"shape", "new_sizes", "limit_indices", "sharding", "out_sharding"}


def has_independent_rows(first: Traced, second: Traced, counts: tuple[int, int]) -> bool:
    """`counts` are the rows that they were traced for, which must differ."""
    captured = [[*traced.arrays, *traced.scalars] for traced in (first, second)]
    if len(captured[0]) != len(captured[1]):
        return False
    if not all(a is b or np.array_equal(a, b) for a, b in zip(*captured)):
        return False
    return _is_row_for_row(first.program.jaxpr, second.program.jaxpr, counts)


def _is_row_for_row(first: Jaxpr, second: Jaxpr, counts: tuple[int, int]) -> bool:
    if (len(first.invars), len(first.eqns)) != (len(second.invars), len(second.eqns)):
        return False
    twins = dict(zip(first.invars, second.invars))

    def are_twins(these: Any, those: Any) -> bool:
        same = lambda a, b: (
            isinstance(b, Literal) and np.array_equal(a.val, b.val)
            if isinstance(a, Literal)
            else twins.get(a) is b
        )
        return len(these) == len(those) and all(map(same, these, those))

    for one, other in zip(first.eqns, second.eqns):
        if one.primitive is not other.primitive or not are_twins(one.invars, other.invars):
            return False
        if not _keeps_rows(one, other, counts):
            return False
        twins.update(zip(one.outvars, other.outvars))
    return are_twins(first.outvars, second.outvars)


def _keeps_rows(one: JaxprEqn, other: JaxprEqn, counts: tuple[int, int]) -> bool:
    if (body := primitives.called_body(one)) is not None:
        twin = primitives.called_body(other)
        # A backward rule need not be a derivative: it may clip by a norm over all the rows.
        is_plain = twin is not None and not primitives.is_custom_vjp(one)
        return is_plain and _is_row_for_row(body, twin, counts)  # type: ignore[arg-type]
    inputs, outputs = (
        [_differing(a, b) for a, b in zip(*pair)]
        for pair in ((one.invars, other.invars), (one.outvars, other.outvars))
    )
    name, has_rows = one.primitive.name, any(inputs + outputs)
    free = _SHAPE_PARAMETERS if has_rows else ()
    if any(value != other.params[key] for key, value in one.params.items() if key not in free):
        return False
    if not has_rows:
        return not one.effects
    lengths = lambda axes, a, b: [(shape(a)[axis], shape(b)[axis]) for axis in axes]
    if any(lengths(*each) != [counts] for each in zip(outputs, one.outvars, other.outvars)):
        return False
    if not any(inputs):  # only repeating gives every row the same
        return name == "broadcast_in_dim"
    if name == "reshape":
        before = lambda var, axes: math.prod(shape(var)[: axes[0]])
        is_in_order = before(*one.invars, *inputs) == before(*one.outvars, *outputs)
        return is_in_order and one.params["dimensions"] is None
    if name == "gather":  # a lookup by each row's own ids
        return not inputs[0]
    return name in ELEMENTWISE or name in _ALONG_OTHER_AXES


def _differing(one: Any, other: Any) -> list[int]:
    """The axes on which their lengths differ."""
    return [axis for axis, (a, b) in enumerate(zip(shape(one), shape(other))) if a != b]

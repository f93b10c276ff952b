"""Finds the inputs that a function only looks rows up in, and differentiates by those rows.

JAX's gradient of `table[ids]` is as large as the table. Here each lookup gets an offset of zeros,
added to the rows that it reads, and the gradient of that offset is the rows' own.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.lax import GatherScatterMode

from jaxgd._staging import primitives
from jaxgd._staging.elementwise import ELEMENTWISE
from jaxgd._staging.gathering import take
from jaxgd._staging.primitives import shape
from jaxgd._staging.sparse_kernels import RowLengths
from jaxgd._staging.sparse_product import product_p
from jaxgd._staging.traced import Program, Traced
from jaxgd._trees import Leaves, Tree


class Lookup(NamedTuple):
    table: int  # a place among the leaves of the function's first argument
    offsets: int  # the rows that it reads, or that a ragged product gives
    typical: RowLengths | None = None  # for a ragged product


class Uses(NamedTuple):
    lookups: tuple[Lookup, ...]  # in the order in which they happen
    whole: frozenset[int]  # leaves that are also used in some other way

    @property
    def tables(self) -> frozenset[int]:
        return frozenset(lookup.table for lookup in self.lookups)

    def rows(self, table: int) -> int:
        """That a call usually reads."""
        own = (x for x in self.lookups if x.table == table)
        return sum(x.offsets * (x.typical.mean if x.typical else 1) for x in own)


def uses_of(traced: Traced, leaves: int) -> Uses:
    """Of the first argument, which has so many leaves."""
    return _uses(traced.program, len(traced.arrays) + len(traced.scalars), leaves)


@functools.lru_cache(128)
def _uses(program: Program, first: int, leaves: int) -> Uses:
    lookups: list[Lookup] = []
    whole: set[int | None] = set()
    mapped: set[int] = set()

    def follow(jaxpr: Jaxpr, inputs: Sequence[int | None]) -> list[int | None]:
        tables = dict(zip(jaxpr.invars[::-1], inputs[::-1]))  # a loop's own operands come first
        read = lambda atom: None if isinstance(atom, Literal) else tables.get(atom)
        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            if not (found := [table for table in operands if table is not None]):
                continue
            if (body := primitives.jit_body(eqn)) is not None:
                tables.update(zip(eqn.outvars, follow(body.jaxpr, operands)))
            elif _maps_a_table(eqn, operands):
                tables[eqn.outvars[0]] = found[0]
                mapped.add(found[0])
            elif (
                operands[0] is not None and len(found) == 1 and (rows := primitives.rows_read(eqn))
            ):
                lookups.append(Lookup(found[0], rows))
            elif _is_ragged_product(eqn) and operands[0] is not None and len(found) == 1:
                rows = math.prod(shape(eqn.invars[-1]))
                lookups.append(Lookup(found[0], rows, eqn.params["typical"]))
            else:
                whole.update(found)
                for inner in primitives.inner_jaxprs(eqn):
                    follow(inner, operands)
        return list(map(read, jaxpr.outvars))

    inputs = enumerate(program.jaxpr.invars, -first)
    places = [at if 0 <= at < leaves and shape(var) else None for at, var in inputs]
    whole.update(follow(program.jaxpr, places))
    # A ragged product reads the table itself, not rows that could be mapped afterwards.
    whole.update(x.table for x in lookups if x.typical and x.table in mapped)
    if primitives.is_explicitly_sharded(program.jaxpr):
        whole.update(range(leaves))
    return Uses(tuple(lookups), frozenset(at for at in whole if at is not None))


def _maps_a_table(eqn: JaxprEqn, tables: Sequence[int | None]) -> bool:
    """As `exp(table)` and `2 * table` do, which may as well come after a lookup."""
    others = [var for var, table in zip(eqn.invars, tables) if table is None]
    is_of_one_table = len(set(tables) - {None}) == 1 and not any(map(shape, others))
    return eqn.primitive.name in ELEMENTWISE and is_of_one_table


def _is_ragged_product(eqn: JaxprEqn) -> bool:
    return eqn.primitive is product_p and primitives.dtype(eqn.outvars[0]).kind == "f"


@dataclasses.dataclass
class _Table:
    """Stands for a table, or for an elementwise function of it."""

    array: jax.Array
    function: Callable[[jax.Array], jax.Array] = lambda rows: rows


def with_offsets(
    traced: Traced, tables: Sequence[int], offsets: Leaves, params: Leaves, *rest: Tree
) -> tuple[Tree, Leaves, Leaves]:
    """`traced(params, *rest)` with an offset for each lookup in `tables`, and what each one read.

    That is its ids and None; the id of a row that JAX would give no gradient, being out of range,
    is the table's length. For a ragged product it is (starts, lengths) and (values, columns).
    """
    given = [_Table(leaf) if at in tables else leaf for at, leaf in enumerate(params)]
    inputs = [*traced.arrays, *traced.scalars, *given, *jax.tree.leaves(rest)]
    found: Leaves = []
    special = functools.partial(_on_table, iter(offsets), found)
    outputs = map(jnp.asarray, primitives.evaluate(traced.program.jaxpr, inputs, special))
    places, entries = map(list, zip(*found))
    return jax.tree.unflatten(jax.tree.structure(traced.outputs), outputs), places, entries


def _on_table(
    offsets: Iterator[jax.Array], found: Leaves, eqn: JaxprEqn, operands: Leaves
) -> Leaves | None:
    table = next((x for x in operands if isinstance(x, _Table)), None)
    if table is None:
        return None
    if (body := primitives.jit_body(eqn)) is not None:
        return primitives.evaluate(
            body.jaxpr, operands, functools.partial(_on_table, offsets, found)
        )
    if eqn.primitive.name in ELEMENTWISE:
        return [_Table(table.array, functools.partial(_mapped, eqn, operands))]
    if eqn.primitive is product_p:
        product = product_p.bind(table.array, *operands[1:], **eqn.params)
        found.append((operands[3:], operands[1:3]))
        return [product + next(offsets).reshape(product.shape).astype(product.dtype)]
    look_up = _gathered if eqn.primitive.name == "gather" else _sliced
    output, at = look_up(eqn, table, next(offsets), *operands[1:])
    found.append((at, None))
    return [output]


def _mapped(eqn: JaxprEqn, operands: Leaves, rows: jax.Array) -> jax.Array:
    on_rows = (x.function(rows) if isinstance(x, _Table) else x for x in operands)
    return eqn.primitive.bind(*on_rows, **eqn.params)


def _rows(table: _Table, ids: jax.Array, offset: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
    """The rows nearest to `ids`, their ids, and which of `ids` are in range."""
    ids = ids.ravel() if ids.dtype.itemsize >= 4 else ids.ravel().astype(jnp.int32)
    nearest = jnp.clip(ids, 0, len(table.array) - 1)
    rows = take(table.array, nearest)
    # Without the barrier XLA may read the table again while updating another, and so must copy it.
    rows = jax.lax.optimization_barrier(rows)
    return table.function(rows + offset), nearest.astype(jnp.int32), ids == nearest


def _sliced(
    eqn: JaxprEqn, table: _Table, offset: jax.Array, *starts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    row, ids, _ = _rows(table, jnp.asarray(starts[0]), offset)
    return eqn.primitive.bind(row, jnp.zeros_like(starts[0]), *starts[1:], **eqn.params), ids


def _gathered(
    eqn: JaxprEqn, table: _Table, offset: jax.Array, indices: jax.Array
) -> tuple[jax.Array, jax.Array]:
    params, indices, result = eqn.params, jnp.asarray(indices), shape(eqn.outvars[0])
    axis, mode = params["dimension_numbers"].start_index_map.index(0), params["mode"]
    rows, ids, in_range = _rows(table, indices[..., axis], offset)
    if mode != GatherScatterMode.CLIP:
        ids = jnp.where(in_range, ids, len(table.array))
    fills = mode == GatherScatterMode.FILL_OR_DROP
    if _takes_whole_rows(params, rows.shape, len(result)):
        if fills:
            in_range = in_range.reshape(-1, *[1] * (rows.ndim - 1))
            rows = jnp.where(in_range, rows, jnp.asarray(params["fill_value"], rows.dtype))
        return rows.reshape(result), ids
    places = jnp.arange(len(ids), dtype=jnp.int32)
    places = jnp.where(in_range, places, len(ids)) if fills else places
    indices = indices.astype(jnp.int32).at[..., axis].set(places.reshape(indices.shape[:-1]))
    return eqn.primitive.bind(rows, indices, **{**params, "indices_are_sorted": False}), ids


def _takes_whole_rows(params: Mapping[str, Any], rows: tuple[int, ...], axes: int) -> bool:
    numbers = params["dimension_numbers"]
    trailing = tuple(range(axes - len(numbers.offset_dims), axes))
    is_whole = params["slice_sizes"][1:] == rows[1:] and numbers.start_index_map == (0,)
    return is_whole and numbers.offset_dims == trailing

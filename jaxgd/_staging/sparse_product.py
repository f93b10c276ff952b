"""`X @ table` and `table + X.T @ factors`, for rows of a CSR matrix, as two JAX primitives.

JAX can neither reverse the kernels' loops nor batch them well. But each operation is linear and
is the other's transpose, which gives every derivative. The matrix is a constant, and has none.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxgd._staging import sparse_kernels as kernels
from jaxgd._staging.sparse_kernels import Operands, RowLengths

# Each takes its dense operands, and then the arrays of `Operands` in order.
product_p = Primitive("sparse_product")
add_transposed_p = Primitive("sparse_add_transposed")

Axes = Sequence[int | None]


def product(table: jax.Array, rows: Operands) -> jax.Array:
    """`X @ table`, of shape `rows.starts.shape + table.shape[1:]`."""
    return product_p.bind(table, *jax.tree.leaves(rows), typical=rows.typical)


def add_transposed(table: jax.Array, rows: Operands, factors: jax.Array) -> jax.Array:
    """`table + X.T @ factors`, in place. `factors` has the shape of `product(table, rows)`."""
    return add_transposed_p.bind(table, factors, *jax.tree.leaves(rows), typical=rows.typical)


def _product_type(table: Any, *arrays: Any, typical: RowLengths) -> ShapedArray:
    rows = _rows(arrays, typical)
    dtype = jnp.promote_types(table.dtype, rows.values.dtype)
    return ShapedArray((*rows.starts.shape, *table.shape[1:]), dtype)


def _lowered_product(
    table: jax.Array, *arrays: jax.Array, typical: RowLengths, on_cpu: bool
) -> jax.Array:
    like = _product_type(table, *arrays, typical=typical)
    if not like.size:
        return jnp.zeros(like.shape, like.dtype)
    kernel = kernels.product_by_entries if on_cpu else kernels.product_by_pieces
    is_float = jnp.issubdtype(like.dtype, jnp.floating)
    precision = jnp.promote_types(like.dtype, jnp.float32) if is_float else like.dtype
    sums = kernel(_flat(arrays, typical), table.reshape(len(table), -1), precision)
    return sums.astype(like.dtype).reshape(like.shape)


def _lowered_add_transposed(
    table: jax.Array, factors: jax.Array, *arrays: jax.Array, typical: RowLengths, on_cpu: bool
) -> jax.Array:
    if not factors.size:
        return table
    kernel = kernels.add_transposed_by_entries if on_cpu else kernels.add_transposed_by_pieces
    rows = _flat(arrays, typical)
    added = kernel(rows, table.reshape(len(table), -1), factors.reshape(len(rows.starts), -1))
    return added.reshape(table.shape)


def _rows(arrays: Sequence[Any], typical: RowLengths) -> Operands:
    values, columns, starts, lengths = arrays
    return Operands(values, columns, starts, lengths, typical)


def _flat(arrays: Sequence[jax.Array], typical: RowLengths) -> Operands:
    rows = _rows(arrays, typical)
    return dataclasses.replace(rows, starts=rows.starts.ravel(), lengths=rows.lengths.ravel())


def _jvp(
    primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], *, typical: RowLengths
) -> tuple[jax.Array, Any]:
    value, dense = primitive.bind(*primals, typical=typical), tangents[:-4]
    if all(isinstance(tangent, ad.Zero) for tangent in dense):
        return value, ad.Zero(jax.typeof(value).to_tangent_aval())
    return value, primitive.bind(*map(ad.instantiate_zeros, dense), *primals[-4:], typical=typical)


def _transposed_product(cotangent: Any, table: Any, *arrays: Any, typical: RowLengths) -> list[Any]:
    nothing = jnp.zeros(table.aval.shape, table.aval.dtype)
    pulled = add_transposed(nothing, _rows(arrays, typical), ad.instantiate_zeros(cotangent))
    return [pulled, *(None for _ in arrays)]


def _transposed_add_transposed(
    cotangent: Any, table: Any, factors: Any, *arrays: Any, typical: RowLengths
) -> list[Any]:
    cotangent, of_factors = ad.instantiate_zeros(cotangent), None
    if ad.is_undefined_primal(factors):
        of_factors = kernels.cast(product(cotangent, _rows(arrays, typical)), factors.aval.dtype)
    of_table = cotangent if ad.is_undefined_primal(table) else None
    return [of_table, of_factors, *(None for _ in arrays)]


def _batched(
    primitive: Primitive, operands: Sequence[jax.Array], axes: Axes, *, typical: RowLengths
) -> tuple[jax.Array, int]:
    bind = functools.partial(primitive.bind, typical=typical)
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)

    def moved(part: slice, to: int) -> list[jax.Array]:
        return [
            jnp.moveaxis(jnp.broadcast_to(x, (size, *x.shape)) if at is None else x, at or 0, to)
            for x, at in zip(operands[part], axes[part])
        ]

    if all(axis is None for axis in axes[-4:]):  # more tables are more columns of one
        result = bind(*moved(slice(-4), -1), *operands[-4:])
        return result, result.ndim - 1
    if primitive is product_p and all(axis is None for axis in axes[:-2]):  # just more rows
        return bind(*operands[:-2], *moved(slice(-2, None), 0)), 0
    return _one_by_one(bind, operands, axes, size), 0


def _one_by_one(
    function: Callable[..., jax.Array], operands: Sequence[jax.Array], axes: Axes, size: int
) -> jax.Array:
    def member(number: jax.Array) -> jax.Array:
        pick = lambda x, axis: jax.lax.dynamic_index_in_dim(x, number, axis, keepdims=False)
        return function(*(x if axis is None else pick(x, axis) for x, axis in zip(operands, axes)))

    return jax.lax.map(member, np.arange(size, dtype=np.int32))


def _define(
    primitive: Primitive,
    result_type: Callable[..., ShapedArray],
    lowered: Callable[..., jax.Array],
    transposed: Callable[..., list[Any]],
) -> None:
    compiled = jax.jit(primitive.bind, static_argnames="typical")

    def evaluate(*operands: jax.Array, typical: RowLengths) -> jax.Array:
        with jax.disable_jit(False):  # or `bind` would come straight back here
            return compiled(*operands, typical=typical)

    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(result_type)
    ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive)
    ad.primitive_transposes[primitive] = transposed
    batching.primitive_batchers[primitive] = functools.partial(_batched, primitive)
    for platform in (None, "cpu"):
        function = functools.partial(lowered, on_cpu=platform == "cpu")
        mlir.register_lowering(primitive, mlir.lower_fun(function, False), platform)


_define(product_p, _product_type, _lowered_product, _transposed_product)
_define(
    add_transposed_p,
    lambda table, *_, typical: ShapedArray(table.shape, table.dtype),
    _lowered_add_transposed,
    _transposed_add_transposed,
)

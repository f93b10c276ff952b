"""Rewrites two operations that XLA runs slowly on a CPU. No value changes.

A convolution has a fast kernel for one order of axes. XLA reorders them itself, but not inside a
loop, where any other order is ten times as slow; and a gradient always has other orders.

A lookup of short rows in a large table is prefetched, for the reason given in `gathering`.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxgd._staging import primitives
from jaxgd._staging.gathering import is_prefetched, zero_after_prefetch
from jaxgd._trees import Leaves


def is_rewritten(eqn: JaxprEqn) -> bool:
    """Or would be, once `vmap` has made a gather of a slice."""
    if not primitives.rows_read(eqn):
        return primitives.is_convolution(eqn)
    table: Any = eqn.invars[0].aval
    return is_prefetched(table) and eqn.params["slice_sizes"][1:] == table.shape[1:]


def rewritten_for_cpu[T](compute: Callable[[], T]) -> T:
    return primitives.rewritten(compute, is_rewritten, _rewritten)


def _rewritten(eqn: JaxprEqn, operands: Leaves) -> Leaves | None:
    if primitives.is_convolution(eqn):
        return [_channels_last(eqn, *operands)]
    return [_after_prefetch(eqn, *operands)] if eqn.primitive.name == "gather" else None


def _after_prefetch(eqn: JaxprEqn, table: Any, indices: Any) -> jax.Array:
    ids = indices[..., eqn.params["dimension_numbers"].start_index_map.index(0)]
    ids = jax.numpy.clip(ids.astype(np.int32), 0, len(table) - 1)
    zero = zero_after_prefetch(jax.lax.stop_gradient(table), ids).astype(indices.dtype)
    return eqn.primitive.bind(table, indices + zero, **eqn.params)


def _channels_last(eqn: JaxprEqn, image: Any, kernel: Any) -> jax.Array:
    """Each of JAX's three orders lists the batch or output axis, the channel axis, and the rest."""
    of_image, of_kernel, of_result = eqn.params["dimension_numbers"]
    batch_first = lambda order: (order[0], *order[2:], order[1])
    image = jax.lax.transpose(image, batch_first(of_image))
    kernel = jax.lax.transpose(kernel, (*of_kernel[2:], of_kernel[1], of_kernel[0]))
    last = image.ndim - 1
    in_images, in_kernel = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    numbers = jax.lax.ConvDimensionNumbers(in_images, in_kernel, in_images)
    result = eqn.primitive.bind(image, kernel, **{**eqn.params, "dimension_numbers": numbers})
    return jax.lax.transpose(result, np.argsort(batch_first(of_result)).tolist())

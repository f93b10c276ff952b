"""Puts convolutions in the one order of axes for which XLA has a fast CPU kernel.

XLA does that itself, but not inside a loop, where any other order is ten times as slow. A gradient
always has other orders.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxgd._staging import primitives
from jaxgd._trees import Leaves

T = TypeVar("T")


def with_channels_last(compute: Callable[[], T]) -> T:
    closed, outputs = jax.make_jaxpr(compute, return_shape=True)()
    leaves = map(jax.numpy.asarray, _evaluate(closed.jaxpr, closed.consts, []))
    return jax.tree.unflatten(jax.tree.structure(outputs), leaves)


def _evaluate(jaxpr: Jaxpr, consts: Leaves, inputs: Leaves) -> Leaves:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))
    read = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]
    for eqn in jaxpr.eqns:
        operands, body = list(map(read, eqn.invars)), primitives.jit_body(eqn)
        if primitives.is_convolution(eqn):
            outputs = [_channels_last(eqn, *operands)]
        elif body is not None and any(
            map(primitives.is_convolution, primitives.equations(body.jaxpr))
        ):
            outputs = _evaluate(body.jaxpr, body.consts, operands)
        else:
            outputs = primitives.applied(jaxpr, eqn, operands)
        values.update(zip(eqn.outvars, outputs))
    return list(map(read, jaxpr.outvars))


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

"""The few small programs that are compiled from a loss on all its rows.

They take the loss and a point and nothing else, so every method, stop rule and verdict shares them.
Points stay in leaves: XLA compiles equal kernels once, and slices of one vector are all unequal.
"""

from collections.abc import Callable

import jax
import numpy as np

from jaxgd._backend import namespace
from jaxgd._data.loader_rows import LoaderRows
from jaxgd._objective.jacobians import on_each, pushforward
from jaxgd._objective.loader_pass import LoaderPass
from jaxgd._objective.loss import Context, Loss, Outputs
from jaxgd._objective.precision import full_precision
from jaxgd._staging.cache import Effort, RecentlyUsed, bound
from jaxgd._trees import Leaves

_WORKING_ELEMENTS = 2**24  # the most that products taken together may hold in one intermediate
LONG = 2048  # elements: work on so many hides the cost of a trip round a loop
# Operations in one value of the loss, below which a call is mostly dispatch and optimizing its code
# is never repaid. A run takes some ten times as many gradients as it does of the others.
_TINY_GRADIENT, _TINY_OTHER = 2**17, 2**20
_MOST_IN_A_CALL = 256  # products; a larger problem takes them one at a time
_hessian_notes: RecentlyUsed[list[bool]] = RecentlyUsed(128)


def value_program(loss: Loss, params: Leaves) -> bound[Outputs]:
    """Like the next two, it is to be called with points in the namespace of `params`."""
    return _program(value, loss.in_plain_chunks(), tiny=_is_tiny(loss, params, _TINY_OTHER))


def gradient_program(loss: Loss, params: Leaves) -> bound[tuple[Outputs, Leaves]]:
    return _program(gradient, loss, tiny=_is_tiny(loss, params, _TINY_GRADIENT))


def products_program(
    function: Callable[[Loss, Leaves, Leaves], Leaves], loss: Loss, params: Leaves, size: int
) -> bound[Leaves]:
    """For `hessian_products` or its like, in a problem of `size` parameters."""
    return _program(
        function, loss, tiny=_is_tiny(loss, params, _TINY_OTHER / min(size, _MOST_IN_A_CALL))
    )


def _program[T](function: Callable[..., T], loss: Loss, tiny: bool) -> bound[T]:
    if isinstance(loss.rows, LoaderRows):
        return LoaderPass(function, loss)
    return bound(function, loss, effort=Effort.NONE if tiny else Effort.USUAL)


def has_hessian(loss: Loss) -> bool:
    """Whether autodiff can give one, as far as is known."""
    return loss.objective.is_twice_differentiable and _hessian_note(loss) == []


def note_no_hessian(loss: Loss) -> None:
    """Some primitives have one derivative and no second, which shows only on trying."""
    _hessian_note(loss).append(False)


def _hessian_note(loss: Loss) -> list[bool]:
    traces = (*loss.objective.losses.values(), *loss.objective.gradients.values())
    return _hessian_notes.get(tuple(traced.program for traced in traces), list)


def _is_tiny(loss: Loss, params: Leaves, most: float) -> bool:
    return namespace(params) is np and loss.objective.platform == "cpu" and loss.flops <= most


def value(loss: Loss, params: Leaves) -> Outputs:
    return loss.outputs(params)


def gradient(loss: Loss, params: Leaves) -> tuple[Outputs, Leaves]:
    with full_precision(loss.objective.platform):
        return loss.outputs_and_gradient(params)


def hessian_products(loss: Loss, params: Leaves, vectors: Leaves) -> Leaves:
    """The Hessian times each of `vectors` along their first axis.

    It takes one pass over the data, by forward-over-reverse differentiation (Pearlmutter, 1994).
    """
    objective, at_once = loss.objective, products_at_once(loss)
    is_long = objective.platform == "cpu" and objective.widest(loss.rows.count) >= LONG
    if is_long and not objective.has_matrix_product:  # only those gain from taking many at once
        at_once = 1

    def on_chunk(chunk: Leaves, context: Context) -> Leaves:
        slope = lambda params: objective.mean_and_gradient(params, chunk, context)[1]
        times = lambda vector: jax.jvp(slope, (params,), (vector,))[1]
        is_single = len(vectors[0]) == 1
        return on_each(times if is_single else pushforward(slope, params), vectors, at_once)

    with full_precision(objective.platform):
        return loss.average(on_chunk)


def products_at_once(loss: Loss) -> int:
    return max(1, _WORKING_ELEMENTS // max(loss.objective.widest(loss.rows.count), 1))

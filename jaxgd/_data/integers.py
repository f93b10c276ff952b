"""Refuses integer data, such as timestamps, that a loss rounds to float32 and so wrecks.

The same values are sound as indices or in integer arithmetic, so the loss's own trace decides.
"""

import jax
import numpy as np

from jaxgd._data import devices
from jaxgd._data.arrays import EXACT_UP_TO, collapses, wrecked_column
from jaxgd._data.dataset import Dataset, is_on_disk
from jaxgd._staging.conversions import converted_integers
from jaxgd._staging.traced import Traced
from jaxgd._trees import Tree, is_traced

_SAMPLED_ROWS = 4096


def refuse_rounded_integers(dataset: Dataset, loss: Traced, inputs: Tree) -> None:
    """`inputs` has the shapes that `loss` was traced for: parameters, a batch, and the rest."""
    for at, (name, leaf, _) in enumerate(zip(dataset.names, dataset.leaves, inputs[1])):
        refuse_if_rounded(name, leaf, loss, len(inputs[0]) + at)


def refuse_if_rounded(name: str, leaf: Tree, loss: Traced, argument: int) -> None:
    """Rows of `leaf` are what `loss` takes as that leaf of its arguments."""
    if not _is_wide_integer_on_host(leaf):
        return
    position = len(loss.arrays) + len(loss.scalars) + argument
    like: Tree = loss.program.jaxpr.invars[position].aval
    rows = like.shape[0] if like.ndim == leaf.ndim else 1
    head = max(rows, min(leaf.shape[0], _SAMPLED_ROWS) // rows * rows)
    values = np.asarray(leaf[:head] if is_on_disk(leaf) else leaf)
    if (wrecked := wrecked_column(name, values)) is None:
        return
    if like.dtype == np.float32:  # a callback's integers in place of floats
        raise ValueError(f"{wrecked}, and they replace floats. Subtract an integer offset first.")
    if like.dtype.kind not in "iu":
        return
    if _is_rounded(loss, position, values[:head].astype(like.dtype).reshape(-1, *like.shape)):
        raise ValueError(
            f"{wrecked}, and the loss turns them into float32. Subtract an integer offset"
            " first, in the data or in the loss."
        )


def _is_wide_integer_on_host(leaf: Tree) -> bool:
    if not (np.issubdtype(getattr(leaf.dtype, "type", float), np.integer)):
        return False
    if isinstance(leaf, jax.Array):
        on_host = not is_traced(leaf) and devices.is_on_host(leaf)
        return on_host and leaf.is_fully_addressable and leaf.dtype.itemsize >= 4
    return hasattr(leaf, "__getitem__") and leaf.dtype.itemsize >= 4


def _is_rounded(loss: Traced, position: int, batches: np.ndarray) -> bool:
    jaxpr = loss.program.jaxpr
    only = lambda batch: [batch if at == position else None for at in range(len(jaxpr.invars))]
    follow = jax.jit(jax.vmap(lambda batch: converted_integers(jaxpr, only(batch))))
    if not follow.eval_shape(batches):
        return False
    with jax.ensure_compile_time_eval():
        converted = [np.asarray(array, float) for array in follow(batches)]
    return any(collapses(array[np.abs(array) > EXACT_UP_TO]) for array in converted)

"""Refuses integer data, such as timestamps, that a loss rounds to float32 and so wrecks.

The same values are sound as indices or in integer arithmetic, so the loss's own trace decides.
"""

import jax
import numpy as np

from jaxgd._data.arrays import EXACT_UP_TO, collapses, wrecked_column
from jaxgd._data.dataset import Dataset, is_on_disk
from jaxgd._staging.conversions import converted_integers
from jaxgd._staging.traced import Traced
from jaxgd._trees import Tree, is_traced

_SAMPLED_ROWS = 4096


def refuse_rounded_integers(dataset: Dataset, loss: Traced, inputs: Tree) -> None:
    """`inputs` has the shapes that `loss` was traced for: parameters, a batch, and the rest."""
    before, batch = len(loss.arrays) + len(loss.scalars) + len(inputs[0]), inputs[1]
    for at, (name, leaf, like) in enumerate(zip(dataset.names, dataset.leaves, batch)):
        if not _is_wide_integer_on_host(leaf):
            continue
        rows = like.shape[0] if like.ndim == leaf.ndim else 1
        head = max(rows, min(dataset.rows, _SAMPLED_ROWS) // rows * rows)
        values = np.asarray(leaf[:head] if is_on_disk(leaf) else leaf)
        if (wrecked := wrecked_column(name, values)) is None:
            continue
        batches = values[:head].astype(like.dtype).reshape(-1, *like.shape)
        if _is_rounded(loss, before + at, batches):
            raise ValueError(
                f"{wrecked}, and the loss turns them into float32. Subtract an integer offset"
                " first, in the data or in the loss."
            )


def _is_wide_integer_on_host(leaf: Tree) -> bool:
    if not (np.issubdtype(getattr(leaf.dtype, "type", float), np.integer)):
        return False
    if isinstance(leaf, jax.Array):
        on_host = not is_traced(leaf) and {d.platform for d in leaf.devices()} == {"cpu"}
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

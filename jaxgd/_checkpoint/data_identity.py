"""Recognises the data that a checkpoint was made for."""

import hashlib
from typing import Any

import jax
import numpy as np

from jaxgd._checkpoint.schema import on_host
from jaxgd._data.source import Source
from jaxgd._trees import Tree


def digest(tree: Tree) -> str:
    hasher = hashlib.sha256()
    for array in map(on_host, jax.tree.leaves(tree)):
        hasher.update(f"{array.dtype.name}{array.shape}".encode())
        hasher.update(array.ravel().view(np.uint8).data)
    return hasher.hexdigest()


def data_digest(source: Source) -> str | None:
    dataset = source.dataset
    if source.live_loader is not None:
        return None
    if not source.is_streamed:
        return digest(list(map(_as_used, dataset.leaves)))
    starts = np.linspace(0, max(0, dataset.rows - 64), 256).astype(int).tolist()
    samples = [np.asarray(leaf[start : start + 64]) for leaf in dataset.leaves for start in starts]
    return digest((np.int64(dataset.rows), list(map(_as_used, samples))))


def loader_identity(source: Source) -> dict[str, Any] | None:
    if (loader := source.live_loader) is None:
        return None
    return {
        "rows": None if loader.may_go_on else loader.dataset.rows,
        "opening": digest(loader.opening),
    }


def is_another_loader(saved: Any, current: Any, source: Source) -> bool:
    if source.loader is None or saved is None or current is None:
        return False
    if saved["rows"] and current["rows"] and saved["rows"] != current["rows"]:
        return True
    # Another first batch proves nothing of a loader that shuffles or augments.
    repeats = lambda loader: digest(next(iter(loader))) == current["opening"]
    return saved["opening"] != current["opening"] and all(map(repeats, [source.loader] * 3))


def _as_used(leaf: Any) -> np.ndarray:
    array = on_host(leaf)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

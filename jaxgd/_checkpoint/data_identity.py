"""Recognises the data that a checkpoint was made for."""

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxgd._checkpoint.fingerprint import Fingerprint, fingerprint, shares_fewer_rows
from jaxgd._checkpoint.schema import on_host
from jaxgd._data import processes
from jaxgd._data.dataset import Dataset
from jaxgd._data.disk import blocks_in_order
from jaxgd._data.loader import Loader
from jaxgd._data.matrices import padded_if_bearable
from jaxgd._data.ragged import is_sparse, stored_entries
from jaxgd._data.source import Source
from jaxgd._trees import Tree

_REPEATS = 3  # further passes over a loader that must bear out a difference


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
    entries = stored_entries(dataset.arguments)
    if not source.is_streamed:
        return digest((list(map(_as_used, dataset.leaves)), entries))
    starts = np.linspace(0, max(0, dataset.rows - 64), 256).astype(int).tolist()
    samples = [np.asarray(leaf[start : start + 64]) for leaf in dataset.leaves for start in starts]
    return digest((np.int64(dataset.rows), list(map(_as_used, samples)), entries))


def with_padded_rows(source: Source) -> Source:
    """As older saves knew it, when every sparse matrix was padded."""
    dataset = source.dataset
    padded = lambda node: padded_if_bearable(node) if is_sparse(node) else node
    leaves, structure = jax.tree.flatten(jax.tree.map(padded, dataset.arguments, is_leaf=is_sparse))
    leaves += dataset.leaves[len(leaves) :]  # any weights
    dataset = dataclasses.replace(dataset, leaves=leaves, structure=structure)
    return dataclasses.replace(source, dataset=dataset)


def has_ragged_rows(source: Source) -> bool:
    return bool(stored_entries(source.dataset.arguments))


def stream_identity(source: Source, mesh: Mesh | None = None) -> dict[str, Any] | None:
    """What `data_digest` leaves out of data that is streamed, from disk or from a loader."""
    if (loader := source.live_loader) is None:
        if not source.is_streamed:
            return None
        if processes.spans_processes(mesh):
            return {"blocks": _digest_of_blocks(source.dataset, mesh)}
        return {"contents": _digest_on_disk(source.dataset)}
    return {
        "rows": None if loader.may_go_on else loader.dataset.rows,
        "opening": digest(loader.opening),
        "batches": loader.count,
        "fingerprint": list(fingerprint(loader)),
    }


def is_another_stream(saved: Any, current: Any, source: Source) -> bool:
    """An older save lacks some of the keys, and is judged by those that it has."""
    if saved is None or current is None:
        return False
    if (loader := source.live_loader) is None:
        # A run on one host may go on from one on several, or the reverse.
        digests = {"contents": _digest_on_disk, "blocks": _digest_of_blocks}
        found = lambda name: current.get(name) or digests[name](source.dataset)
        return any(saved[name] != found(name) for name in digests if name in saved)
    if "contents" in saved or "blocks" in saved:
        return True
    # A difference proves nothing of a loader that shuffles or augments, unless it persists.
    if saved["opening"] != current["opening"]:
        openings = (digest(next(iter(loader))) for _ in range(_REPEATS))
        if all(opening == current["opening"] for opening in openings):
            return True
    if saved.get("batches") == current["batches"]:
        return _has_other_rows(loader, *(Fingerprint(*x["fingerprint"]) for x in (saved, current)))
    # Under `max_steps` the counts may say only how far the loader was read.
    is_whole = saved["rows"] and current["rows"]
    return bool(is_whole) and ("batches" in saved or saved["rows"] != current["rows"])


def _has_other_rows(loader: Loader, saved: Fingerprint, current: Fingerprint) -> bool:
    totals = lambda found: set(enumerate([found.rows, *found.sums]))
    changed, is_apart = totals(current) - totals(saved), saved.sample != current.sample
    for _ in range(_REPEATS):
        if not (changed or is_apart):
            break
        again = fingerprint(loader)
        changed &= totals(again)
        # A loader that shuffles and drops its last rows never gives the same totals twice.
        is_apart &= shares_fewer_rows(current.sample, saved.sample, again.sample)
    return bool(changed) or is_apart


def _digest_on_disk(dataset: Dataset) -> str:
    hashers = [hashlib.sha256() for _ in dataset.leaves]
    for _, leaves in blocks_in_order(dataset):
        for hasher, leaf in zip(hashers, leaves):
            hasher.update(leaf.ravel().view(np.uint8).data)
    return hashlib.sha256(b"".join(hasher.digest() for hasher in hashers)).hexdigest()


def _digest_of_blocks(dataset: Dataset, mesh: Mesh | None = None) -> str:
    """The sum of each block's digest, which processes can share out."""
    own = np.zeros(hashlib.sha256().digest_size, np.uint8)
    for start, leaves in blocks_in_order(dataset, mesh):
        own += np.frombuffer(bytes.fromhex(digest((np.int64(start), leaves))), np.uint8)
    return processes.gathered(mesh, own).sum(0, dtype=np.uint8).tobytes().hex()


def _as_used(leaf: Any) -> np.ndarray:
    array = on_host(leaf)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

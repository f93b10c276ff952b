"""Recognises the problem that a checkpoint was made for, in another process or release."""

import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jaxgd._data.source import Source
from jaxgd._loop.advance import advance
from jaxgd._loop.state import Problem
from jaxgd._methods.transformation import TracedMethod
from jaxgd._objective.loss import ONE_ROW
from jaxgd._run.driver import Run
from jaxgd._staging.traced import Traced
from jaxgd._trees import Tree, is_key, nodes_where, norm

_TRIAL_STEPS = 2


def on_host(leaf: Any) -> np.ndarray:
    leaf = jax.random.key_data(leaf) if is_key(leaf) else leaf
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(leaf, tiled=True)
    return np.asarray(leaf)


def identify(run: Run) -> dict[str, Any]:
    """Of a run that has not yet begun."""
    problem, state, prepared = run.problem, run.state, run.prepared
    batching = problem.batching
    until = state.clock.step + np.int32(_TRIAL_STEPS)
    trial = advance(
        problem, state._replace(status=np.asarray(state.status)), np.int32(until), np.int32(0)
    )
    moved = norm([new - old for new, old in zip(trial.params, state.params)])
    if not isinstance(problem.method, TracedMethod):  # jaxgd's own methods may be improved
        moved = 0 * moved
    software = [jax.__version__, optax.__version__, _own_source()]
    return {
        "always": {
            "parameters": [
                [slot.name for slot in prepared.layout.trained],
                _digest((state.params, prepared.layout.held)),
            ],
            "data": list(map(_data_digest, prepared.sources)),
            "seed": on_host(state.seed).tolist(),
            "batching": [batching.size, batching.shuffle, batching.drop_last],
            "direction": problem.settings.sign,
        },
        # The text of a traced function is comparable only under the same software.
        "software": [
            *software,
            prepared.placement.platform,
            problem.rows.__class__.__name__,
            str(prepared.placement.mesh),
        ],
        "programs": {
            "loss": _program_digest(_traced_losses(problem, prepared.sources[0])),
            "optimizer": _program_digest(problem.method),
            "constraints": _program_digest(problem.limits),
        },
        "loaders": list(map(_loader_identity, prepared.sources)),
        "trial": [float(trial.tally.first_loss), float(moved)],
    }


def first_difference(
    saved: dict[str, Any], current: dict[str, Any], sources: list[Source]
) -> str | None:
    if any(map(_is_another_loader, saved.get("loaders", ()), current["loaders"], sources)):
        return "data"
    groups = ["always"] + ["programs"] * (saved["software"] == current["software"])
    for group in groups:
        for name, value in saved[group].items():
            if current[group][name] != value:
                return name
    comparable = None not in current["always"]["data"]  # a loader may shuffle by itself
    close = np.isclose(saved["trial"], current["trial"], rtol=1e-3, atol=0, equal_nan=True)
    return None if close.all() or not comparable else "loss or optimizer" if close[0] else "loss"


@functools.cache
def _own_source() -> str:
    """Not the version number: any change to jaxgd may change its traces."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _digest(tree: Tree) -> str:
    digest = hashlib.sha256()
    for array in map(on_host, jax.tree.leaves(tree)):
        digest.update(f"{array.dtype.name}{array.shape}".encode())
        digest.update(array.ravel().view(np.uint8).data)
    return digest.hexdigest()


def _traced_losses(problem: Problem, source: Source) -> Tree:
    objective, size = problem.objective, problem.batching.size
    if not source.rereads_loader:
        return objective, problem.evaluation
    # The other row counts depend on how far the budget reaches.
    rows = min(size, objective.chunking.size or size)
    loss = objective.losses[ONE_ROW if objective.per_example else rows]
    return loss, objective.gradients.get(rows)


def _program_digest(tree: Tree) -> str:
    traces = nodes_where(tree, lambda node: isinstance(node, Traced))
    text = re.sub(
        r"0x[0-9a-f]+|\S*\.py\S*", "", "".join(str(node.program.jaxpr) for node in traces)
    )
    return _digest((np.frombuffer(text.encode(), np.uint8), tree))


def _data_digest(source: Source) -> str | None:
    dataset = source.dataset
    if source.rereads_loader:
        return None
    if not source.is_streamed:
        return _digest(list(map(_as_used, dataset.leaves)))
    starts = np.linspace(0, max(0, dataset.rows - 64), 256).astype(int).tolist()
    samples = [np.asarray(leaf[start : start + 64]) for leaf in dataset.leaves for start in starts]
    return _digest((np.int64(dataset.rows), list(map(_as_used, samples))))


def _loader_identity(source: Source) -> dict[str, Any] | None:
    if (loader := source.loader) is None or loader.one_shot:
        return None
    return {
        "rows": None if loader.may_go_on else loader.dataset.rows,
        "opening": _digest(loader.opening),
    }


def _is_another_loader(saved: Any, current: Any, source: Source) -> bool:
    if source.loader is None or saved is None or current is None:
        return False
    if saved["rows"] and current["rows"] and saved["rows"] != current["rows"]:
        return True
    # Another first batch proves nothing of a loader that shuffles or augments.
    repeats = lambda loader: _digest(next(loader.batches())) == current["opening"]
    return saved["opening"] != current["opening"] and all(map(repeats, [source.loader] * 3))


def _as_used(leaf: Any) -> np.ndarray:
    array = on_host(leaf)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

"""Recognises the problem that a checkpoint was made for, in another process or release."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jaxgd._backend import like_xla
from jaxgd._checkpoint.data_identity import (
    data_digest,
    digest,
    has_ragged_rows,
    is_another_stream,
    stream_identity,
    with_padded_rows,
)
from jaxgd._checkpoint.schema import on_host
from jaxgd._data.source import Source
from jaxgd._loop.problem import Problem
from jaxgd._methods.moving_average import MovingAverage
from jaxgd._objective.loss import ONE_ROW
from jaxgd._run.driver import Run
from jaxgd._staging.fingerprint import fingerprint
from jaxgd._staging.traced import Traced
from jaxgd._trees import Tree, difference, norm
from jaxgd.stop import Test

_TRIAL_STEPS = 2


def identify(run: Run, sources: list[Source]) -> dict[str, Any]:
    """Of a run that has not yet begun."""
    problem, state, batching = run.problem, run.state, run.problem.batching
    method, held_out = problem.method, problem.held_out
    trial = dataclasses.replace(run, end=0)
    trial.advance(run.clock.step + _TRIAL_STEPS)
    with like_xla():
        moved = norm(difference(*(list(map(on_host, s.params)) for s in (trial.state, state))))
        if not problem.method.traits.is_users:  # jaxgd's own methods may be improved
            moved = 0 * moved
    software = [jax.__version__, optax.__version__, _own_source()]
    return {
        "always": {
            "parameters": [
                [slot.name for slot in run.layout.trained],
                digest((state.params, run.layout.held)),
            ],
            "data": list(map(data_digest, sources)),
            "seed": on_host(state.origin.seed).tolist(),
            "batching": [batching.size, batching.shuffle, batching.drop_last],
            "direction": problem.settings.sign,
            "ema": f"{float(method.decay):.7g}" if isinstance(method, MovingAverage) else None,
            "watched metric": list(held_out.watched or ()) if held_out else [],
        },
        # The operations that a function traces to are comparable only under the same software.
        "software": [
            *software,
            run.placement.platform,
            problem.rows.__class__.__name__,
            str(run.placement.mesh),
        ],
        "programs": {
            "loss": _program_digest(_traced_losses(problem, sources[0])),
            "optimizer": _program_digest(problem.method),
            "constraints": _program_digest(problem.limits),
        },
        "loaders": [stream_identity(source, run.placement.mesh) for source in sources],
        "projects": problem.limits.prox is not None,
        "trial": [float(trial.state.trend.first), float(moved)],
    }


def ending_of(run: Run) -> list[Any]:
    """All that decides when the run ends."""

    def described(node: Tree) -> Tree:
        if isinstance(node, Test):
            return [node.fires.__name__, described(node.settings)]
        if isinstance(node, tuple):
            return list(map(described, node))
        return None if node is None else float(node)

    problem = run.problem
    patience = problem.held_out and problem.held_out.patience
    return described((run.end, problem.tolerance, problem.rule, patience))


def first_difference(
    saved: dict[str, Any], current: dict[str, Any], sources: list[Source]
) -> str | None:
    if saved["always"]["data"] != current["always"]["data"] and any(map(has_ragged_rows, sources)):
        sources = list(map(with_padded_rows, sources))
        always = current["always"] | {"data": list(map(data_digest, sources))}
        current = current | {"always": always, "loaders": list(map(stream_identity, sources))}
    if any(map(is_another_stream, saved.get("loaders", ()), current["loaders"], sources)):
        return "data"
    if sources[0].live_loader is not None:  # its largest batch depends on how far it was read
        batching = [current["always"]["batching"][0], *saved["always"]["batching"][1:]]
        saved = saved | {"always": saved["always"] | {"batching": batching}}
    for group in ["always", "programs"] if saved["software"] == current["software"] else ["always"]:
        for name, value in saved[group].items():
            if current[group][name] != value:
                return name
    comparable = None not in current["always"]["data"]  # a loader may shuffle by itself
    close = np.isclose(saved["trial"], current["trial"], rtol=1e-3, atol=0, equal_nan=True)
    # Saves without this entry are from when an optimizer stepped differently under a projection.
    close[1] |= current["projects"] and "projects" not in saved
    return None if close.all() or not comparable else "loss or optimizer" if close[0] else "loss"


@functools.cache
def _own_source() -> str:
    """Not the version number: any change to jaxgd may change its traces."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _traced_losses(problem: Problem, source: Source) -> Tree:
    objective, size = problem.on_batches, problem.batching.size
    if not source.rereads_loader:
        return objective, problem.on_all_rows, problem.evaluation
    # The other row counts depend on how far the budget reaches.
    rows = min(size, objective.chunking.size or size)
    loss = objective.losses[ONE_ROW if objective.per_example else rows]
    return loss, objective.gradients.get(rows)


def _program_digest(tree: Tree) -> str:
    is_function = lambda node: isinstance(node, Traced)
    as_array = lambda node: np.frombuffer(fingerprint(node).encode(), np.uint8)
    return digest(
        [as_array(x) if is_function(x) else x for x in jax.tree.leaves(tree, is_function)]
    )

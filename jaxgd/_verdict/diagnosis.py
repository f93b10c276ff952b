"""Finds out why a run diverged or stalled, for its message."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._loop.state import Problem, State
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Limits
from jaxgd._objective.spectrum import extreme_curvatures
from jaxgd._staging.cache import compiled
from jaxgd._trees import Leaves, all_finite, norm


class Cause(enum.IntEnum):
    UNKNOWN = 0
    START = enum.auto()
    DATA = enum.auto()
    LOSS_AT_START = enum.auto()
    GRADIENT_AT_START = enum.auto()
    RATE = enum.auto()
    UNBOUNDED = enum.auto()
    WRONG_GRADIENT = enum.auto()
    FLAT = enum.auto()


class Diagnosis(NamedTuple):
    cause: Any = np.int32(Cause.UNKNOWN)
    leaf: Any = np.int32(0)
    row: Any = np.int32(0)
    stable_rate: Any = np.float32(0)


def _found(cause: Cause, leaf: Any = 0, row: Any = 0, rate: Any = 0) -> Diagnosis:
    return Diagnosis(np.int32(cause), np.int32(leaf), np.int32(row), np.float32(rate))


def why_diverged(problem: Problem, state: State) -> Diagnosis:
    if (leaf := _first_bad_leaf(state.start)) is not None:
        return _found(Cause.START, leaf)
    value, gradient = jax.device_get(_at_start(problem, state))
    leaf = _first_bad_leaf(gradient)
    if leaf is not None or not np.isfinite(value):
        if place := _first_bad_row(problem):
            return _found(Cause.DATA, *place)
        cause = Cause.GRADIENT_AT_START if np.isfinite(value) else Cause.LOSS_AT_START
        return _found(cause, leaf or 0)
    if _is_unbounded(state):
        return _found(Cause.UNBOUNDED)
    steepest = float(_steepest(problem, state))
    return _found(Cause.RATE, rate=1 / steepest if 0 < steepest < np.inf else 0)


def why_stalled(problem: Problem, state: State) -> Diagnosis:
    if _is_unbounded(state):
        return _found(Cause.UNBOUNDED)
    used, trusted = _gradients(problem, state)
    for leaf, (a, b) in enumerate(zip(used, trusted)):
        if norm([a - b]) > 1e-2 * norm([b]):
            return _found(Cause.WRONG_GRADIENT, leaf)
    return _found(Cause.FLAT if norm(used) == 0 else Cause.UNKNOWN)


def _is_unbounded(state: State) -> bool:
    first, best, last = map(float, (state.tally.first_loss, state.watch.best, state.watch.previous))
    return best < -1e3 * abs(first) - 1e18 or last == -np.inf


def _first_bad_leaf(leaves: Leaves) -> int | None:
    return next((at for at, leaf in enumerate(leaves) if not np.isfinite(leaf).all()), None)


def _first_bad_row(problem: Problem) -> tuple[int, int] | None:
    rows = problem.rows
    for start in range(0, rows.count, 2**16):
        for at, leaf in enumerate(rows.slice(start, min(2**16, rows.count - start))):
            if jnp.issubdtype(leaf.dtype, jnp.inexact) and not np.isfinite(leaf).all():
                return at, start + int(np.argwhere(~np.isfinite(leaf))[0, 0])
    return None


@compiled
def _at_start(problem: Problem, state: State) -> tuple[jax.Array, Leaves]:
    outputs, gradient = problem.loss(state).outputs_and_gradient(state.start)
    return outputs.value, gradient


@compiled
def _gradients(problem: Problem, state: State) -> tuple[Leaves, Leaves]:
    loss = problem.loss(state)
    return tuple(  # type: ignore[return-value]
        version.outputs_and_gradient(state.params)[1]
        for version in (loss, loss.with_trusted_gradient())
    )


@compiled
def _steepest(problem: Problem, state: State) -> jax.Array:
    """The greatest curvature that a step meets. Small batches are steeper than their mean."""
    batching = problem.batching

    def on(batch: Leaves | None) -> jax.Array:
        loss = problem.loss(state, None if batch is None else problem.rows.as_batch(batch))
        landscape = Landscape(loss, Limits(), state.params)
        x = landscape.flatten(state.params)
        steepest = extreme_curvatures(landscape, x, 16)[1]
        return jnp.where(all_finite([steepest]), steepest, 0)

    if batching.is_full:
        return on(None)
    block = problem.rows.batches(
        state.seed, jnp.int32(0), jnp.int32(0), batching.block, batching.size
    )
    return jax.lax.map(on, [leaf[:256] for leaf in block]).max()

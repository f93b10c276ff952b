"""Finds out why a run diverged or stalled, for its message."""

import enum
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Scalar, to_host
from jaxgd._data.batching import Batching
from jaxgd._data.loader_rows import LoaderRows
from jaxgd._objective import derivatives
from jaxgd._objective.landscape import Landscape, real_size
from jaxgd._objective.limits import Limits
from jaxgd._objective.loader_pass import batch_losses
from jaxgd._objective.loss import Loss, Outputs
from jaxgd._objective.spectrum import extreme_curvatures
from jaxgd._staging.cache import compiled
from jaxgd._trees import Leaves, norm
from jaxgd._verdict.optimality import Doubt, Report

_LANCZOS_STEPS = 16
_BATCHES_TRIED = 256
_GRADIENT_ERROR = 1e-2  # relative; rounding explains less, and a wrong formula more


class Cause(enum.IntEnum):
    """Checkpoints store the numbers."""

    UNKNOWN = 0
    START = 1
    DATA = 2
    LOSS_AT_START = 3
    GRADIENT_AT_START = 4
    RATE = 5
    UNBOUNDED = 6
    WRONG_GRADIENT = 7
    FLAT = 8
    SADDLE = 9
    RUNAWAY = 10
    UNRESOLVED = 11
    KINK = 12
    INFEASIBLE = 13


class Diagnosis(NamedTuple):
    cause: Scalar = np.int32(Cause.UNKNOWN)
    leaf: Scalar = np.int32(0)
    row: Scalar = np.int32(0)  # of the data, a place in the flattened leaf, or a constraint
    stable_rate: Scalar = np.float32(0)


def found(cause: Cause, leaf: int = 0, row: int = 0, rate: float = 0) -> Diagnosis:
    return Diagnosis(np.int32(cause), np.int32(leaf), np.int32(row), np.float32(rate))


def fault_at_start(loss: Loss, start: Leaves) -> Diagnosis | None:
    if (leaf := _first_bad_leaf(start)) is not None:
        return found(Cause.START, leaf)
    outputs, gradient = _evaluated(loss, start)
    leaf = _first_bad_leaf(gradient)
    is_finite = math.isfinite(outputs.value)
    if leaf is None and is_finite:
        return None
    if place := _first_bad_row(loss):
        return found(Cause.DATA, *place)
    cause = Cause.GRADIENT_AT_START if is_finite else Cause.LOSS_AT_START
    return found(cause, leaf or 0)


def stable_rate(loss: Loss, params: Leaves, batching: Batching, seed: Scalar) -> Diagnosis:
    """One over the greatest curvature that a step meets: small batches are the steepest."""
    if batching.is_full:
        steepest = _steepest(loss, params)
    elif isinstance(loss.rows, LoaderRows):
        batches = itertools.islice(batch_losses(loss), _BATCHES_TRIED)
        steepest = max(_steepest(batch, params) for batch in batches)
    else:
        steepest = _steepest_batch(loss, params, batching, seed)
    return found(Cause.RATE, rate=1 / float(steepest) if 0 < steepest < np.inf else 0)


def why_stalled(loss: Loss, params: Leaves, report: Report) -> Diagnosis:
    if (leaf := _wrong_gradient(loss, params)) is not None:
        return found(Cause.WRONG_GRADIENT, leaf)
    if (doubt := Doubt(int(report.doubt))) in (Doubt.NONE, Doubt.SLOPE):
        return Diagnosis()
    ends = np.cumsum([real_size([leaf]) for leaf in params])
    leaf = int(ends.searchsorted(report.culprit, "right"))
    place = (report.culprit - ends[leaf]) % params[leaf].size
    return found(Cause[doubt.name], leaf, place)


def _wrong_gradient(loss: Loss, params: Leaves) -> int | None:
    """The first leaf in which a hand-derived gradient is not autodiff's."""
    plain = loss.with_objective(gradients={})
    if not loss.objective.gradients or plain.objective.has_callback or plain.objective.has_while:
        return None
    used, derived = (_evaluated(each, params)[1] for each in (loss, plain))
    # A leaf that `stop_gradient` hides from autodiff altogether proves nothing.
    is_seen = lambda leaf: leaf.any() or not plain.objective.hides_its_gradient
    differs = lambda a, b: is_seen(b) and norm([a - b]) > _GRADIENT_ERROR * norm([b])
    return next((at for at, pair in enumerate(zip(used, derived)) if differs(*pair)), None)


def _evaluated(loss: Loss, params: Leaves) -> tuple[Outputs, Leaves]:
    return to_host(derivatives.gradient_program(loss, params)(params))


def _first_bad_leaf(leaves: Leaves) -> int | None:
    return next((at for at, leaf in enumerate(leaves) if not np.isfinite(leaf).all()), None)


def _first_bad_row(loss: Loss) -> tuple[int, int] | None:
    rows, start = loss.rows, 0
    if isinstance(rows, LoaderRows):
        parts = (batch.rows.slice(0, batch.rows.count) for batch in batch_losses(loss))
    else:
        read = jax.jit(type(rows).slice, static_argnums=2)  # only a program can shard unevenly
        parts = (read(rows, at, min(2**16, rows.count - at)) for at in range(0, rows.count, 2**16))
    for part in parts:
        for at, leaf in enumerate(to_host(part)):
            if jnp.issubdtype(leaf.dtype, jnp.inexact) and not np.isfinite(leaf).all():
                return at, start + int(np.argwhere(~np.isfinite(leaf))[0, 0])
        start += len(part[0]) if part else 0
    return None


def _steepest(loss: Loss, params: Leaves) -> Scalar:
    landscape = Landscape(loss, Limits(), params)
    steepest = extreme_curvatures(landscape, landscape.flatten(params), _LANCZOS_STEPS)[1]
    return landscape.xp.where(landscape.xp.isfinite(steepest), steepest, 0)


@compiled
def _steepest_batch(loss: Loss, params: Leaves, batching: Batching, seed: Scalar) -> Scalar:
    block = loss.rows.batches(seed, jnp.int32(0), jnp.int32(0), batching.block, batching.size)
    on_batch = lambda batch: _steepest(loss.on(loss.rows.as_batch(batch)), params)
    return jax.lax.map(on_batch, [leaf[:_BATCHES_TRIED] for leaf in block]).max()

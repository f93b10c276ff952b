"""The name under which each part of a run is stored. docs/checkpoint-format.md describes them.

A stored name never changes within a format. When a field is renamed, only its path here does.
"""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import jax
import numpy as np

from jaxgd._backend import is_key, to_host
from jaxgd._loop.state import State
from jaxgd._loop.validation import has_same_metrics
from jaxgd._methods.averaged_adam import AveragedAdam
from jaxgd._methods.bfgs import BFGS
from jaxgd._methods.contract import Method
from jaxgd._methods.gauss_newton import GaussNewton
from jaxgd._methods.lbfgs import LBFGS
from jaxgd._methods.moving_average import MovingAverage
from jaxgd._methods.newton import Newton
from jaxgd._methods.nonsmooth import Nonsmooth
from jaxgd._methods.proximal_gradient import ProximalGradient
from jaxgd._methods.sqp import SQP
from jaxgd._methods.transformation import Transformation
from jaxgd._methods.truncated_gauss_newton import TruncatedGaussNewton
from jaxgd._trees import Tree, is_traced

Arrays = dict[str, np.ndarray]
Table = dict[str, str]  # stored name -> attribute path

CLOCK: Table = {"clock/step": "step", "clock/epoch": "epoch", "clock/batch": "batch"}
OUTCOME: Table = {
    "outcome/params": "params",
    "outcome/model": "model",
    "outcome/loss": "loss",
    "outcome/status": "status",
    "outcome/first_loss": "first_loss",
}
DIAGNOSIS: Table = {
    "diagnosis/cause": "cause",
    "diagnosis/leaf": "leaf",
    "diagnosis/row": "row",
    "diagnosis/stable_rate": "stable_rate",
}
_STATE: Table = {
    "params": "params",
    "model": "model",
    **{name: f"clock.{path}" for name, path in CLOCK.items()},
    "status": "status",
    "sums/block": "sums.block",
    "sums/epoch": "sums.epoch",
    "sums/skipped": "sums.skipped",
    "sums/shortfall": "sums.shortfall",
    "loss/first": "trend.first",
    "loss/previous": "trend.previous",
    "loss/lowest": "trend.lowest",
    "loss/since_lowest": "trend.since_lowest",
    "loss/rising": "trend.rising",
    "loss/level": "trend.level",
    "last_move": "trend.last_move",
    "next_review": "trend.next_review",
    "validation/lowest": "trend.lowest_validation",
    "validation/since_lowest": "trend.since_lowest_validation",
    "best/params": "best.params",
    "best/model": "best.model",
    "epoch_start": "epoch_start",
    "rule": "rule_memory",
    "recorded": "recorded",
    "history": "history",
    "origin/params": "origin.params",
    "origin/seed": "origin.seed",
    "origin/batching": "origin.batching",
}
_EVALUATION: Table = {
    "evaluation/value": "method.value",
    "evaluation/gradient": "method.gradient",
    "evaluation/is_current": "method.is_evaluated",
}
_METHODS: dict[type, Table] = {
    Transformation: {"optimizer": "method"},
    AveragedAdam: {
        "averaged_adam/steps": "method.steps",
        "averaged_adam/damping": "method.damping",
        "averaged_adam/anchor": "method.anchor",
        "averaged_adam/distance": "method.distance",
        "averaged_adam/first_moment": "method.first_moment",
        "averaged_adam/second_moment": "method.second_moment",
        "averaged_adam/average": "method.average",
        "averaged_adam/rows/visits": "method.visits",
        "averaged_adam/rows/steps": "method.steps_by_rows",
    },
    Newton: {
        "newton/scale": "method.search.eigen.scale",
        "newton/basis": "method.search.eigen.basis",
        "newton/curvatures": "method.search.eigen.curvatures",
        "newton/flat": "method.search.eigen.flat",
        "newton/radius": "method.search.radius",
        **_EVALUATION,
    },
    GaussNewton: {
        "gauss_newton/scale": "method.search.eigen.scale",
        "gauss_newton/basis": "method.search.eigen.basis",
        "gauss_newton/curvatures": "method.search.eigen.curvatures",
        "gauss_newton/flat": "method.search.eigen.flat",
        "gauss_newton/radius": "method.search.radius",
        "gauss_newton/sizes": "method.search.sizes",
        "gauss_newton/wants_hessian": "method.search.wants_hessian",
        "gauss_newton/reuses": "method.search.reuses",
        **_EVALUATION,
    },
    TruncatedGaussNewton: {
        "truncated/age": "method.search.age",
        "truncated/failures": "method.search.failures",
        "truncated/damping": "method.search.damping",
        "truncated/model_error": "method.search.model_error",
        "truncated/scale": "method.search.preconditioner.scale",
        "truncated/inverse": "method.search.preconditioner.inverse",
        **_EVALUATION,
    },
    SQP: {
        "sqp/radius": "method.search.radius",
        "sqp/failures": "method.search.failures",
        **_EVALUATION,
    },
    ProximalGradient: {
        "proximal_gradient/rate": "method.search.rate",
        "proximal_gradient/age": "method.search.age",
        "proximal_gradient/failures": "method.search.failures",
        "proximal_gradient/previous": "method.search.previous",
        **_EVALUATION,
    },
    BFGS: {
        "bfgs/age": "method.search.age",
        "bfgs/failures": "method.search.failures",
        "bfgs/length": "method.search.length",
        "bfgs/scale": "method.search.scale",
        "bfgs/free": "method.search.free",
        "bfgs/inverse/matrix": "method.search.inverse.matrix",
        "bfgs/inverse/factor": "method.search.inverse.factor",
        "bfgs/inverse/rows": "method.search.inverse.rows",
        "bfgs/inverse/weights": "method.search.inverse.weights",
        "bfgs/inverse/count": "method.search.inverse.count",
        "bfgs/last/step": "method.search.last.step",
        "bfgs/last/before": "method.search.last.before",
        "bfgs/last/after": "method.search.last.after",
        "bfgs/last/direction": "method.search.last.direction",
        "bfgs/last/expected": "method.search.last.expected",
        **_EVALUATION,
    },
    LBFGS: {
        "lbfgs/age": "method.search.age",
        "lbfgs/pairs": "method.search.pairs",
        "lbfgs/failures": "method.search.failures",
        "lbfgs/steps": "method.search.steps",
        "lbfgs/changes": "method.search.changes",
        "lbfgs/scale": "method.search.preconditioner.scale",
        "lbfgs/inverse": "method.search.preconditioner.inverse",
        **_EVALUATION,
    },
}
_NONSMOOTH: Table = {
    "nonsmooth/age": "method.search.age",
    "nonsmooth/is_walking": "method.search.is_walking",
    "nonsmooth/is_due_afresh": "method.search.is_due_afresh",
    "nonsmooth/is_fruitless": "method.search.is_fruitless",
    "nonsmooth/walk": "method.search.walk",
}
_EMA: Table = {
    "ema/steps": "method.steps",
    "ema/decay": "method.decay",
    "ema/average": "method.average",
    "ema/lag": "method.lag",
    "ema/last_used": "method.last_used",
}
# A run can go on without these: where a save lacks one, or has another shape, it starts afresh.
_OPTIONAL = (
    "rule",
    "epoch_start",
    "last_move",
    "sums/shortfall",
    "validation/",
    "evaluation/",
    "nonsmooth/",
    "averaged_adam/rows/",
    "lbfgs/steps",  # their number follows the size
    "lbfgs/changes",
)

_FULL_BATCH = ("evaluation/", "newton/")  # format 1 kept no evaluation for Newton's method


def state_table(method: Method) -> Table:
    if isinstance(method, Nonsmooth):
        inside = lambda path: path.replace("method.search", "method.search.smooth")
        return {
            name: inside(path) for name, path in state_table(method.smooth).items()
        } | _NONSMOOTH
    if isinstance(method, MovingAverage):
        table = _METHODS[type(method.inner)]
        return _STATE | {n: p.replace("method", "method.inner") for n, p in table.items()} | _EMA
    return _STATE | _METHODS[type(method)]


def restored_state(method: Method, arrays: Arrays, fresh: State) -> State | None:
    """One of jaxgd's full-batch methods starts afresh from the point that another had reached."""
    if not has_same_metrics(lambda part: below(arrays, f"history/{part}"), fresh.history):
        return None
    if ("ema/steps" in arrays) != isinstance(method, MovingAverage):
        return None
    state = restored(state_table(method), arrays, fresh)
    was_monotone = any(name.startswith(_FULL_BATCH) for name in arrays)
    if state is None and method.traits.is_monotone and was_monotone:
        return restored(_STATE, arrays, fresh)
    return state


def on_host(leaf: Any) -> np.ndarray:
    leaf = jax.random.key_data(leaf) if is_key(leaf) else leaf
    return to_host(leaf)


def named(name: str, tree: Tree) -> Arrays:
    """The leaves of a pytree, each under `name` and its own keys."""
    full = lambda path: "/".join([name, *(jax.tree_util.keystr((k,), simple=True) for k in path)])
    return {full(path): on_host(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def stored(table: Table, value: Any) -> Arrays:
    parts = (named(name, attrgetter(path)(value)) for name, path in table.items())
    return {name: array for part in parts for name, array in part.items()}


def below(arrays: Arrays, name: str) -> Any:
    """The array of that name; else those under it, by the rest of their names; else None."""
    prefix = name + "/"
    found = {n.removeprefix(prefix): array for n, array in arrays.items() if n.startswith(prefix)}
    return arrays.get(name, found or None)


def fields(table: Table, arrays: Arrays) -> dict[str, Any]:
    return {path: below(arrays, name) for name, path in table.items()}


def restored[T](table: Table, arrays: Arrays, fresh: T) -> T | None:
    """What was stored, in the structure of `fresh`, or None if it does not fit that."""
    state = fresh
    for name, path in table.items():
        likes, structure = jax.tree.flatten(attrgetter(path)(fresh))
        found = below(arrays, name)
        leaves = list(found.values()) if isinstance(found, dict) else jax.tree.leaves(found)
        skipped = name == "history"  # its length follows the budget
        if _outline(leaves, skipped) == _outline(map(_raw, likes), skipped):
            state = _replaced(
                state, path, jax.tree.unflatten(structure, map(_as_kind_of, leaves, likes))
            )
        elif not name.startswith(_OPTIONAL):
            return None
    return state


def _raw(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _outline(leaves: Iterable[Any], skipped_axes: int) -> list[tuple[np.dtype, tuple[int, ...]]]:
    return [(leaf.dtype, leaf.shape[skipped_axes:]) for leaf in leaves]


def _as_kind_of(array: Any, like: Any) -> Any:
    if is_key(like):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    is_placed = isinstance(like, jax.Array) and not is_traced(like) and like.committed
    return jax.device_put(array, like.sharding) if is_placed else array


def _replaced(node: Any, path: str, value: Tree) -> Any:
    field, _, rest = path.partition(".")
    return node._replace(**{field: _replaced(getattr(node, field), rest, value) if rest else value})

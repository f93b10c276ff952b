"""Turns `learning_rate` and `optimizer` into the method that the loop steps with."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxgd._checks import explaining_trace_errors
from jaxgd._methods.lazy import knowing_tables
from jaxgd._methods.transformation import ANY_ROWS, Transformation, is_schedule_free
from jaxgd._objective.layout import Layout
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._objective.tables import looked_up
from jaxgd._staging.cache import RecentlyUsed
from jaxgd._staging.derivatives import Derivative
from jaxgd._staging.keys import closure_key, trace_context
from jaxgd._staging.settings import lenient
from jaxgd._staging.traced import Traced, trace
from jaxgd._trees import (
    Leaves,
    Tree,
    alike,
    cast_like,
    nodes_where,
    shapes_of,
    zeros_like,
)

# No one set of keywords suits every optimizer, so these are tried in turn.
_KEYWORD_SETS = (
    ("value", "grad", "value_fn"),
    ("value",),
    ("grad_fn",),
    ("value", "grad_fn"),
    ("obj_fn",),
    ("value", "obj_fn"),
    (),
)
_UNSUPPORTED = {
    optax.LookaheadState: (
        "optax.lookahead keeps two sets of parameters, and a run has one. For averaged"
        " parameters, use optax.contrib.schedule_free."
    ),
    optax.contrib.DifferentiallyPrivateAggregateState: (
        "dpsgd and differentially_private_aggregate need a gradient for each row, and an optimizer"
        " is given the batch's mean, so the fit would be neither right nor private."
    ),
}
_STEP = jax.ShapeDtypeStruct((), jnp.int32)
_trace = functools.partial(trace, derivative=Derivative.NONE)
_traced_methods: RecentlyUsed[Transformation] = RecentlyUsed(64)


def traced_method(
    optimizer: Any, rate: Any, layout: Layout, params: Leaves, losses: list[Loss], limits: Limits
) -> Transformation:
    """`losses` has the shapes of each batch that a step can see."""
    params, value = shapes_of(params), losses[0].objective.outputs.value
    tracer = _OptimizerTracer(optimizer, rate, layout, params, value)
    tree, tables = layout.trained_tree(params), looked_up(losses[0].objective, len(params))

    def remembered(make: Callable[[], Transformation], *more: Tree) -> Transformation:
        if (key := closure_key((optimizer, rate))) is None:
            return make()
        leaves, structure = jax.tree.flatten(shapes_of((params, value, more)))
        context = trace_context()
        shape = jax.tree.structure(tree), tables
        return _traced_methods.get((key, shape, structure, *leaves, context), make)

    what = "The optimizer or its schedule"
    with explaining_trace_errors(what), lenient(), knowing_tables(tree, tables):
        method = remembered(lambda: tracer.method({ANY_ROWS: ()}))
        if not method.updates:
            needs = {loss.rows.count: (loss, limits) for loss in losses}
            method = remembered(lambda: tracer.method(needs), needs)
    return method


class _NeedsLoss(Exception):
    pass


class _OptimizerTracer:
    def __init__(
        self, optimizer: Any, rate: Any, layout: Layout, params: Leaves, value: Any
    ) -> None:
        self.optimizer, self.rate, self.layout = optimizer, rate, layout
        self.params, self.value = params, value

    def method(self, further: dict[int, tuple[Any, ...]]) -> Transformation:
        """With no updates if the optimizer evaluates the loss and `further` does not supply it."""
        initial = _trace(self._init, self.params)
        for kind, reason in _UNSUPPORTED.items():
            if nodes_where(initial.outputs, lambda node, kind=kind: isinstance(node, kind)):  # type: ignore[misc]
                raise TypeError(reason)
        updates = {}
        with contextlib.suppress(_NeedsLoss):
            for rows, more in further.items():
                initial, updates[rows] = self._settled(initial, more)
        averaged = map(self._averaged_leaves, nodes_where(initial.outputs, is_schedule_free))
        rates = trace(self._rate, _STEP, initial.outputs)
        return Transformation(initial, updates, rates, tuple(averaged))

    def _averaged_leaves(self, state: optax.contrib.ScheduleFreeState) -> tuple[int, ...]:
        """Which leaves a schedule-free optimizer covers: a mask may hide some, or join them all."""
        covered = dict(jax.tree.leaves_with_path(state.z))
        located = jax.tree.leaves_with_path(self.layout.trained_tree(self.params))
        places = tuple(at for at, (path, _) in enumerate(located) if path in covered)
        places = tuple(range(len(located))) if () in covered else places
        if sum(self.params[at].size for at in places) != sum(z.size for z in covered.values()):
            raise TypeError(
                "A schedule-free optimizer is wrapped so that its average cannot be matched to the"
                " parameters. Put it outermost, or directly in optax.partition or optax.flatten."
            )
        return places

    def _init(self, params: Leaves) -> Tree:
        return (
            () if self.optimizer is None else self.optimizer.init(self.layout.trained_tree(params))
        )

    def _scheduled(self, step: jax.Array) -> jax.Array:
        rate = jnp.asarray(self.rate(step) if callable(self.rate) else self.rate)
        if rate.shape:
            raise ValueError(
                f"learning_rate must return a scalar, but returned shape {rate.shape}."
            )
        return rate

    def _rate(self, step: jax.Array, state: Tree) -> jax.Array | None:
        if self.rate is not None:
            return self._scheduled(step).astype(self.value.dtype)
        for node in nodes_where(state, lambda node: hasattr(node, "hyperparams")):
            return node.hyperparams.get("learning_rate")
        return None

    def _settled(self, initial: Traced, more: tuple[Any, ...]) -> tuple[Traced, Traced]:
        """The first state and the update, in the form that the state has once it has stepped."""
        update = self._first_accepted(initial.outputs, more)
        before, after = initial.outputs, update.outputs[1]
        if not alike(after, before, jnp.shape):
            initial = _trace(lambda params: _grown(self._init(params), after), self.params)
        if jax.tree.flatten(after) != jax.tree.flatten(before):
            update = self._first_accepted(after, more)
        states = (initial.outputs, update.outputs[1])
        if not all(alike(state, after, jnp.shape) for state in states):
            raise ValueError("The optimizer's state changes structure when it steps; it must not.")
        return initial, update

    def _first_accepted(self, state: Tree, more: tuple[Any, ...]) -> Traced:
        errors = []
        for keywords in _KEYWORD_SETS:
            try:
                inputs = (self.params, state, self.params, self.value, _STEP, *more)
                return _trace(lambda *inputs, k=keywords: self._update(k, *inputs), *inputs)
            except (TypeError, ValueError) as error:
                errors.append(error)
        raise next((error for error in errors if "keyword" not in str(error)), errors[0])

    def _update(
        self,
        keywords: tuple[str, ...],
        gradient: Leaves,
        state: Tree,
        params: Leaves,
        value: jax.Array,
        step: jax.Array,
        loss: Loss | None = None,
        limits: Limits | None = None,
    ) -> tuple[Leaves, Tree]:
        if self.optimizer is None:
            rate = self._scheduled(step)
            return [-rate.astype(jnp.finfo(leaf.dtype).dtype) * leaf for leaf in gradient], state

        def value_fn(tree: Tree) -> jax.Array:
            if loss is None or limits is None:
                raise _NeedsLoss
            point = cast_like(jax.tree.leaves(tree), params)
            point = limits.feasible(point) if limits.is_box else point
            return (loss.as_function()(point) + limits.penalty(point)).astype(value.dtype)

        as_tree = self.layout.trained_tree
        offered = {
            "value": value,
            "grad": as_tree(gradient),
            "value_fn": value_fn,
            "obj_fn": value_fn,
            "grad_fn": lambda tree, _: optax.tree.conj(jax.grad(value_fn)(tree)),
        }
        extras = {name: offered[name] for name in keywords}
        updates, state = self.optimizer.update(as_tree(gradient), state, as_tree(params), **extras)
        found, expected = (list(map(jnp.shape, jax.tree.leaves(x))) for x in (updates, params))
        if found != expected:
            raise ValueError(
                f"The optimizer's updates have shapes {found}, but the parameters {expected}."
            )
        return cast_like(jax.tree.leaves(updates), params), state


def _grown(state: Tree, like: Tree) -> Tree:
    """With zeros in each empty dictionary that a step fills, as it does for `optax.monitor`."""
    is_empty = lambda node: isinstance(node, dict) and not node
    fill = lambda node, filled: zeros_like(filled) if is_empty(node) else node
    try:
        return jax.tree.map(fill, state, like, is_leaf=is_empty)
    except ValueError:  # it changes in some other way, which the caller reports
        return state

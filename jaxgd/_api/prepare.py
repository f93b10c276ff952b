"""Assembles the checked arguments of a call into a problem and its start."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks as checks
from jaxgd._api.call import (
    Budget,
    Call,
    batching_of,
    budget_of,
    checked_extras,
    checked_rule,
    refuse_unworkable,
)
from jaxgd._api.objectives import ObjectiveBuilder
from jaxgd._data import plan
from jaxgd._data.placement import Placement, default_platform, own_placement, requested_placement
from jaxgd._data.rows import Resident
from jaxgd._data.source import Source, open_source
from jaxgd._loop.state import Problem, Settings
from jaxgd._methods.averaged_adam import Adaptive
from jaxgd._methods.choice import Automatic
from jaxgd._methods.optimizer_tracer import checked_optimizer, checked_rate, traced_method
from jaxgd._methods.transformation import Method
from jaxgd._objective.constraints import build_limits
from jaxgd._objective.layout import Layout
from jaxgd._objective.loss import Context, Loss, full_precision
from jaxgd._objective.params import split_params
from jaxgd._objective.tracer import LossTracer
from jaxgd._options import Constraints, Validation
from jaxgd._run.begin import Start
from jaxgd._trees import shapes_of


class Prepared(NamedTuple):
    problem: Problem
    start: Start
    budget: Budget
    layout: Layout
    placement: Placement
    sources: list[Source]  # the training data first


def prepare(call: Call, done: int = 0) -> Prepared:
    """`done` counts the steps that a resumed run has taken in its epoch."""
    extras, rule, seed = checked_extras(call), checked_rule(call.stop), checks.seed_bits(call.seed)
    validation = checks.of_type("validation", call.validation, Validation)
    constraints = checks.of_type("constraints", call.constraints, Constraints, Constraints())
    layout, params = split_params(call.params, constraints)
    limits = build_limits(constraints, call.params, layout, params)
    epochs = checks.whole_number("epochs", call.epochs, 0)
    max_steps = checks.whole_number("max_steps", call.max_steps, 0)
    source = open_source(call.data, call.loss, "data", extras.weights, epochs, max_steps, done)
    batching = batching_of(call, source)
    budget = budget_of(epochs, max_steps, batching, source)
    rate = checked_rate(call.learning_rate, batching.steps)
    optimizer = checked_optimizer(call.optimizer, rate)
    refuse_unworkable(constraints, optimizer, rate)

    partly_seen = source.loader is not None and source.loader.may_go_on
    stochastic = extras.key or extras.step or extras.state is not None or partly_seen
    exact = batching.is_full and not stochastic
    model = jax.tree.map(lambda x: x if hasattr(x, "dtype") else jnp.asarray(x), extras.state)
    context = shapes_of(Context(jax.eval_shape(_a_key) if extras.key else None, np.int32(0), model))
    tracer = LossTracer(
        "loss", call.loss, call.grad, extras, layout, params, source.dataset, context, call.sign
    )
    chosen = requested_placement(call.device, (params, source.dataset.leaves, model))

    with _precision(chosen.platform if chosen else default_platform(), exact):
        cost = tracer.row_cost(min(batching.size, extras.chunk_size or batching.size))
        step_flops = cost.flops * batching.size + cost.parameters
        placement = chosen or own_placement(step_flops, (params, rate), source.dataset.leaves)
        builder = ObjectiveBuilder(tracer, cost, batching, placement)
        objective, evaluation = builder.training(source), builder.evaluation(source)
        held_out, held_out_sources = builder.held_out(validation)
        rows = source.rows(placement, split=batching.is_full)
        method: Method = Automatic() if exact else Adaptive()
        if optimizer is not None or rate is not None:
            sizes = sorted({batching.size, batching.last_size})
            batches = [Resident(source.dataset.shapes(size), placement.mesh) for size in sizes]
            losses = [
                Loss(objective, some, context) for some in ([rows] if batching.is_full else batches)
            ]
            method = traced_method(optimizer, rate, layout, params, losses, limits)

    steps = 0 if isinstance(method, Automatic) else int(budget.end(batching.steps))
    settings = Settings(
        stochastic=stochastic,
        keyed=extras.key,
        path=checks.flag("path", call.path),
        sign=call.sign,
        resolutions=tuple(float(jnp.finfo(slot.dtype).eps) for slot in layout.trained),
        unroll=plan.unrolling(placement.platform, steps, step_flops),
    )
    block = plan.block_length(batching, cost.data_bytes, placement.platform, source.is_streamed)
    problem = Problem(
        objective=placement.put(objective),
        evaluation=placement.put(evaluation),
        rows=rows,
        method=placement.put(method),
        limits=placement.put(limits),
        rule=rule.test,
        tolerance=None if stochastic else rule.tolerance,
        held_out=held_out,
        batching=dataclasses.replace(batching, block=block),
        settings=settings,
    )
    start = placement.put(Start(params, model, seed, None))
    return Prepared(problem, start, budget, layout, placement, [source, *held_out_sources])


def _a_key() -> jax.Array:
    return jax.random.key(0, impl="threefry2x32")


def _precision(platform: str, exact: bool) -> contextlib.AbstractContextManager[Any]:
    unset = jax.config.jax_default_matmul_precision is None
    return full_precision(platform) if exact and unset else contextlib.nullcontext()

"""Assembles the checked arguments of a call into a problem and its start."""

import dataclasses
from typing import NamedTuple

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
from jaxgd._api.held_out import held_out_of
from jaxgd._api.methods import MethodBuilder
from jaxgd._api.objectives import ObjectiveBuilder
from jaxgd._api.rates import checked_optimizer, checked_rate
from jaxgd._backend import is_staging
from jaxgd._data import devices, plan
from jaxgd._data.loader_rows import LoaderRows
from jaxgd._data.placement import Placement, own_placement, requested_placement
from jaxgd._data.source import Source, open_source
from jaxgd._loop.problem import Problem, Settings
from jaxgd._loop.state import Clock
from jaxgd._methods.choice import is_own_method
from jaxgd._objective.constraints import build_limits
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.layout import Layout
from jaxgd._objective.loss import NO_CONTEXT, Context, Loss
from jaxgd._objective.params import split_params
from jaxgd._objective.precision import usual_precision
from jaxgd._objective.tracer import LossTracer
from jaxgd._options import Constraints, Validation
from jaxgd._result.messages import Notes
from jaxgd._run.begin import Start
from jaxgd._staging.cache import Effort
from jaxgd._staging.gathering import is_prefetched
from jaxgd._trees import Tree, is_traced, shapes_of


class Prepared(NamedTuple):
    problem: Problem
    start: Start
    budget: Budget
    layout: Layout
    placement: Placement
    sources: list[Source]  # the training data first

    def landscape(self) -> Landscape:
        """Around the start, for a loss that takes no key, step or state."""
        problem = self.problem
        loss = Loss(problem.on_all_rows, problem.rows, NO_CONTEXT).in_plain_chunks()
        return Landscape(loss, problem.limits, problem.fetch(self.start.params))


def prepare(call: Call, resumed: Clock | None = None, for_runs: bool = False) -> Prepared:
    """`resumed` is where the run that this one carries on had got to. `for_runs`: of a sweep."""
    done = (
        0 if resumed is None or is_traced(resumed) or np.ndim(resumed.batch) else int(resumed.batch)
    )
    extras, rule, seed = checked_extras(call), checked_rule(call.stop), checks.seed_bits(call.seed)
    validation = checks.of_type("validation", call.validation, Validation)
    constraints = checks.of_type("constraints", call.constraints, Constraints, Constraints())
    layout, params = split_params(call.params, constraints)
    with usual_precision(devices.best_platform(), is_exact=True):  # a rough projection would miss
        limits = build_limits(constraints, call.params, layout, params)
    epochs = checks.whole_number("epochs", call.epochs, 0)
    max_steps = checks.whole_number("max_steps", call.max_steps, 0)
    source = open_source(call.data, call.loss, "data", extras.weights, epochs, max_steps, done)
    batching = batching_of(call, source)
    budget = budget_of(epochs, max_steps, batching, source)
    rate = checked_rate(call.learning_rate, batching.steps)
    optimizer = checked_optimizer(call.optimizer, rate)

    partly_seen = source.loader is not None and source.loader.may_go_on
    stochastic = extras.key or extras.step or extras.state is not None or partly_seen
    exact = batching.is_full and not stochastic
    refuse_unworkable(limits, optimizer, rate, exact)
    model = jax.tree.map(lambda x: x if hasattr(x, "dtype") else _as_array(x), extras.state)
    context = shapes_of(Context(jax.eval_shape(_a_key) if extras.key else None, np.int32(0), model))
    tracer = LossTracer(
        "loss", call.loss, call.grad, extras, layout, params, source.dataset, context, call.sign
    )
    chosen = requested_placement(call.device, (params, source.dataset.leaves, model))
    chosen = chosen and chosen.following((params, model))

    with usual_precision(chosen.platform if chosen else devices.default_platform(), exact):
        cost = tracer.row_cost(min(batching.size, extras.chunk_size or batching.size))
        step_flops = cost.flops * batching.size + cost.parameters
        placement = chosen or own_placement(step_flops, source.dataset.leaves)
        if not for_runs:
            source.stream_if_too_large(placement)
        builder = ObjectiveBuilder(tracer, cost, batching, placement)
        on_batches, on_all_rows = builder.on_batches(source), builder.on_all_rows(source)
        evaluation = builder.evaluation(source)
        held_out, held_out_sources = held_out_of(builder, validation, evaluation)
        rows = source.rows(placement, split=batching.is_full)
        loss = Loss(on_all_rows, rows, context)
        method, for_batch = MethodBuilder(
            optimizer,
            rate,
            extras.ema,
            layout,
            params,
            limits,
            loss,
            exact,
            source,
            batching,
            placement,
        ).build(on_batches)

    on_batches, on_all_rows, evaluation, method, limits, start = placement.put(
        (on_batches, on_all_rows, evaluation, method, limits, Start(params, model, seed))
    )
    parts = (on_batches, evaluation, rows, method, limits, rule.test, held_out, start, resumed)
    traced = for_runs or is_staging() or is_traced((parts, rule.tolerance))
    sources = [source, *held_out_sources]
    reads_loader = any(each.live_loader is not None for each in sources)
    is_near = placement.mesh is None and plan.keeps_books_on_host(
        placement.platform, cost.parameters
    )
    on_host = not traced and (reads_loader or is_near)
    host_algebra = bool(for_batch) or plan.does_algebra_on_host(cost.parameters, len(params))
    steps = 0 if method.traits.is_monotone else int(budget.end(batching.steps))
    gathers = placement.platform == "cpu" and not batching.is_full
    light = Effort.SERIAL if plan.steps_serially(batching.size, step_flops) else Effort.LIGHT
    settings = Settings(
        stochastic=stochastic,
        keyed=extras.key,
        path=checks.flag("path", call.path),
        sign=call.sign,
        resolutions=tuple(float(jnp.finfo(slot.dtype).eps) for slot in layout.trained),
        is_traced=traced,
        on_host=on_host,
        algebra_on_host=on_host and host_algebra,
        reads_loader=reads_loader,
        loader_placement=placement if reads_loader and placement.mesh is not None else None,
        is_large=bool(method.tables) or plan.is_large(cost.parameters),
        effort=light if gathers and not traced else Effort.USUAL,
        unroll=plan.unrolling(placement.platform, steps, step_flops),
    )
    prefetched = any(map(is_prefetched, source.dataset.shapes(batching.rows)))
    block = plan.block_length(
        batching, cost.data_bytes, placement.platform, source.is_streamed, prefetched
    )
    block = rows.block if isinstance(rows, LoaderRows) else block
    last_apart = bool(method.tables) or plan.compiles_last_step_apart(step_flops)
    problem = Problem(
        on_batches=on_batches,
        on_all_rows=on_all_rows,
        evaluation=evaluation,
        rows=rows,
        method=method,
        limits=limits,
        rule=rule.test,
        tolerance=None if stochastic else rule.tolerance,
        held_out=held_out,
        batching=dataclasses.replace(batching, block=block, last_apart=last_apart),
        settings=settings,
        for_batch=for_batch,
    )
    return Prepared(problem, start, budget, layout, placement, sources)


def notes_of(call: Call, prepared: Prepared) -> Notes:
    loader, limits = prepared.sources[0].loader, prepared.problem.limits
    return Notes(
        sign=call.sign,
        exact=prepared.problem.is_exact,
        has_verdict=prepared.problem.tolerance is not None,
        own_method=is_own_method(call.optimizer, call.learning_rate),
        plain_descent=call.optimizer is None,
        default_budget=prepared.budget.is_default,
        needs_rate=limits.prox_penalty is not None and not prepared.problem.is_exact,
        can_go_on=loader is None or not loader.one_shot,
        data_names=prepared.sources[0].dataset.names,
        constraint_names=limits.relations.names if limits.relations else (),
    )


def _as_array(number: Tree) -> np.ndarray:
    return np.asarray(number, jnp.result_type(number))


def _a_key() -> jax.Array:
    return jax.random.key(0, impl="threefry2x32")

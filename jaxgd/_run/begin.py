"""The state that a run starts from."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgd._loop import history
from jaxgd._loop.monitors import history_entry
from jaxgd._loop.state import (
    MAYBE_CONVERGED,
    RUNNING,
    Champion,
    Clock,
    Problem,
    State,
    Status,
    Tally,
    Watch,
)
from jaxgd._methods.choice import forget_evaluation
from jaxgd._objective.loss import Loss
from jaxgd._staging.cache import compiled
from jaxgd._trees import (
    Leaves,
    Tree,
    alike,
    all_finite,
    cast_like,
    pytree,
    select,
    static,
    zeros_like,
)


@pytree
class Start:
    params: Leaves
    model: Tree
    seed: Any
    epochs: int | None = static()  # the history is sized for these; None: for any number


@compiled
def begin(problem: Problem, start: Start) -> State:
    params = problem.limits.feasible(cast_like(start.params, start.params))
    model = cast_like(start.model, problem.objective.outputs.state)
    zero, infinity = jnp.int32(0), jnp.asarray(jnp.inf, problem.objective.outputs.value.dtype)
    sums = zeros_like((infinity, problem.objective.outputs.aux))
    loss = Loss(problem.objective, problem.rows, problem.context(start.seed, zero, model))
    memory = () if problem.rule is None else problem.rule.memory
    state = State(
        params=params,
        optimizer=problem.method.init(params, loss),
        model=model,
        clock=Clock(zero, zero, zero),
        status=jnp.int32(RUNNING),
        tally=Tally(sums, sums, zero, sums[0]),
        watch=Watch(infinity, infinity, params, model, zero, zero, zero, zero),
        rule_memory=jax.tree.map(lambda leaf: jnp.asarray(leaf, infinity.dtype), memory),
        champion=None if problem.held_out is None else Champion(infinity, params, model, zero),
        epoch_params=params if problem.batching.steps > 1 else None,
        recorded=zero,
        history={},
        seed=start.seed,
        start=params,
        cut=jnp.array([problem.batching.rows, problem.batching.size], jnp.int32),
    )
    entry = history_entry(problem, state, sums, params)
    state = state._replace(history=history.empty(entry, history.capacity_for(entry, start.epochs)))
    return state.with_status(~all_finite(start.params), Status.DIVERGED)


@compiled
def carry_on(problem: Problem, fresh: State, old: State) -> State:
    """`old`, fit to go on under a problem that may differ from the one that made it."""
    same_rule = alike(old.rule_memory, fresh.rule_memory)
    capacity = history.capacity_of(fresh.history)
    state = old._replace(
        params=problem.limits.feasible(old.params) if problem.limits.is_box else old.params,
        optimizer=forget_evaluation(old.optimizer),
        status=jnp.int32(RUNNING),
        watch=old.watch._replace(best=fresh.watch.best, since_best=fresh.watch.since_best),
        rule_memory=old.rule_memory if same_rule else fresh.rule_memory,
        epoch_params=fresh.epoch_params and (old.epoch_params or old.params),
        history=history.enlarged(old.history, capacity),
        cut=fresh.cut,
    )
    new_epoch = state._replace(
        clock=Clock(old.clock.step, old.clock.epoch + 1, jnp.int32(0)),
        tally=fresh.tally._replace(first_loss=old.tally.first_loss),
        epoch_params=fresh.epoch_params and old.params,
    )
    state = select((old.cut != fresh.cut).any() & (old.clock.batch > 0), new_epoch, state)
    if (champion := state.champion) is not None:
        loss = problem.validate(state._replace(model=champion.model), champion.params)
        loss = jnp.where(jnp.isinf(champion.loss), champion.loss, loss)
        state = state._replace(champion=champion._replace(loss=loss))
    if problem.tolerance is not None:
        state = state.with_status(old.status == Status.CONVERGED, MAYBE_CONVERGED)
    return state.with_status(~all_finite(old.params), Status.DIVERGED)

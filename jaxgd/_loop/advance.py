"""The one loop."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgd._data.rows import Rows
from jaxgd._loop import history
from jaxgd._loop.monitors import Epoch, close_epoch, history_entry
from jaxgd._loop.state import MOST_STEPS, RUNNING, Clock, Problem, State, Status, Tally
from jaxgd._methods.choice import evaluate
from jaxgd._methods.transformation import take_step
from jaxgd._objective.loss import Loss
from jaxgd._staging import lockstep as lanes
from jaxgd._staging.cache import compiled
from jaxgd._trees import Leaves, Scalar, Tree, all_finite, cast_like, select, zeros_like


@compiled
def advance(problem: Problem, state: State, until: Scalar, end: Scalar) -> State:
    """Steps on to step `until`, unless the run ends or needs a review. The budget ends at `end`."""

    def unfinished(state: State) -> jax.Array:
        return lanes.any_run(_is_due(state, until)) & (lanes.least(state.status) >= RUNNING)

    def trips(state: State) -> State:
        state = _trip(problem, state, until, end, None)
        if problem.batching.is_full:
            for _ in range(problem.settings.unroll - 1):
                state = _trip(problem, state, until, end, unfinished(state))
        return state

    return jax.lax.while_loop(unfinished, trips, state)


def _is_due(state: State, until: jax.Array) -> jax.Array:
    return (state.status == RUNNING) & (state.clock.step < until)


def _trip(
    problem: Problem, state: State, until: jax.Array, end: jax.Array, wanted: jax.Array | None
) -> State:
    """One block of steps (an epoch, with full batches) for the runs that are furthest behind."""
    due = _is_due(state, until)
    earliest = lanes.least(jnp.where(due, state.clock.step, MOST_STEPS))
    active = due & (state.clock.step == earliest)
    clock = Clock(*(lanes.least(lanes.if_active(active, n, MOST_STEPS)) for n in state.clock))

    buffers, old = state.history, state._replace(history={})
    new = old._replace(clock=clock, status=jnp.int32(RUNNING))
    if problem.batching.is_full:
        new, entry = _last_step(problem, new, problem.rows, end)
    else:
        new, entry = _block(problem, new, until, end)
    new = new._replace(recorded=clock.epoch + 1)

    slot = history.slot_of(clock.epoch, history.capacity_of(buffers))
    kept = (old, history.entry_at(buffers, slot))
    if wanted is None:
        new, entry = lanes.if_active(active, (new, entry), kept)
    else:
        new, entry = select(active & wanted, (new, entry), kept)
    constant: dict[str, Any] = {"seed": state.seed, "start": state.start, "cut": state.cut}
    return new._replace(history=history.written(buffers, slot, entry), **constant)


def _block(problem: Problem, state: State, until: jax.Array, end: jax.Array) -> tuple[State, Tree]:
    batching, clock = problem.batching, state.clock
    first = clock.batch - jax.lax.rem(clock.batch, jnp.int32(batching.block))
    seed = state.seed if batching.shuffle else None
    block = problem.rows.batches(
        seed, clock.epoch, first * batching.size, batching.block, batching.size
    )
    allowed = clock.batch + jnp.minimum(until - clock.step, batching.block)
    stop = jnp.minimum(jnp.minimum(first + batching.block, batching.steps - 1), allowed)
    state = _plain_steps(problem, state, block, clock.batch - first, stop - first)
    state = state._replace(clock=Clock(clock.step + stop - clock.batch, clock.epoch, stop))

    tally = state.tally
    summed = jax.tree.map(jnp.add, tally.epoch, tally.block)
    flushed = tally._replace(block=zeros_like(summed), epoch=summed)
    state = state._replace(tally=select(stop == first + batching.block, flushed, tally))

    def last_step() -> tuple[State, Tree]:
        batch = [
            leaf[(batching.steps - 1) % batching.block, : batching.last_size] for leaf in block
        ]
        return _last_step(problem, state, problem.rows.as_batch(batch), end)

    def carry_on() -> tuple[State, Tree]:
        means = jax.tree.map(lambda leaf: leaf / (stop - tally.skipped), summed)
        return state, history_entry(problem, state, cast_like(means, summed), state.epoch_params)

    closes = (stop == batching.steps - 1) & (stop < first + batching.block) & (stop < allowed)
    new, entry = jax.lax.cond(closes, last_step, carry_on)
    return new.with_status(~all_finite(new.params), Status.DIVERGED), entry


def _plain_steps(
    problem: Problem, state: State, block: Leaves, start: jax.Array, stop: jax.Array
) -> State:
    """The hot loop: steps that measure nothing but their loss."""
    unroll, offset = problem.settings.unroll, state.clock.step - start

    def step(number: jax.Array, carry: Any) -> Any:
        params, optimizer, model, tally = carry
        context = problem.context(state.seed, offset + number, model)
        loss = Loss(
            problem.objective, problem.rows.as_batch(history.entry_at(block, number)), context
        )
        outputs, gradient = evaluate(loss, problem.limits, params, optimizer)
        params, optimizer, _ = take_step(
            problem.method, problem.limits, loss, params, optimizer, outputs.value, gradient
        )
        tally = _add(tally, outputs, context.step, 1)
        return params, optimizer, cast_like(outputs.state, model), tally

    def unrolled(group: jax.Array, carry: Any) -> Any:
        # Aligned and masked, so that a step runs the same code wherever a segment ends.
        for number in group * unroll + jnp.arange(unroll, dtype=jnp.int32):
            carry = select((number >= start) & (number < stop), step(number, carry), carry)
        return carry

    carry = (state.params, state.optimizer, state.model, state.tally)
    if unroll == 1:
        carry = jax.lax.fori_loop(start, stop, step, carry)
    else:
        carry = jax.lax.fori_loop(start // unroll, -(-stop // unroll), unrolled, carry)
    return state._replace(params=carry[0], optimizer=carry[1], model=carry[2], tally=carry[3])


def _last_step(problem: Problem, state: State, rows: Rows, end: jax.Array) -> tuple[State, Tree]:
    """The step that ends an epoch, and the bookkeeping that follows it."""
    batching, clock, loss = problem.batching, state.clock, problem.loss(state, rows)
    outputs, gradient = evaluate(loss, problem.limits, state.params, state.optimizer)
    params, optimizer, move = take_step(
        problem.method, problem.limits, loss, state.params, state.optimizer, outputs.value, gradient
    )
    weight = batching.last_size / batching.size
    tally = _add(state.tally, outputs, clock.step, weight)
    means = cast_like((outputs.value, outputs.aux), tally.epoch)
    if batching.steps > 1:
        counted = clock.batch - state.tally.skipped + weight * jnp.isfinite(outputs.value)
        means = cast_like(jax.tree.map(lambda a, b: (a + b) / counted, *tally[:2]), means)
    if state.epoch_params is not None:
        move = [new - old for new, old in zip(params, state.epoch_params)]
    after = state._replace(
        params=params,
        optimizer=optimizer,
        model=cast_like(outputs.state, state.model),
        clock=Clock(clock.step + 1, clock.epoch + 1, jnp.int32(0)),
        tally=zeros_like(tally)._replace(first_loss=tally.first_loss),
        epoch_params=None if state.epoch_params is None else params,
    )
    return close_epoch(Epoch(problem, state, after, means, gradient, move), end)


def _add(tally: Tally, outputs: Tree, step: jax.Array, weight: float) -> Tally:
    # An optimizer may skip a batch that is not finite; then the epoch's mean skips it too.
    finite = jnp.isfinite(outputs.value)
    terms = cast_like((outputs.value, outputs.aux), tally.block)
    return tally._replace(
        block=jax.tree.map(lambda a, b: a + jnp.where(finite, weight * b, 0), tally.block, terms),
        skipped=tally.skipped + ~finite,
        first_loss=jnp.where(step == 0, terms[0], tally.first_loss),
    )

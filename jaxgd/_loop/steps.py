"""The steps of one epoch, or of as much of it as a segment allows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._backend import Array, Scalar, select
from jaxgd._data.batching import Batching
from jaxgd._data.rows import Rows
from jaxgd._loop import history
from jaxgd._loop.monitors import watches_last_move
from jaxgd._loop.problem import Problem
from jaxgd._loop.state import State, Sums
from jaxgd._methods.contract import Step
from jaxgd._objective.loss import NO_CONTEXT, Loss
from jaxgd._objective.precision import usual_precision
from jaxgd._staging import lockstep
from jaxgd._trees import Leaves, Tree, cast_like, l1_norm, norm, zeros_like


def take_step(problem: Problem, state: State, rows: Rows) -> tuple[State, Step]:
    """The one step body, for every method and batch size. It leaves the clock alone."""
    step = state.clock.step
    context = problem.context(state.origin.seed, step, state.model)
    loss = Loss(problem.on_batches, rows, NO_CONTEXT if problem.steps_on_host else context)
    with usual_precision(problem.on_batches.platform, problem.is_exact):  # for backward rules
        taken = problem.method.step(state.method, state.params, loss, problem.limits)
    model = cast_like(taken.outputs.state, state.model)
    state = state._replace(params=taken.params, method=taken.state, model=model)
    return state.with_trend(first=select(step == 0, taken.outputs.value, state.trend.first)), taken


class Last(NamedTuple):
    """What the end of an epoch needs of its last step: norms. With tables, only those."""

    gradient: Leaves
    move: Leaves | None


def batch_step(problem: Problem, state: State, batch: Leaves) -> tuple[State, Last]:
    """A step on a mini-batch, which counts in the epoch's means by its rows."""
    rows, size = problem.rows.as_batch(batch), problem.batching.size
    state, taken = take_step(problem, state, rows)
    # An optimizer may skip a batch that is not finite; then the epoch's mean skips it too.
    sums, finite = state.sums, jnp.isfinite(taken.outputs.value)
    terms = cast_like((taken.outputs.value, taken.outputs.aux), sums.block)
    if rows.count != size:
        terms = jax.tree.map(lambda term: rows.count / size * term, terms)
        sums = sums._replace(shortfall=sums.shortfall + jnp.where(finite, size - rows.count, 0))
    block = jax.tree.map(lambda total, term: total + jnp.where(finite, term, 0), sums.block, terms)
    sums = sums._replace(block=block, skipped=sums.skipped + (~finite).astype(jnp.int32))
    last = Last(taken.gradient, taken.move if watches_last_move(problem) else None)
    if problem.method.tables:
        norms = Last([norm(last.gradient)], last.move and [l1_norm(last.move)])
        last = cast_like(norms, no_last_step(problem, state))
    return state._replace(sums=sums), last


def no_last_step(problem: Problem, state: State) -> Last:
    nothing = zeros_like([state.trend.first] if problem.method.tables else state.params)
    return Last(nothing, nothing if watches_last_move(problem) else None)


def carried_over(sums: Sums, position: Scalar, batching: Batching) -> Sums:
    """At the end of some blocks, their sums join the epoch's."""
    condition = jax.lax.rem(position, jnp.int32(batching.summed_together)) == 0
    summed = jax.tree.map(jnp.add, sums.epoch, sums.block)
    return select(condition, sums._replace(block=zeros_like(summed), epoch=summed), sums)


class Blocks(NamedTuple):
    state: State
    last: Last | None  # unless the epoch's last step is taken apart,
    last_batch: Leaves | None  # on these rows
    reached: Scalar  # a position in the epoch, up to which batches have been gathered and stepped


def hot_batches(problem: Problem, state: State, stop: Scalar) -> Blocks:
    """Steps up to position `stop` of the epoch, but for a last step that is taken apart.

    It ends early after a block in which a loss was not finite.
    """
    batching, skipped = problem.batching, state.sums.skipped
    last = no_last_step(problem, state) if batching.hot_steps == batching.steps else None
    if batching.block >= batching.steps:
        return _block(problem, state, last, 0, stop)

    def unfinished(blocks: Blocks) -> Scalar:
        return (blocks.reached < stop) & ~lockstep.any_run(blocks.state.sums.skipped > skipped)

    def next_block(blocks: Blocks) -> Blocks:
        first = blocks.reached - jax.lax.rem(blocks.reached, jnp.int32(batching.block))
        blocks = _block(problem, blocks.state, blocks.last, first, stop)
        sums = carried_over(blocks.state.sums, blocks.reached, batching)
        return blocks._replace(state=blocks.state._replace(sums=sums))

    last_batch = jax.eval_shape(lambda: _last_batch(problem, _gather(problem, state, 0)))
    start = Blocks(state, last, zeros_like(last_batch), state.clock.batch)
    return jax.lax.while_loop(unfinished, next_block, start)


def _gather(problem: Problem, state: State, first: Scalar) -> Leaves:
    batching = problem.batching
    seed, row = state.origin.seed if batching.shuffle else None, jnp.int32(first * batching.size)
    return problem.rows.batches(seed, state.clock.epoch, row, batching.block, batching.size)


def _last_batch(problem: Problem, block: Leaves) -> Leaves | None:
    batching = problem.batching
    if batching.steps == batching.hot_steps:
        return None
    return [leaf[batching.hot_steps % batching.block, : batching.last_size] for leaf in block]


def _block(
    problem: Problem, state: State, last: Last | None, first: Scalar, stop: Scalar
) -> Blocks:
    """Steps on the batches that are gathered together from position `first`."""
    batching = problem.batching
    block, reached = _gather(problem, state, first), jnp.minimum(first + batching.block, stop)
    done = jnp.minimum(reached, batching.hot_steps)
    state, last = hot_loop(problem, state, last, block, first, done)
    return Blocks(state, last, _last_batch(problem, block), reached)


def hot_loop(
    problem: Problem, state: State, last: Last | None, block: Leaves, first: Scalar, done: Scalar
) -> tuple[State, Last | None]:
    """Steps up to position `done` of the epoch, on a block that begins at position `first`."""
    unroll, clock = problem.settings.unroll, state.clock
    begin, end, offset = clock.batch - first, done - first, clock.step - clock.batch + first

    def step(number: Array, carry: Tree) -> Tree:
        now = with_stepping(state, carry[0])._replace(clock=clock._replace(step=offset + number))
        now, latest = batch_step(problem, now, history.entry_at(block, number))
        return stepping_of(now), carry[1] and latest

    def unrolled(group: Array, carry: Tree) -> Tree:
        # Aligned and masked, so that a step runs the same code wherever a segment ends.
        for number in group * unroll + jnp.arange(unroll, dtype=jnp.int32):
            carry = select((number >= begin) & (number < end), step(number, carry), carry)
        return carry

    carry = stepping_of(state), last
    if unroll == 1:
        stepping, last = jax.lax.fori_loop(begin, end, step, carry)
    else:
        stepping, last = jax.lax.fori_loop(begin // unroll, -(-end // unroll), unrolled, carry)
    clock = clock._replace(step=offset + end, batch=done)
    return with_stepping(state, stepping)._replace(clock=clock), last


def stepping_of(state: State) -> Tree:
    """The part of the state that a step changes."""
    return state.params, state.model, state.method, state.sums, state.trend.first


def with_stepping(state: State, stepping: Tree) -> State:
    params, model, method, sums, first = stepping
    state = state._replace(params=params, model=model, method=method, sums=sums)
    return state.with_trend(first=first)

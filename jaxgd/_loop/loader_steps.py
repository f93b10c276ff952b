"""Steps in a run that reads a loader. The host drives them, and they return NumPy arrays."""

from collections.abc import Callable

import jax
import numpy as np

from jaxgd._backend import Scalar, to_host
from jaxgd._data.loader_rows import LoaderRows, PlacedStack
from jaxgd._loop import steps
from jaxgd._loop.problem import Problem
from jaxgd._loop.state import State
from jaxgd._methods.contract import Step
from jaxgd._staging.cache import bound
from jaxgd._trees import Tree, copied_on_device


def stepped[T](function: Callable[..., T], problem: Problem, state: State, *args: Tree) -> T:
    """`function` of the rest: in line, or as a program of its own between reads of a loader."""
    if not problem.settings.reads_loader:
        return function(problem, state, *args)
    return to_host(bound(function, problem.for_steps())(_put_back(problem, state), *args))


def _put_back(problem: Problem, state: State) -> State:
    if (placement := problem.settings.loader_placement) is None:
        return state
    return steps.with_stepping(state, placement.put_back(steps.stepping_of(state)))


def full_step(problem: Problem, state: State) -> tuple[State, Step]:
    """A step on all the rows, which may be a loader's only batch."""
    rows = problem.rows
    if problem.steps_on_host:
        return steps.take_step(problem, state, rows)
    if isinstance(rows, LoaderRows):
        (stack,) = rows.to_train(int(state.clock.epoch), 0, 1, 1)
        return stepped(_on_only_batch, problem.for_steps(stack.shapes), state, rows.placed(stack))
    return stepped(steps.take_step, problem, state, rows)


def mini_batch_steps(problem: Problem, state: State, stop: Scalar) -> steps.Blocks:
    """Steps up to position `stop` of the epoch, as `steps.hot_batches` does."""
    rows, last = problem.rows, None
    if not isinstance(rows, LoaderRows):
        return stepped(steps.hot_batches, problem, state, stop)
    epoch, start, count = int(state.clock.epoch), int(state.clock.batch), problem.batching.steps
    # Each stack overwrites the state, and the caller's must outlive a loader that fails.
    state = steps.with_stepping(state, copied_on_device(steps.stepping_of(state)))
    for stack in rows.to_train(epoch, start, int(stop), count):
        clock, filled = state.clock, np.int32(stack.filled)
        jax.block_until_ready(state.sums.skipped)  # reading runs one stack ahead, and no further
        program = bound(
            _on_stack, problem.for_steps(stack.shapes), donate=True, effort=problem.settings.effort
        )
        stepping = steps.stepping_of(_put_back(problem, state))
        rest = steps.with_stepping(state, jax.tree.map(lambda _: None, stepping))
        stepping, last = program(stepping, rest, rows.placed(stack), filled)
        clock = clock._replace(step=clock.step + filled, batch=clock.batch + filled)
        state = steps.with_stepping(state, stepping)._replace(clock=clock)
    if stop == count:
        return to_host(steps.Blocks(state, last, None, stop))
    # In mid-epoch the parameters can stay on the device.
    sums, trend = to_host((state.sums, state.trend))
    return steps.Blocks(state._replace(sums=sums, trend=trend), last, None, stop)


def _on_only_batch(problem: Problem, state: State, stack: PlacedStack) -> tuple[State, Step]:
    return steps.take_step(problem, state, stack.batch(0))


def _on_stack(
    problem: Problem, stepping: Tree, rest: State, stack: PlacedStack, filled: Scalar
) -> tuple[Tree, steps.Last | None]:
    state = steps.with_stepping(rest, stepping)
    first, last = state.clock.batch, steps.no_last_step(problem, state)
    state, latest = steps.hot_loop(problem, state, last, stack.leaves, first, first + filled)
    sums = steps.carried_over(state.sums, state.clock.batch, problem.batching)
    return steps.stepping_of(state._replace(sums=sums)), latest

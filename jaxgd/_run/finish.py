"""From the last state to the point that is reported."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._loop.advance import advance
from jaxgd._loop.state import RUNNING, Problem, State, Status
from jaxgd._methods.averaged_adam import Adaptive
from jaxgd._run.review import review
from jaxgd._staging import lockstep as lanes
from jaxgd._staging.cache import compiled
from jaxgd._trees import Leaves, Scalar, Tree, all_finite, select


class Outcome(NamedTuple):
    params: Leaves
    model: Tree
    loss: Scalar
    status: Scalar
    first_loss: jax.Array


def finish(problem: Problem, state: State) -> tuple[State, Outcome]:
    outcome, broken = measure(problem, state)

    def recover(ending: tuple[State, Outcome]) -> tuple[State, Outcome]:
        state = _fall_back(problem, ending[0])
        return state, measure(problem, state)[0]

    return lanes.when(broken, recover, (state, outcome))


@compiled
def measure(problem: Problem, state: State) -> tuple[Outcome, jax.Array]:
    """The outcome, and whether it is unfit to report."""
    params = problem.reported(state)
    status = jnp.where(state.status <= RUNNING, jnp.int32(Status.BUDGET), state.status)
    if problem.held_out is not None and (champion := state.champion) is not None:
        earlier = jnp.isfinite(champion.loss) & ~(problem.validate(state, params) <= champion.loss)
        if problem.held_out.rows is None:
            earlier &= status != Status.CONVERGED
        params, model = select(earlier, (champion.params, champion.model), (params, state.model))
        state = state._replace(model=model)
        status = jnp.where(earlier & (status == Status.CONVERGED), Status.STOPPED, status)
    loss = problem.measure(state, params)
    broken = (status == Status.DIVERGED) | ~jnp.isfinite(loss) | ~all_finite(params)
    return Outcome(params, state.model, loss, status, state.tally.first_loss), broken


@compiled
def _fall_back(problem: Problem, state: State) -> State:
    """Back to the best point, unless the loss is not finite only on rows that were skipped."""
    loss, last = problem.loss(state), state
    skipped_rows = jnp.array(False)
    if problem.batching.steps > 1 and not isinstance(problem.method, Adaptive):
        unusable = ~all_finite(loss.outputs_and_gradient(state.params)[1])
        skipped_rows = unusable & all_finite(state.params) & (state.status != Status.DIVERGED)
        skipped_rows &= ~jnp.isfinite(problem.measure(state, state.start))

    best = state.watch.best_params
    if not problem.is_exact:  # an epoch's mean loss says little about any one point in it
        state = state._replace(model=state.watch.best_model)
        worse = ~(problem.measure(state, best) <= problem.measure(state, state.start))
        best = select(worse, state.start, best)
    fallen_back = state._replace(
        params=best,
        optimizer=problem.method.init(best, loss),
        model=state.watch.best_model,
        epoch_params=state.epoch_params and best,
        status=jnp.int32(Status.DIVERGED),
    )
    return select(skipped_rows, last, fallen_back)


@compiled
def run_whole(problem: Problem, state: State, end: jax.Array) -> tuple[State, Outcome]:
    """A run as one program, for use under `jit` and `vmap`."""

    def unfinished(state: State) -> jax.Array:
        due = (state.status == RUNNING) & (state.clock.step < end)
        return lanes.any_run(due | (state.status < RUNNING))

    def segment(state: State) -> State:
        new = review(problem, advance(problem, state, end, end))
        return new._replace(seed=state.seed)  # shared by all runs, if it was before

    return finish(problem, jax.lax.while_loop(unfinished, segment, state))

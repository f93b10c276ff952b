"""The state that a run starts from."""

import jax

from jaxgd._backend import Array, namespace
from jaxgd._loop import history
from jaxgd._loop.monitors import UNKNOWN, history_entry
from jaxgd._loop.problem import Problem
from jaxgd._loop.state import Clock, Origin, Point, State, Sums, Trend
from jaxgd._objective.loss import NO_CONTEXT, Loss
from jaxgd._status import RUNNING, Status
from jaxgd._trees import Leaves, Tree, all_finite, cast_like, pytree, static, zeros_like


@pytree
class Start:
    params: Leaves
    model: Tree
    seed: Array
    epochs: int | None = static(default=None)  # the history is sized for these; None: any number
    free_bytes: int = static(default=0)  # and takes this much in any case


def begin(problem: Problem, start: Start) -> State:
    xp, outputs, batching = namespace(start), problem.on_batches.outputs, problem.batching
    given = problem.limits.feasible(cast_like(start.params, start.params))
    loss = Loss(problem.on_all_rows, problem.rows, NO_CONTEXT)
    params = problem.method.start(given, loss, problem.limits)
    model = cast_like(start.model, outputs.state)
    sums = zeros_like((outputs.value, outputs.aux), xp)
    zero, nothing, infinity = xp.int32(0), sums[0], sums[0] + xp.inf
    entry = history_entry(problem, sums, params, UNKNOWN, None)
    memory = () if problem.rule is None else problem.rule.memory
    state = State(
        params=params,
        model=model,
        method=problem.method.init(params, loss),
        clock=Clock(zero, zero, zero),
        status=xp.int32(RUNNING),
        sums=Sums(sums, sums, zero, zero),
        trend=Trend(
            first=nothing,
            previous=infinity,
            lowest=infinity,
            since_lowest=zero,
            rising=zero,
            level=zero,
            last_move=nothing,
            next_review=zero,
            lowest_validation=infinity,
            since_lowest_validation=zero,
        ),
        best=Point(params, model),
        epoch_start=params if problem.keeps_epoch_start else None,
        rule_memory=jax.tree.map(lambda leaf: xp.asarray(leaf, nothing.dtype), memory),
        recorded=zero,
        history=history.empty(
            entry, history.capacity_for(entry, start.epochs, start.free_bytes), xp
        ),
        origin=Origin(given, start.seed, xp.asarray([batching.rows, batching.size], xp.int32)),
    )
    return state.with_status(~all_finite(start.params), Status.DIVERGED)

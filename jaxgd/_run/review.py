"""The closer looks that the loop pauses for. They compile only if a run gets that far."""

import functools

import jax.numpy as jnp

from jaxgd._loop.state import (
    MAYBE_CONVERGED,
    MAYBE_DIVERGED,
    MOST_STEPS,
    RUNNING,
    Problem,
    State,
    Status,
)
from jaxgd._methods.averaged_adam import Adaptive
from jaxgd._methods.choice import has_given_up
from jaxgd._objective.landscape import Landscape, real_size
from jaxgd._staging import lockstep as lanes
from jaxgd._staging.cache import compiled
from jaxgd._trees import all_finite, select, total
from jaxgd._verdict.gradient_mapping import ProjectedLandscape
from jaxgd._verdict.optimality import Circumstances, examine

_STUCK_AFTER = 8


def review(problem: Problem, state: State) -> State:
    status = state.status
    if problem.tolerance is not None:
        state = lanes.when(status == MAYBE_CONVERGED, functools.partial(_minimum, problem), state)
    if not problem.has_own_method:
        backs_off = isinstance(problem.method, Adaptive)
        look = functools.partial(_skipped_batches, problem) if backs_off else _growth
        state = lanes.when(status == MAYBE_DIVERGED, look, state)
    return state


@compiled
def _minimum(problem: Problem, state: State) -> State:
    clock, watch = state.clock, state.watch
    params = problem.reported(state)
    loss = problem.loss(state)
    landscape = Landscape(loss.with_trusted_gradient().in_plain_chunks(), problem.limits, params)
    x = landscape.flatten(params)
    patience = _STUCK_AFTER if problem.has_own_method else _STUCK_AFTER + clock.epoch // 8
    stuck = (watch.level >= patience) | (problem.has_own_method & state.is_long_without_gain)
    sizes = [real_size([leaf]) for leaf in params]
    resolutions = zip(sizes, (max(eps, landscape.eps) for eps in problem.settings.resolutions))
    circumstances = Circumstances(
        start=landscape.flatten(state.start),
        achieved=jnp.abs(state.tally.first_loss - watch.best).astype(x.dtype),
        stuck=stuck,
        exhausted=stuck & problem.has_own_method,
        tolerance=jnp.asarray(problem.tolerance, x.dtype),
        resolution=jnp.concat([jnp.full(size, eps, x.dtype) for size, eps in resolutions]),
    )
    with landscape.full_precision():
        if problem.limits.prox is not None:
            landscape = ProjectedLandscape(landscape, x)
        finding = examine(landscape, x, circumstances)

    # Reviews are spaced so that their cost stays a small share of the run's.
    passes = 1 if problem.has_own_method else 8 + min(landscape.size, 64)
    least_wait = min(passes * problem.batching.steps, MOST_STEPS)
    wait = jnp.minimum(jnp.maximum(clock.step // 4, least_wait), MOST_STEPS - clock.step)
    scheduled = clock.step >= watch.next_review  # as opposed to a last look at the budget's end
    watch = watch._replace(next_review=jnp.where(scheduled, clock.step + wait, watch.next_review))
    state = state._replace(watch=watch, status=jnp.int32(RUNNING))

    if problem.has_own_method:
        lower = landscape.unflatten(finding.lower)
        restarted = state._replace(
            params=lower,
            optimizer=problem.method.init(lower, loss),
            watch=watch._replace(since_best=jnp.int32(0), level=jnp.int32(0)),
        )
        # With a level loss the gradients may still be leading somewhere.
        still = state.is_long_without_gain | (
            (watch.level >= patience) & has_given_up(state.optimizer)
        )
        stalled = state.with_status(scheduled & still, Status.STALLED)
        escapes = scheduled & finding.found_lower & (not problem.objective.gradients)
        state = select(escapes, restarted, stalled)
    state = state.with_status(finding.is_minimum, Status.CONVERGED)
    return state.with_status(~all_finite(params), Status.DIVERGED)


@compiled
def _growth(state: State) -> State:
    """A loss can soar because it began near zero; in a blow-up the parameters soar too."""
    size = lambda params: total([jnp.abs(leaf) for leaf in params])
    blown_up = ~(size(state.params) <= 10 * size(state.watch.best_params))
    tally = state.tally._replace(first_loss=jnp.abs(state.watch.previous) / 100)
    calm = state._replace(status=jnp.int32(RUNNING), tally=tally)
    return select(blown_up, state._replace(status=jnp.int32(Status.DIVERGED)), calm)


@compiled
def _skipped_batches(problem: Problem, state: State) -> State:
    """Backing off mends a step that went too far, but must not hide bad rows or a bad start."""
    hopeless = ~jnp.isfinite(problem.measure(state, state.start))
    return state._replace(status=jnp.int32(RUNNING)).with_status(hopeless, Status.DIVERGED)

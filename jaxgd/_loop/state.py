"""What a run is: a problem that never changes, and a state that holds everything that does."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._data.rows import Batching, Rows
from jaxgd._methods.choice import Automatic
from jaxgd._methods.transformation import Method, reported
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Context, Loss, Objective
from jaxgd._trees import Leaves, Scalar, Tree, pytree, static
from jaxgd.stop import Test

MOST_STEPS = 2**31 - 1


class Status(enum.IntEnum):
    """How a run ended."""

    CONVERGED = 1
    """The parameters are a minimum of the loss on all the data, within any constraints."""
    STOPPED = 2
    """A rule or callback of yours ended the run."""
    BUDGET = 3
    """The budget is spent. This is normal for mini-batch runs."""
    STALLED = 4
    """jaxgd's own method can go no further, yet cannot show that the point is a minimum."""
    DIVERGED = 5
    """The run blew up or is not finite. The result holds the best point from before."""

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)


# A state's status while the run goes on. The negative ones pause the loop for a closer look.
RUNNING, MAYBE_CONVERGED, MAYBE_DIVERGED = 0, -1, -2


@dataclasses.dataclass(frozen=True)
class Settings:
    stochastic: bool  # the loss itself changes from step to step
    keyed: bool
    path: bool
    sign: int  # -1 when maximizing; the engine always minimizes
    resolutions: tuple[float, ...]  # machine epsilon of each leaf, as the loss receives it
    unroll: int = 1


@pytree
class HeldOut:
    objective: Objective | None  # None, with `rows`: the training loss is what is watched
    rows: Rows | None
    patience: Any


@pytree
class Problem:
    objective: Objective
    evaluation: Objective | None  # reported in place of `objective`, if given
    rows: Rows
    method: Method
    limits: Limits
    rule: Test | None
    tolerance: Any  # None: no verdict is wanted
    held_out: HeldOut | None
    batching: Batching = static()
    settings: Settings = static()

    @property
    def is_exact(self) -> bool:
        """Whether each step sees the very loss that is being minimized."""
        return self.batching.is_full and not self.settings.stochastic

    @property
    def has_own_method(self) -> bool:
        return isinstance(self.method, Automatic)

    def context(self, seed: jax.Array, step: jax.Array, model: Tree) -> Context:
        if not self.settings.keyed:
            return Context(None, step, model)
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return Context(jax.random.fold_in(key, step), step, model)

    def loss(self, state: "State", rows: Rows | None = None) -> Loss:
        context = self.context(state.seed, state.clock.step, state.model)
        return Loss(self.objective, self.rows if rows is None else rows, context)

    def landscape(self, like: Leaves) -> Landscape:
        """For a loss that takes no key, step or state, outside any run."""
        loss = Loss(self.objective, self.rows, Context(None, jnp.int32(0), None))
        return Landscape(loss, self.limits, like)

    def reported(self, state: "State") -> Leaves:
        return reported(state.params, state.optimizer, self.limits)

    def measure(self, state: "State", params: Leaves) -> jax.Array:
        """The loss that is reported: on all the data, with any penalty."""
        loss = Loss(self.evaluation or self.objective, self.rows, self.loss(state).context)
        value = loss.in_plain_chunks().outputs(params).value + self.limits.penalty(params)
        return value.astype(self.objective.outputs.value.dtype)

    def validate(self, state: "State", params: Leaves) -> jax.Array:
        held_out = self.held_out
        if held_out is None or held_out.objective is None or held_out.rows is None:
            return self.measure(state, params)
        value = Loss(held_out.objective, held_out.rows, self.loss(state).context).outputs(params)[0]
        return value.astype(self.objective.outputs.value.dtype)


class Clock(NamedTuple):
    step: Scalar
    epoch: Scalar
    batch: Scalar  # steps taken in this epoch


class Tally(NamedTuple):
    """Sums of (loss, aux) over the epoch so far, in two stages so that float32 suffices."""

    block: Tree
    epoch: Tree
    skipped: jax.Array  # batches whose loss was not finite
    first_loss: jax.Array


class Watch(NamedTuple):
    """What the epochs' losses have been doing. Counts are of consecutive epochs."""

    previous: jax.Array
    best: jax.Array
    best_params: Leaves
    best_model: Tree
    since_best: jax.Array
    rising: jax.Array
    level: jax.Array
    next_review: jax.Array


class Champion(NamedTuple):
    """The point with the lowest validation loss."""

    loss: jax.Array
    params: Leaves
    model: Tree
    waited: jax.Array


class State(NamedTuple):
    params: Leaves
    optimizer: Tree
    model: Tree
    clock: Clock
    status: Scalar
    tally: Tally
    watch: Watch
    rule_memory: Tree
    champion: Champion | None
    epoch_params: Leaves | None  # where this epoch began, if it has several steps
    recorded: jax.Array  # epochs in the history
    history: dict[str, Tree]
    seed: jax.Array
    start: Leaves
    cut: Any  # (rows, batch size): `clock.batch` means nothing under any other

    @property
    def is_long_without_gain(self) -> jax.Array:
        return self.watch.since_best >= 100 + self.clock.epoch // 4

    def with_status(self, condition: Any, status: int) -> "State":
        return self._replace(status=jnp.where(condition, jnp.int32(status), self.status))

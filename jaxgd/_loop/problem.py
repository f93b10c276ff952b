"""Everything about a run that stays the same from step to step."""

import dataclasses
from collections.abc import Callable

import jax

from jaxgd._backend import Array, Scalar, into, like_xla, namespace, to_host
from jaxgd._data.batching import Batching
from jaxgd._data.loader import Shapes
from jaxgd._data.placement import Placement
from jaxgd._data.rows import Resident, Rows
from jaxgd._loop.state import Point, State
from jaxgd._loop.validation import HeldOut, Measured
from jaxgd._methods.contract import Method
from jaxgd._objective import derivatives
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import NO_CONTEXT, Context, Loss, Objective
from jaxgd._staging.cache import Effort, compiled
from jaxgd._trees import Tree, pytree, static
from jaxgd.stop import Test


@dataclasses.dataclass(frozen=True)
class Settings:
    stochastic: bool  # the loss itself changes from step to step
    keyed: bool
    path: bool
    sign: int  # -1 when maximizing; the engine always minimizes
    resolutions: tuple[float, ...]  # machine epsilon of each leaf, as the loss receives it
    is_traced: bool  # the run is part of a program of the user's, and may be one of many
    on_host: bool  # NumPy keeps the books between segments
    algebra_on_host: bool  # and runs the verdict, and any method that can
    reads_loader: bool = False  # which only the host can, so it also closes each epoch
    loader_placement: Placement | None = None  # on a mesh, where the host then puts the state back
    is_large: bool = False  # copies of the parameters count, so the loop keeps few
    effort: Effort = Effort.USUAL  # in compiling the loop
    unroll: int = 1


@pytree
class Problem:
    on_batches: Objective
    on_all_rows: Objective  # in chunks, or batch by batch if a mini-batch loss may couple its rows
    evaluation: Objective | None  # reported in place of that, if given
    rows: Rows
    method: Method
    limits: Limits
    rule: Test | None
    tolerance: Scalar | None  # None: no verdict is wanted
    held_out: HeldOut | None
    batching: Batching = static()
    settings: Settings = static()
    # For a loader: `on_batches` and `method`, as traced for one shape of batch.
    for_batch: Callable[[Shapes], tuple[Objective, Method]] | None = static(default=None)

    @property
    def is_exact(self) -> bool:
        """Whether each step sees the very loss that is being minimized."""
        return self.batching.is_full and not self.settings.stochastic

    @property
    def rules_read_the_step(self) -> bool:
        """Whether a step's own loss and gradient are those of a point that could be reported."""
        return self.is_exact and not self.method.traits.lags

    @property
    def steps_on_host(self) -> bool:
        return self.settings.algebra_on_host and self.method.traits.steps_on_host

    @property
    def keeps_epoch_start(self) -> bool:
        """A large model spares that copy, unless the path or a rule may need it."""
        is_needed = not self.settings.is_large or self.settings.path or self.rule is not None
        return is_needed and not self.batching.is_full

    def for_steps(self, shapes: Shapes | None = None) -> "Problem":
        """What steps need, without any loader: on batches of these shapes, or on its own rows."""
        problem = dataclasses.replace(self, evaluation=None, rule=None, held_out=None)
        if shapes is None or self.for_batch is None:
            return problem
        objective, method = self.for_batch(shapes)
        return dataclasses.replace(
            problem,
            on_batches=objective,
            on_all_rows=objective,
            rows=Resident([]),
            method=method,
            for_batch=None,
        )

    def fetch[T](self, tree: T) -> T:
        return to_host(tree) if self.settings.on_host else tree

    def apply[T](self, function: Callable[..., T], *args: Tree) -> T:
        """`function(self, *args)`, with NumPy where that is allowed and otherwise compiled."""
        if not self.settings.on_host:
            return compiled(function)(self, *args)
        with like_xla():
            return function(self, *to_host(args))

    def context(self, seed: Array, step: Scalar, model: Tree) -> Context:
        key = _key_of_step(seed, step) if self.settings.keyed else None
        return Context(key, step, model)

    def context_of(self, state: State) -> Context:
        if not self.settings.stochastic:
            return NO_CONTEXT
        return self.context(state.origin.seed, state.clock.step, state.model)

    def loss(self, state: State) -> Loss:
        """On all the rows."""
        return Loss(self.on_all_rows, self.rows, self.context_of(state))

    def point(self, state: State) -> Point:
        return Point(self.method.point(state.method, state.params, self.limits), state.model)

    def measure(self, state: State, point: Point, objective: Objective | None = None) -> Scalar:
        """The loss that is reported, unless another is named: on all the data, with any penalty."""
        return self._on_training_rows(state, point, objective).loss

    def validate(self, state: State, point: Point) -> Measured:
        held_out = self.held_out
        if held_out is None or held_out.objective is None or held_out.rows is None:
            return self._on_training_rows(state, point, None)
        return self._measured(held_out.objective, held_out.rows, state, point)

    def expect_to_measure(self, state: State) -> None:
        """Compiles the final loss while the loop is being compiled."""
        if self.settings.on_host and not self.steps_on_host:
            state = to_host(state._replace(history={}, method=None))
            loss = Loss(self.evaluation or self.on_all_rows, self.rows, self.context_of(state))
            derivatives.value_program(loss, state.params).compile_ahead(state.params)

    def _on_training_rows(
        self, state: State, point: Point, objective: Objective | None
    ) -> Measured:
        objective = objective or self.evaluation or self.on_all_rows
        value, metrics = self._measured(objective, self.rows, state, point)
        return Measured((value + self.limits.penalty(point.params)).astype(value.dtype), metrics)

    def _measured(self, objective: Objective, rows: Rows, state: State, point: Point) -> Measured:
        context = self.context_of(state)._replace(state=point.model)
        loss = Loss(objective, rows, context)
        outputs = derivatives.value_program(loss, point.params)(point.params)
        # Without `evaluate`, any further outputs are the loss's own `aux`.
        metrics = {} if self.evaluation is None else outputs.aux or {}
        measured = into(namespace(point), Measured(outputs.value, metrics))
        return jax.tree.map(lambda leaf: leaf.astype(self.on_all_rows.dtype), measured)


@compiled
def _key_of_step(seed: Scalar, step: Scalar) -> jax.Array:
    return jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), step)

"""Assembles the checked arguments of a call into a problem and its start."""

import contextlib
import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import stop
from jaxgd._engine.begin import Start
from jaxgd._engine.state import MOST_STEPS, HeldOut, Problem, Settings
from jaxgd._inputs import checks, plan
from jaxgd._inputs.constraints import build_limits
from jaxgd._inputs.objective import LossTracer
from jaxgd._inputs.optimizer import checked_optimizer, checked_rate, traced_method
from jaxgd._inputs.params import split_params
from jaxgd._inputs.placement import Placement, default_platform, requested_placement
from jaxgd._inputs.source import Source, open_source
from jaxgd._options import Constraints, Extras, Validation, per_example
from jaxgd._parts.adaptive import Adaptive
from jaxgd._parts.automatic import Automatic
from jaxgd._parts.layout import Layout
from jaxgd._parts.objective import Context, Loss, Objective
from jaxgd._parts.rows import Batching, Chunking, Resident
from jaxgd._parts.step import Method
from jaxgd._trees import Tree, is_traced, shapes_of

DEFAULT_STEPS, DEFAULT_EPOCHS = 10_000, 10


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of `minimize` that define the problem."""

    loss: Any
    params: Tree
    data: Any = None
    batch_size: Any = None
    learning_rate: Any = None
    optimizer: Any = None
    epochs: Any = None
    max_steps: Any = None
    stop: Any = None
    grad: Any = None
    shuffle: Any = True
    drop_last: Any = False
    seed: Any = 0
    extras: Any = None
    constraints: Any = None
    validation: Any = None
    path: Any = False
    device: Any = None
    sign: int = 1


class Budget(NamedTuple):
    epochs: int | None
    steps: int | None
    is_default: bool

    def end(self, per_epoch: int, step: Any = 0, batch: Any = 0) -> Any:
        """The step at which it runs out, counting from `batch` steps into an epoch."""
        by_epochs = MOST_STEPS if self.epochs is None else min(self.epochs * per_epoch, MOST_STEPS)
        xp: Any = jnp if is_traced((step, batch)) else np
        allowed = xp.minimum(
            by_epochs - batch, MOST_STEPS if self.steps is None else min(self.steps, MOST_STEPS)
        )
        return (step + xp.clip(allowed, 0, MOST_STEPS - step)).astype(np.int32)


class Prepared(NamedTuple):
    problem: Problem
    start: Start
    budget: Budget
    layout: Layout
    placement: Placement
    sources: list[Source]  # the training data first


def prepare(call: Call) -> Prepared:
    extras = _checked_extras(call)
    constraints = checks.of_type("constraints", call.constraints, Constraints, Constraints())
    layout, params = split_params(call.params, constraints)
    limits = build_limits(constraints, call.params, layout, params)
    rule, seed = _checked_rule(call.stop), checks.seed_bits(call.seed)
    epochs = checks.whole_number("epochs", call.epochs, 0)
    max_steps = checks.whole_number("max_steps", call.max_steps, 0)
    source = open_source(call.data, call.loss, "data", extras.weights, epochs, max_steps)
    batching = _batching(call, source)
    budget = _budget(epochs, max_steps, batching, source)
    rate = checked_rate(call.learning_rate, batching.steps)
    optimizer = checked_optimizer(call.optimizer, rate)

    stochastic = extras.key or extras.step or extras.state is not None
    exact = batching.is_full and not stochastic
    model = jax.tree.map(
        lambda leaf: leaf if hasattr(leaf, "dtype") else jnp.asarray(leaf), extras.state
    )
    key = jax.eval_shape(_a_key) if extras.key else None
    context = shapes_of(Context(key, np.int32(0), model))
    tracer = LossTracer(
        "loss",
        call.loss,
        call.grad,
        extras,
        model is not None,
        layout,
        params,
        source.dataset,
        context,
        call.sign,
    )
    chosen = requested_placement(call.device, (params, source.dataset.leaves, model))
    platform = chosen.platform if chosen else default_platform()

    with _precision(platform, exact):
        cost = tracer.row_cost(_first_size(batching, extras, source))
        step_flops = cost.flops * batching.size + sum(leaf.size for leaf in params)
        placement = chosen or _own_placement(platform, step_flops, (params, rate), source)
        builder = _ObjectiveBuilder(cost, batching, placement, extras)
        objective = builder.build(tracer, source, {batching.size, batching.last_size})
        evaluator = _evaluator(tracer)
        evaluation = None if evaluator is tracer else builder.build(evaluator, source)
        held_out, sources = _held_out(call, evaluator, builder)

        method: Method = Automatic() if exact else Adaptive()
        if optimizer is not None or rate is not None:
            sizes = sorted({batching.size, batching.last_size})
            rows = source.rows(placement, True) if batching.is_full and source.is_streamed else None
            losses = [
                Loss(objective, rows or Resident(source.dataset.shapes(n), placement.mesh), context)
                for n in sizes
            ]
            method = traced_method(optimizer, rate, layout, params, losses, limits)
    _refuse_unworkable(constraints, optimizer, rate)

    total_steps = int(budget.end(batching.steps))
    block = plan.block_length(
        batching.steps, batching.size, cost.data_bytes, placement.platform, source.is_streamed
    )
    settings = Settings(
        stochastic=stochastic,
        keyed=extras.key,
        path=checks.flag("path", call.path),
        sign=call.sign,
        resolutions=tuple(float(jnp.finfo(slot.dtype).eps) for slot in layout.trained),
        unroll=1
        if isinstance(method, Automatic)
        else plan.unrolling(placement.platform, total_steps, step_flops),
    )
    objective, evaluation, method, limits, params, model = placement.put(
        (objective, evaluation, method, limits, params, model)
    )
    problem = Problem(
        objective=objective,
        evaluation=evaluation,
        rows=source.rows(placement, split=batching.is_full),
        method=method,
        limits=limits,
        rule=rule.test,
        tolerance=None if stochastic else rule.tolerance,
        held_out=held_out,
        batching=dataclasses.replace(batching, block=block),
        settings=settings,
    )
    start = Start(params, model, placement.put(seed), None)
    return Prepared(problem, start, budget, layout, placement, [source, *sources])


def _a_key() -> jax.Array:
    return jax.random.key(0, impl="threefry2x32")


def _checked_extras(call: Call) -> Extras:
    extras = checks.of_type("extras", call.extras, Extras, Extras())
    checks.function("loss", call.loss)
    for name, value in (("grad", call.grad), ("evaluate", extras.evaluate)):
        if value is not None:
            checks.function(name, value)
    if not isinstance(extras.args, tuple):
        raise TypeError(f"args must be a tuple, such as (value,), but is {extras.args!r:.80}.")
    if call.grad is not None and extras.weights is not None:
        raise ValueError("grad would not see the weights. Put them in data and use them in both.")
    if extras.state is not None and (isinstance(call.loss, per_example) or extras.chunk_size):
        raise ValueError(
            "Model state belongs to a whole batch, so it cannot be used with per_example or"
            " chunk_size. Write the loss for a batch."
        )
    flags = {name: checks.flag(name, getattr(extras, name)) for name in ("aux", "key", "step")}
    chunk_size = checks.whole_number("chunk_size", extras.chunk_size)
    return dataclasses.replace(extras, chunk_size=chunk_size, **flags)


def _checked_rule(rule: Any) -> stop.Rule:
    rules = [] if rule is None else rule if isinstance(rule, list | tuple) else [rule]
    if not all(isinstance(item, stop.Rule) for item in rules):
        raise TypeError(f"stop must be None or rules from jaxgd.stop, but is {rule!r}.")
    return functools.reduce(operator.or_, rules, stop.Rule())


def _batching(call: Call, source: Source) -> Batching:
    size, rows = checks.whole_number("batch_size", call.batch_size), source.dataset.rows
    shuffle, drop_last = (
        checks.flag("shuffle", call.shuffle),
        checks.flag("drop_last", call.drop_last),
    )
    if size is not None and not source.dataset.leaves:
        raise ValueError(f"batch_size is {size}, but there is no data to take batches from.")
    if source.loader is not None:
        if size not in (None, source.loader.batch_size):
            raise ValueError(
                f"batch_size is {size}, but data yields batches of {source.loader.batch_size}."
            )
        size, shuffle = source.loader.batch_size, False
    return Batching(rows, min(size or rows, rows), shuffle, drop_last)


def _budget(
    epochs: int | None, max_steps: int | None, batching: Batching, source: Source
) -> Budget:
    if source.loader is not None and source.loader.one_shot:
        return Budget(1 if epochs is None else epochs, max_steps, False)
    if epochs is None and max_steps is None:
        return Budget(max(DEFAULT_EPOCHS, -(-DEFAULT_STEPS // batching.steps)), None, True)
    return Budget(epochs, max_steps, False)


def _first_size(batching: Batching, extras: Extras, source: Source) -> int:
    return min(batching.size, extras.chunk_size or batching.size)


def _precision(platform: str, exact: bool) -> contextlib.AbstractContextManager[Any]:
    """A GPU's default float32 product keeps three digits, too few to find a minimum with."""
    if platform != "cpu" and exact and jax.config.jax_default_matmul_precision is None:
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def _own_placement(platform: str, step_flops: float, inputs: Tree, source: Source) -> Placement:
    movable = not is_traced(inputs) and not any(
        isinstance(x, jax.Array) for x in source.dataset.leaves
    )
    unset = jax.config.jax_default_device is None and "cpu" in (jax.config.jax_platforms or "cpu")
    if platform != "cpu" and movable and unset and plan.belongs_on_host(step_flops):
        return Placement("cpu", jax.local_devices(backend="cpu")[0])
    return Placement(platform)


@dataclasses.dataclass
class _ObjectiveBuilder:
    cost: plan.RowCost
    batching: Batching
    placement: Placement
    extras: Extras

    def build(self, tracer: LossTracer, source: Source, steps: Any = ()) -> Objective:
        """For all of `source`'s rows, and for batches of the sizes in `steps`."""
        rows = source.dataset.rows
        return tracer.objective(
            {rows, *steps}, self._chunking(tracer, source, max(steps, default=0))
        )

    def _chunking(self, tracer: LossTracer, source: Source, step_rows: int) -> Chunking:
        if self.extras.chunk_size is not None:
            return Chunking(self.extras.chunk_size)
        if source.is_streamed:
            whole = step_rows == source.dataset.rows and source.loader is None
            if whole and not tracer.per_example:
                raise ValueError(
                    "A full batch of data on disk is read in chunks, which needs independent rows."
                    " Use @jaxgd.per_example or Extras(chunk_size=...), give a batch_size, or load"
                    " the data with np.array(...)."
                )
            return Chunking(plan.streamed_chunk(1 if whole else step_rows, self.cost))
        if not tracer.per_example or self.placement.mesh is not None or not source.dataset.leaves:
            return Chunking()
        chunking = plan.chunking(source.dataset.rows, self.cost, self.placement.platform)
        # Chunks issued together are slow to compile, which one last pass does not repay.
        return chunking if self.batching.is_full else chunking.merged()


def _evaluator(tracer: LossTracer) -> LossTracer:
    if tracer.extras.evaluate is None:
        return tracer
    extras = Extras(args=tracer.extras.args)
    return dataclasses.replace(
        tracer,
        name="evaluate",
        loss=tracer.extras.evaluate,
        grad=None,
        extras=extras,
        returns_state=False,
    )


def _held_out(
    call: Call, evaluator: LossTracer, builder: _ObjectiveBuilder
) -> tuple[HeldOut | None, list[Source]]:
    if (validation := checks.of_type("validation", call.validation, Validation)) is None:
        return None, []
    patience = np.int32(
        min(checks.whole_number("patience", validation.patience) or MOST_STEPS, MOST_STEPS)
    )
    if validation.data is None:
        return HeldOut(None, None, patience), []
    source = open_source(validation.data, call.loss, "validation data")
    expected = [s.shape for s in evaluator.dataset.shapes(None)][
        : -1 if evaluator.dataset.weighted else None
    ]
    if (found := [s.shape for s in source.dataset.shapes(None)]) != expected:
        raise ValueError(
            f"Rows of the validation data have shapes {found}, but those of data {expected}."
        )
    objective = builder.build(
        dataclasses.replace(evaluator, dataset=source.dataset, grad=None), source
    )
    placement = builder.placement
    return HeldOut(placement.put(objective), source.rows(placement, split=True), patience), [source]


def _refuse_unworkable(constraints: Constraints, optimizer: Any, rate: Any) -> None:
    if constraints.prox is not None and (optimizer is not None or rate is None):
        raise ValueError(
            "prox is exact only for plain gradient descent: give learning_rate and no optimizer."
            " Constraints(l1=...) works with any method."
        )
    if constraints.project is not None and optimizer is None and rate is None:
        raise ValueError(
            "jaxgd's own methods cannot follow project. Give a learning_rate or an optimizer, or"
            " state the limits as lower and upper."
        )

"""The user's loss on a set of rows: its value, its gradient, and whatever else it returns."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Scalar
from jaxgd._data.chunking import Chunking, average
from jaxgd._data.rows import Rows
from jaxgd._loss_forms import half_mean_square
from jaxgd._objective.jacobians import gradient_of
from jaxgd._staging.analysis import Profile, profile
from jaxgd._staging.cholesky import with_blocked_cholesky
from jaxgd._staging.cpu_rewrites import rewritten_for_cpu
from jaxgd._staging.traced import Traced
from jaxgd._trees import Leaves, Tree, pytree, static, total

ONE_ROW = 0  # stands for the row count of a loss traced for one row, without the row axis


class Context(NamedTuple):
    """What a loss may take besides parameters and rows."""

    key: jax.Array | None
    step: Scalar
    state: Tree


NO_CONTEXT = Context(None, np.int32(0), None)


class Outputs(NamedTuple):
    value: jax.Array
    state: Tree
    aux: Tree


@pytree
class Objective:
    """The loss, and any hand-derived gradient, traced for each row count they will meet."""

    losses: dict[int, Traced]
    gradients: dict[int, Traced]
    weighted: bool = static()  # if so the last data leaf holds weights, scaled to a mean of one
    chunking: Chunking = static()
    platform: str = static()
    least_squares: bool = static()  # if so a value has a last axis, of residuals

    @property
    def per_example(self) -> bool:
        return ONE_ROW in self.losses

    def has_value_per_row(self, rows: int) -> bool:
        return self.per_example or len(self.losses[rows].outputs.value.shape) > self.least_squares

    @property
    def dtype(self) -> np.dtype:
        return next(iter(self.losses.values())).outputs.value.dtype

    @functools.cached_property
    def outputs(self) -> Outputs:
        outputs = next(iter(self.losses.values())).outputs
        return outputs._replace(value=jax.ShapeDtypeStruct((), outputs.value.dtype))

    @functools.cached_property
    def _profiles(self) -> list[Profile]:
        return [profile(t.program) for t in (*self.losses.values(), *self.gradients.values())]

    @property
    def has_callback(self) -> bool:
        return any(found.has_callback for found in self._profiles)

    @property
    def has_custom_vjp(self) -> bool:
        return any(found.has_custom_vjp for found in self._profiles)

    @property
    def has_while(self) -> bool:
        return any(found.has_while for found in self._profiles)

    @property
    def is_forward_only(self) -> bool:
        """Whether a gradient is likely to take a pass for each parameter."""
        return any(found.has_bare_while for found in self._profiles) and not self.has_custom_vjp

    @property
    def has_matrix_product(self) -> bool:
        return any(found.has_matrix_product for found in self._profiles)

    @property
    def is_twice_differentiable(self) -> bool:
        """Whether autodiff can differentiate the gradient that a step uses."""
        return not (self.has_callback or self.has_custom_vjp)

    @property
    def hides_its_gradient(self) -> bool:
        """Whether autodiff would fail on the loss, or might miss a part of its slope."""
        return any(p.has_while or p.has_callback or p.has_stop_gradient for p in self._profiles)

    def widest(self, rows: int) -> int:
        """Elements in the largest intermediate value, in a pass over `rows` rows."""
        widest = max(profile(traced.program).widest for traced in self.losses.values())
        at_once = min(rows, (self.chunking.size or rows) * self.chunking.together)
        return widest * at_once if self.per_example else widest

    def in_loop(self, compute: Callable[[], Tree]) -> Tree:
        """`compute()`, which evaluates the loss or its derivatives, as a loop runs it fastest."""
        if self.platform == "cpu" and any(found.has_slow_cpu_kernel for found in self._profiles):
            return rewritten_for_cpu(compute)
        return compute()

    def mean(self, params: Leaves, batch: Leaves, context: Context) -> Outputs:
        return self.mean_of(_at(params), batch, context, None)[0]

    def residuals(self, params: Leaves, batch: Leaves, context: Context) -> jax.Array:
        """Of a least-squares loss, with their weights: the loss is half their mean square."""
        residuals = self._on_each_row(_at(params), batch, context, None)[0].value
        if not self.weighted:
            return residuals
        return residuals * jnp.sqrt(batch[-1]).astype(residuals.dtype)[:, None]

    def terms(self, params: Leaves, batch: Leaves, context: Context) -> jax.Array:
        """The values whose mean is the loss: one for each row, or else for each residual."""
        values = self._on_each_row(_at(params), batch, context, None)[0].value
        if self.least_squares:
            values = half_mean_square(values if values.ndim > 1 else values[:, None])
        return values * batch[-1].astype(values.dtype) if self.weighted else values

    def mean_of(
        self, call: Callable[..., Tree], batch: Leaves, context: Context, more: Tree
    ) -> tuple[Outputs, Tree, Tree]:
        """`call(traced, data, context, more)` gives the loss's outputs and two things more.

        For a `per_example` loss, `more` and the first of those have an axis of rows.
        """
        (values, state, aux), *rest = self._on_each_row(call, batch, context, more)
        if self.least_squares:
            values = half_mean_square(values)
        if self.weighted:
            values = values * batch[-1].astype(values.dtype)
        return Outputs(values.mean(), state, aux), rest[0], rest[1]

    def _on_each_row(
        self, call: Callable[..., Tree], batch: Leaves, context: Context, more: Tree
    ) -> tuple[Outputs, Tree, Tree]:
        data = batch[:-1] if self.weighted else batch
        if self.platform == "cpu" and any(found.has_large_cholesky for found in self._profiles):
            call = _by_panels(call)
        if self.per_example:
            key = None if context.key is None else jax.random.split(context.key, _count(batch))
            one_row = functools.partial(call, self.losses[ONE_ROW])
            each_row = jax.vmap(one_row, (0, Context(0, None, None), 0), (0, 0, None))  # type: ignore[arg-type]
            outputs, first, second = each_row(data, context._replace(key=key), more)
            aux = jax.tree.map(lambda leaf: leaf.mean(0), outputs.aux)
            return outputs._replace(aux=aux), first, second
        return call(self.losses[_count(batch)], data, context, more)

    def mean_and_gradient(
        self, params: Leaves, batch: Leaves, context: Context
    ) -> tuple[Outputs, Leaves]:
        """The gradient is conjugated where complex, so that minus it is always downhill."""
        if self.gradients:
            outputs = self.mean(params, batch, context)
            gradient = self.gradients[_count(batch)](params, batch, context)
        else:
            value_first = lambda params: ((out := self.mean(params, batch, context)).value, out)
            gradient, outputs = gradient_of(value_first, params, self.has_while)
        return outputs, [jnp.conj(leaf) for leaf in gradient]


def _at(params: Leaves) -> Callable[..., Tree]:
    return lambda traced, data, context, _: (traced(params, data, context), None, None)


def _by_panels(call: Callable[..., Tree]) -> Callable[..., Tree]:
    return lambda *args: with_blocked_cholesky(lambda: call(*args))


def _count(batch: Leaves) -> int:
    return batch[0].shape[0] if batch else 1


@pytree
class Loss:
    """An objective on particular rows: a function of the parameters alone."""

    objective: Objective
    rows: Rows
    context: Context

    @property
    def flops(self) -> float:
        """An estimate of the operations in one value; infinite if nothing bounds them."""
        if self.objective.has_while:
            return math.inf
        rows, traced = max(self.objective.losses.items(), key=lambda item: item[0])
        return profile(traced.program).flops * self.rows.count / (rows or 1)

    def outputs(self, params: Leaves) -> Outputs:
        """Without the model state, which only a step changes."""
        mean = lambda *batch: self.objective.mean(params, *batch)._replace(state=None)
        return self._average(mean, self.objective.chunking)

    def outputs_and_gradient(self, params: Leaves) -> tuple[Outputs, Leaves]:
        def on_chunk(chunk: Leaves, context: Context) -> tuple[Outputs, Leaves]:
            outputs, gradient = self.objective.mean_and_gradient(params, chunk, context)
            whole = _count(chunk) == self.rows.count
            return outputs if whole else outputs._replace(state=None), gradient

        return self.average(on_chunk)

    def average(self, function: Callable[[Leaves, Context], Tree]) -> Tree:
        """Of a function that may return something as large as the parameters."""
        return self._average(function, self.objective.chunking.for_gradients())

    def _average(self, function: Callable[[Leaves, Context], Tree], chunking: Chunking) -> Tree:
        def on_chunk(chunk: Leaves, start: Any) -> Tree:
            key = self.context.key
            if key is not None and _count(chunk) < self.rows.count:
                key = jax.random.fold_in(key, start)
            return self.objective.in_loop(lambda: function(chunk, self.context._replace(key=key)))

        return average(on_chunk, self.rows, chunking)

    def as_function(self) -> Callable[[Leaves], jax.Array]:
        """For optimizers that differentiate the loss themselves: keeps `grad=` and the chunks."""
        value = jax.custom_jvp(lambda params: self.outputs(params).value)

        @value.defjvp
        def slope(primals: tuple[Leaves], tangents: tuple[Leaves]) -> tuple[jax.Array, jax.Array]:
            outputs, gradient = self.outputs_and_gradient(*primals)
            rise = total([jnp.real(jnp.conj(g) * t) for g, t in zip(gradient, *tangents)])
            return outputs.value, rise.astype(outputs.value.dtype)

        return value

    def on(self, rows: Rows) -> "Loss":
        return dataclasses.replace(self, rows=rows)

    def with_objective(self, **changes: Any) -> "Loss":
        return dataclasses.replace(self, objective=dataclasses.replace(self.objective, **changes))

    def in_plain_chunks(self) -> "Loss":
        """One large chunk for each group of small ones: nearly as fast, far quicker to compile."""
        # A hand-derived gradient was traced for the sizes as they are.
        if self.objective.gradients or self.objective.chunking.together == 1:
            return self
        return self.with_objective(chunking=self.objective.chunking.merged(self.rows.count))

    def with_trusted_gradient(self) -> "Loss":
        """Autodiff in place of a hand-derived gradient, wherever it can see through the loss."""
        if not self.objective.gradients:
            return self
        plain = self.with_objective(gradients={})
        return self if plain.objective.hides_its_gradient else plain

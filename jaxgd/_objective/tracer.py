"""Traces the user's loss and checks what it returns."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd._checks import explaining_trace_errors
from jaxgd._data.chunking import Chunking
from jaxgd._data.dataset import Dataset
from jaxgd._data.integers import refuse_rounded_integers
from jaxgd._data.plan import RowCost
from jaxgd._data.ragged import with_traced_storage
from jaxgd._loss_forms import as_real_rows, form_of, half_mean_square
from jaxgd._objective.layout import Layout
from jaxgd._objective.loss import ONE_ROW, Context, Objective, Outputs
from jaxgd._objective.metrics import ObjectiveWithMetrics, checked_metrics
from jaxgd._options import Extras
from jaxgd._staging.analysis import crosses_rows, profile
from jaxgd._staging.derivatives import Derivative
from jaxgd._staging.independence import has_independent_rows
from jaxgd._staging.meshes import trace_on_mesh
from jaxgd._staging.traced import FORMULA_CONSTANTS, Traced
from jaxgd._trees import Leaves, Tree, alike, cast_like, shapes_of
from jaxgd._warnings import outside_level


@dataclasses.dataclass
class LossTracer:
    """Traces one of the user's losses on one data set, at most once for each row count."""

    name: str
    loss: Callable[..., Any]
    grad: Callable[..., Any] | None
    extras: Extras
    layout: Layout
    params: Leaves
    dataset: Dataset
    context: Context
    sign: int
    may_give_metrics: bool = False
    _traces: dict[int, Traced] = dataclasses.field(default_factory=dict, init=False)
    _gradients: dict[int, Traced] = dataclasses.field(default_factory=dict, init=False)
    _others: dict[tuple[Any, ...], "LossTracer"] = dataclasses.field(
        default_factory=dict, init=False
    )
    _warned: bool = dataclasses.field(default=False, init=False)

    @property
    def per_example(self) -> bool:
        return form_of(self.loss).is_per_example

    @property
    def least_squares(self) -> bool:
        """Whether the traces give residuals. Those say nothing of a maximum."""
        return form_of(self.loss).is_least_squares and self.sign > 0

    def objective(self, sizes: Iterable[int], chunking: Chunking, platform: str) -> Objective:
        """For use on any of `sizes` rows."""
        sizes = sorted({part for size in sizes for part in chunking.sizes(size)})
        losses = {size: self._loss_on(size) for size in ([ONE_ROW] if self.per_example else sizes)}
        gradients = {size: self._gradient_on(size) for size in sizes if self.grad is not None}
        has_metrics = self.may_give_metrics and any(loss.outputs.aux for loss in losses.values())
        kind, weighted = ObjectiveWithMetrics if has_metrics else Objective, self.dataset.weighted
        return kind(losses, gradients, weighted, chunking, platform, self.least_squares)

    def on_rows_like(self, leaves: Leaves) -> "LossTracer":
        """For data of the same structure, whose rows may have other shapes."""
        dataset = dataclasses.replace(self.dataset, leaves=leaves)
        if (row := dataset.shapes(None)) == self.dataset.shapes(None):
            return self
        return self._others.setdefault(tuple(row), dataclasses.replace(self, dataset=dataset))

    def check_batch(self, leaves: Leaves, chunking: Chunking) -> None:
        """For a loader, whose dataset has only shapes."""
        rows = ONE_ROW if self.per_example else max(chunking.sizes(len(leaves[0])))
        like = self.on_rows_like(leaves)
        batch = dataclasses.replace(self.dataset, leaves=leaves, rows=len(leaves[0]))
        refuse_rounded_integers(batch, like._loss_on(rows), like._inputs(rows))

    def can_be_cut(self, rows: int, chunking: Chunking) -> bool:
        """Whether the rows are independent: by the user's word, or as the traces prove."""
        if self.per_example:
            return True
        whole, sizes = self._loss_on(rows), chunking.sizes(rows)
        value, *others = jax.tree.leaves(whole.outputs)
        if others or value.shape[:-1] != (rows,) or self.grad or self.context.key is not None:
            return False
        try:
            parts = {size: self._loss_on(size) for size in sizes}
        except Exception:  # it need not accept fewer rows, as when it captures a column
            return False
        return all(has_independent_rows(whole, parts[size], (rows, size)) for size in sizes)

    def row_cost(self, rows: int) -> RowCost:
        rows = ONE_ROW if self.per_example else rows
        cost = profile(self._loss_on(rows).program)
        working, flops = 4 * cost.widest / (rows or 1), cost.flops / (rows or 1)
        return RowCost(self.dataset.row_bytes, working, flops, sum(x.size for x in self.params))

    def _loss_on(self, rows: int) -> Traced:
        if rows not in self._traces:
            self._traces[rows] = traced = self._trace(self._outputs, self.name, rows)
            refuse_rounded_integers(self.dataset, traced, self._inputs(rows))
            later = len(jax.tree.leaves(self._inputs(rows)[1:]))
            if (
                rows > 1
                and not self._warned
                and crosses_rows(traced.program, rows, len(self.params), later)
            ):
                self._warned = True
                mistake = (
                    f"{self.name} combines shapes ({rows},) and ({rows}, 1) into ({rows}, {rows}),"
                    " which compares every prediction with every target. Flatten the column with"
                    " .ravel()."
                )
                if traced.outputs.value.shape == (rows, rows):  # those are its residuals
                    raise ValueError(mistake)
                warnings.warn(mistake, stacklevel=outside_level())
        return self._traces[rows]

    def _gradient_on(self, rows: int) -> Traced:
        if rows not in self._gradients:
            self._gradients[rows] = self._trace(self._gradient, "grad", rows)
        return self._gradients[rows]

    def _inputs(self, rows: int) -> tuple[Leaves, Leaves, Context]:
        batch = self.dataset.shapes(None if rows == ONE_ROW else rows)
        return self.params, batch[:-1] if self.dataset.weighted else batch, self.context

    def _trace(self, function: Callable[..., Tree], name: str, rows: int) -> Traced:
        with explaining_trace_errors(name):
            kind = Derivative.JVP if name == "grad" else Derivative.GRAD
            inputs = self._inputs(rows)
            given = self.params, self.dataset.leaves[: len(inputs[1])]
            return trace_on_mesh(function, given, *inputs, keep=FORMULA_CONSTANTS, derivative=kind)

    def _call(self, function: Any, params: Leaves, batch: Leaves, context: Context) -> Any:
        asked = {
            "key": self.extras.key,
            "step": self.extras.step,
            "state": context.state is not None,
        }
        keywords = {name: getattr(context, name) for name in asked if asked[name]}
        layout = dataclasses.replace(self.layout, held=list(map(jnp.asarray, self.layout.held)))
        arguments = with_traced_storage(jax.tree.unflatten(self.dataset.structure, batch))
        return function(layout.restore(params), *arguments, *self.extras.args, **keywords)

    def _outputs(self, params: Leaves, batch: Leaves, context: Context) -> Outputs:
        form = form_of(self.loss)
        returned = self._call(form.function, params, batch, context)
        returns_state = self.extras.state is not None
        expected = ["value"] + ["state"] * returns_state + ["aux"] * self.extras.aux
        returned = returned if isinstance(returned, tuple) else (returned,)
        if self.may_give_metrics and len(returned) > 1:
            expected.append("metrics")
        if len(returned) != len(expected):
            remedy = (
                "Put all the metrics in one dictionary."
                if self.may_give_metrics
                else "Declare further outputs with extras=jaxgd.Extras(aux=True) or state=."
            )
            raise TypeError(
                f"{self.name} must return ({', '.join(expected)}), but returned {len(returned)}"
                f" things. {remedy}"
                + (" Return several residuals as a list." if form.is_least_squares else "")
            )
        parts = dict(zip(expected, returned))
        rows = len(batch[0]) if batch and not self.per_example else None
        check = self._checked_residuals if form.is_least_squares else self._checked
        value = check(parts["value"], rows)
        as_float = lambda leaf: jnp.asarray(leaf, value.dtype)
        aux = jax.tree.map(as_float, parts.get("aux"))
        if "metrics" in parts:
            aux = checked_metrics(parts["metrics"], rows, value.dtype)
        state = _matching_state(parts["state"], context.state) if returns_state else None
        return Outputs(value if self.sign > 0 else -value, state, aux)

    def _checked_residuals(self, residuals: Any, rows: int | None) -> jax.Array:
        leaves = jax.tree.leaves(residuals)
        is_number = lambda leaf: isinstance(leaf, float | int | complex) or hasattr(leaf, "dtype")
        if not all(map(is_number, leaves)) or not sum(map(jnp.size, leaves)):
            raise TypeError(f"{self.name} must return residuals, but returned {residuals!r:.80}.")
        if not any(jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) for leaf in leaves):
            raise TypeError(f"{self.name} returns integers, which have no gradient. Return floats.")
        by_rows = all(jnp.shape(leaf)[:1] == (rows,) for leaf in leaves)
        if self.dataset.weighted and not (by_rows or self.per_example):
            raise ValueError(
                f"With weights, the residuals must have the {rows} rows on their first axis, but"
                f" have shapes {list(map(jnp.shape, leaves))}."
            )
        joined = as_real_rows(residuals, (rows,) if rows and by_rows else ())
        return joined if self.least_squares else half_mean_square(joined)

    def _checked(self, value: Any, rows: int | None) -> jax.Array:
        if not isinstance(value, float | int) and not hasattr(value, "dtype"):
            raise TypeError(f"{self.name} must return a number, but returned {value!r:.80}.")
        shape = jnp.shape(value)
        if jnp.iscomplexobj(value):
            raise TypeError(f"{self.name} must be real, but is complex. Return abs(...) ** 2, say.")
        if not isinstance(value, int) and not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            raise TypeError(
                f"{self.name} returns {value.dtype}, which has no gradient. Return floats."
            )
        if rows is not None and shape in ((rows,), (rows, 1)):
            shape = (rows,)
        elif math.prod(shape) != 1:
            allowed = "a scalar" if rows is None else f"a scalar or one value per row, ({rows},)"
            crossed = shape == (rows, rows)
            remedy = (
                f"Shapes ({rows},) and ({rows}, 1) broadcast to that: use .ravel()."
                if crossed
                else "Sum or average it."
            )
            raise ValueError(
                f"{self.name} must return {allowed}, but returned shape {shape}. {remedy}"
            )
        elif self.dataset.weighted and not self.per_example:
            raise ValueError(
                f"With weights, {self.name} must return one value per row, not a scalar."
            )
        else:
            shape = ()
        precision = jnp.promote_types(jnp.result_type(value), jnp.float32)
        return jnp.asarray(value, precision).reshape(shape)

    def _gradient(self, params: Leaves, batch: Leaves, context: Context) -> Leaves:
        returned = self._call(self.grad, params, batch, context)
        try:
            leaves = list(map(jnp.asarray, self.layout.pick(returned)))
        except ValueError as error:
            raise ValueError(f"grad must return the structure of params: {error}") from error
        natural, pull_back = jax.vjp(self.layout.natural, params)
        for slot, leaf, like in zip(self.layout.trained, leaves, natural):
            if leaf.shape != like.shape:
                raise ValueError(
                    f"grad gives shape {leaf.shape} for {slot.name}, which is {like.shape}."
                )
        return pull_back(cast_like([self.sign * leaf for leaf in leaves], natural))[0]


def _matching_state(tree: Tree, model: Tree) -> Tree:
    what = "The state that loss returns"
    if not alike(tree, model, jnp.shape):
        raise ValueError(f"{what} is {shapes_of(tree)}, but it was given {shapes_of(model)}.")
    if any(
        jnp.issubdtype(jnp.result_type(new), jnp.inexact) != jnp.issubdtype(old.dtype, jnp.inexact)
        for new, old in zip(jax.tree.leaves(tree), jax.tree.leaves(model))
    ):
        raise TypeError(f"{what} mixes up integers and floats: start it as {shapes_of(tree)}.")
    return cast_like(tree, model)

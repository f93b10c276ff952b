"""The metrics that `evaluate` may return beside its loss. They travel as its `aux`."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._objective.loss import Context, Objective, Outputs
from jaxgd._staging.traced import Traced
from jaxgd._trees import Leaves, Tree, pytree


@pytree
class ObjectiveWithMetrics(Objective):
    """Unlike `aux`, a metric may have a value for each row, and rows count by their weights."""

    def mean(self, params: Leaves, batch: Leaves, context: Context) -> Outputs:
        def call(traced: Traced, data: Leaves, context: Context, _: None) -> Tree:
            outputs = traced(params, data, context)
            return outputs._replace(aux=None), outputs.aux, None

        outputs, metrics, _ = self.mean_of(call, batch, context, None)
        if self.weighted:
            metrics = jax.tree.map(lambda rows: rows * batch[-1].astype(rows.dtype), metrics)
        return outputs._replace(aux=jax.tree.map(jnp.mean, metrics))


def checked_metrics(metrics: object, rows: int | None, dtype: np.dtype) -> dict[str, jax.Array]:
    """As floats, each a scalar or a vector of `rows`."""
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(
            "evaluate must return its metrics as a dictionary with string keys, such as"
            f" {{'accuracy': correct}}, but returned {metrics!r:.80}."
        )
    return {name: _checked(name, value, rows, dtype) for name, value in metrics.items()}


def _checked(name: str, value: Tree, rows: int | None, dtype: np.dtype) -> jax.Array:
    is_number = isinstance(value, int | float | jax.Array | np.ndarray | np.number | np.bool_)
    if not is_number or jnp.iscomplexobj(value):
        raise TypeError(f"The metric {name!r} must be real or boolean, but is {value!r:.80}.")
    value = jnp.asarray(value, dtype)
    if rows is not None and value.shape in ((rows,), (rows, 1)):
        return value.reshape(rows)
    if math.prod(value.shape) != 1:
        allowed = "a scalar" if rows is None else f"a scalar or one value per row, ({rows},)"
        raise ValueError(
            f"The metric {name!r} must be {allowed}, but has shape {value.shape}. Average its other"
            " axes, or give each part a name."
        )
    return value.reshape(())

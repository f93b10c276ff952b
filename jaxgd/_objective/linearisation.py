"""One program for a least-squares loss whose gradient takes its whole Jacobian anyway.

That is so through a loop of unknown length, as in an ODE solver, which is slow to compile. The
gradient and every Gauss-Newton product then come from the same Jacobian.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._data.rows import Resident
from jaxgd._loss_forms import half_mean_square
from jaxgd._objective.loss import Context, Loss, Outputs
from jaxgd._objective.precision import full_precision
from jaxgd._trees import Leaves, cast_like

_LARGEST_JACOBIAN = 2**22  # elements; the host takes milliseconds to multiply by so many


class Linearisation(NamedTuple):
    outputs: Outputs
    gradient: Leaves
    residuals: jax.Array
    jacobian: Leaves  # each with a first axis of residuals


def is_linearised(loss: Loss, params: Leaves) -> bool:
    objective, rows = loss.objective, loss.rows
    if not objective.least_squares or not objective.is_forward_only or objective.gradients:
        return False
    if jax.tree.leaves(objective.outputs[1:]) or any(map(jnp.iscomplexobj, params)):
        return False
    if not isinstance(rows, Resident) or rows.mesh is not None:  # the host must hold every row
        return False
    is_whole = objective.chunking.for_gradients().sizes(rows.count) == {rows.count}
    elements = objective.widest(rows.count) * sum(leaf.size for leaf in params)
    return is_whole and elements <= _LARGEST_JACOBIAN


def linearisation(loss: Loss, params: Leaves) -> Linearisation:
    def on_rows(batch: Leaves, context: Context) -> Linearisation:
        twice = lambda params: (loss.objective.residuals(params, batch, context).ravel(),) * 2
        jacobian, residuals = jax.jacfwd(twice, has_aux=True)(params)
        gradient = [jnp.tensordot(residuals, part, 1) / len(residuals) for part in jacobian]
        outputs = loss.objective.outputs._replace(value=half_mean_square(residuals))
        return Linearisation(outputs, cast_like(gradient, params), residuals, jacobian)

    with full_precision(loss.objective.platform):
        return loss.average(on_rows)

"""The method used for a deterministic loss when the user names none."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgd._methods.lbfgs import QuasiNewtonState, quasi_newton
from jaxgd._methods.newton import newton
from jaxgd._objective.curvature import has_cheap_hessian, has_dense_preconditioner
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._trees import Leaves, Tree, pytree


@pytree
class Automatic:
    """Runs Newton or L-BFGS, whichever suits the problem's size, on the flattened parameters."""

    def init(self, params: Leaves, loss: Loss) -> Tree:
        landscape = Landscape(loss, Limits(), params)
        return _transformation(landscape).init(landscape.flatten(params))

    def rate(self, step: jax.Array, state: Tree) -> None:
        return None

    def update(
        self, gradient: Leaves, state: Tree, params: Leaves, value: Any, loss: Loss, limits: Limits
    ) -> tuple[Leaves, Tree]:
        landscape = Landscape(loss, limits, params)
        x = landscape.flatten(params)
        with landscape.full_precision():
            step, state = _transformation(landscape).update(
                landscape.flatten(gradient),
                state,
                x,
                value=value.astype(x.dtype),
                landscape=landscape,
            )
        return landscape.unflatten(step), state


def _transformation(landscape: Landscape) -> Any:
    if has_cheap_hessian(landscape):
        return newton()
    return quasi_newton(dense=has_dense_preconditioner(landscape))


def has_given_up(state: Tree) -> jax.Array:
    return state.failures > 1 if isinstance(state, QuasiNewtonState) else state.radius == 0


def forget_evaluation(state: Tree) -> Tree:
    """For when the loss or the point may have changed behind the method's back."""
    if isinstance(state, QuasiNewtonState):
        return state._replace(evaluated=jnp.array(False), failures=jnp.int32(0))
    return state


def evaluate(loss: Loss, limits: Limits, params: Leaves, state: Tree) -> tuple[Tree, Leaves]:
    """The loss's outputs, penalty included, and its gradient; from the method if it has them."""

    def afresh(loss: Loss) -> tuple[Tree, Leaves]:
        outputs, gradient = loss.outputs_and_gradient(params)
        value = (outputs.value + limits.penalty(params)).astype(outputs.value.dtype)
        return outputs._replace(value=value), gradient

    outputs = loss.objective.outputs
    if not isinstance(state, QuasiNewtonState) or jax.tree.leaves(outputs.aux):
        return afresh(loss)
    known = outputs._replace(value=state.value.astype(outputs.value.dtype))
    gradient = Landscape(loss, limits, params).unflatten(state.gradient)
    once = lambda: afresh(loss.in_plain_chunks())
    return jax.lax.cond(state.evaluated, lambda: (known, gradient), once)

"""First derivatives of a function of the parameters, in whichever mode it allows.

A loop of unknown length can be differentiated only forwards, and a `custom_vjp` only in reverse.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxgd._trees import Leaves, Tree

_FORWARD_AT_MOST = 2048  # parameters; a gradient in forward mode takes a pass for each

Function = Callable[[Tree], Tree]


def gradient_of(
    function: Callable[[Leaves], tuple[jax.Array, Tree]], params: Leaves, has_while: bool
) -> tuple[Leaves, Tree]:
    """As `jax.grad` with `has_aux`."""
    try:
        return jax.grad(function, has_aux=True)(params)
    except ValueError:  # only trying tells whether the loop is inside a rule of its own
        if not has_while or sum(math.prod(leaf.shape) for leaf in params) > _FORWARD_AT_MOST:
            raise
    return jax.jacfwd(function, has_aux=True)(params)


def pushforward(function: Function, params: Tree) -> Function:
    """For several products. Without the barrier, XLA repeats each `exp` and `sin` for every one."""
    return jax.lax.optimization_barrier(jax.linearize(function, params)[1])


def pushforward_in_reverse(function: Function, params: Tree) -> Function:
    """A pullback is linear, so its own pullback is the pushforward."""
    value, pull_back = jax.vjp(function, params)
    push = jax.vjp(jax.lax.optimization_barrier(pull_back), value)[1]
    return lambda vector: push((vector,))[0]


def jacobian_by_columns(push: Function, params: Leaves, at_once: int) -> jax.Array:
    """Transposed: one row for each parameter."""
    flat, unravel = ravel_pytree(params)
    column = lambda unit: push(unravel(unit)).ravel()
    return on_each(column, jnp.eye(len(flat), dtype=flat.dtype), at_once)


def jacobian_by_rows(function: Function, params: Leaves, at_once: int) -> jax.Array:
    """One row for each output."""
    value, pull_back = jax.vjp(lambda params: function(params).ravel(), params)
    places = jnp.arange(len(value))
    row = lambda place: ravel_pytree(pull_back((places == place).astype(value.dtype)))[0]
    return on_each(row, places, at_once)


def on_each(function: Function, vectors: Tree, at_once: int) -> Tree:
    """Along the first axis."""
    count = len(jax.tree.leaves(vectors)[0])
    if count == 1:
        return jax.tree.map(lambda x: x[None], function(jax.tree.map(lambda x: x[0], vectors)))
    if count <= at_once:
        return jax.vmap(function)(vectors)
    return jax.lax.map(function, vectors, batch_size=at_once if at_once > 1 else None)

"""Differentiates a large Cholesky factorisation one panel of columns at a time (Murray, 2016).

JAX's rule takes two triangular solves and a product of whole matrices: 4n³ operations, twelve times
those of the factorisation. With Ȧ the change in A = LLᵀ, a panel P of L, whose top block is T, has

    S = Ȧ[:, panel] T⁻ᵀ,    Ṗ = S - P Φ(T⁻¹ S[top])ᵀ,

where Φ takes the lower triangle and halves its diagonal. The change in the Schur complement is then
the rest of Ȧ, less ṖPᵀ + PṖᵀ. That is linear in Ȧ, so JAX transposes it for a gradient.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxgd._staging import primitives

_BLOCKED_FROM = 768  # rows; below this, the longer compile costs more than a fit's gradients save
_PANEL, _PANELS = 384, (3, 6)  # columns, and the range of their count: each takes time to compile


def is_large_cholesky(eqn: JaxprEqn) -> bool:
    if not primitives.is_cholesky(eqn) or primitives.dtype(eqn.invars[0]).kind != "f":
        return False
    return primitives.shape(eqn.invars[0])[-1] >= _BLOCKED_FROM


def with_blocked_cholesky[T](compute: Callable[[], T]) -> T:
    """To be called inside the differentiation."""
    return primitives.rewritten(compute, is_large_cholesky, lambda _, matrix: [_cholesky(*matrix)])


@jax.custom_jvp
def _cholesky(matrix: jax.Array) -> jax.Array:
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


@_cholesky.defjvp
def _change(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    factor, (rest,) = _cholesky(*primals), tangents
    size, solve = factor.shape[-1], functools.partial(jax.lax.linalg.triangular_solve, lower=True)
    widest = -(-size // min(max(size // _PANEL, _PANELS[0]), _PANELS[1]))
    changes = []
    for first in range(0, size, widest):
        panel = factor[..., first:, first : first + widest]
        width = panel.shape[-1]
        top, corner = panel[..., :width, :], rest[..., :width, :width]
        corner = jnp.tril(corner) + jnp.tril(corner, -1).mT  # only the lower triangle is read
        columns = jnp.concat([corner, rest[..., width:, :width]], axis=-2)
        solved = solve(top, columns, transpose_a=True)
        inner = solve(top, solved[..., :width, :], left_side=True)
        change = solved - panel @ ((jnp.tril(inner) + jnp.tril(inner, -1)) / 2).mT
        half = change[..., width:, :] @ panel[..., width:, :].mT
        rest = rest[..., width:, width:] - half - half.mT
        changes.append(jnp.pad(change, [(0, 0)] * (factor.ndim - 2) + [(first, 0), (0, 0)]))
    return factor, jnp.concat(changes, axis=-1)

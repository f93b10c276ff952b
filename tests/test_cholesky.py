"""A large Cholesky factorisation is differentiated by panels, and keeps its derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd._api.call import Call
from jaxgd._api.prepare import prepare
from jaxgd._staging import cholesky, primitives

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(8, 8), (2, 9, 9)])
def test_the_change_in_a_factor_solves_its_equation(shape, monkeypatch):
    monkeypatch.setattr(cholesky, "_BLOCKED_FROM", 0)
    root, change = np.random.default_rng(0).normal(size=(2, *shape))
    plain = lambda matrix: jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    blocked = lambda matrix: cholesky.with_blocked_cholesky(lambda: plain(matrix))
    matrix = root @ root.mT + np.eye(shape[-1])
    factor, moved = map(np.asarray, jax.jit(lambda: jax.jvp(blocked, (matrix,), (change,)))())
    assert_allclose(factor, np.linalg.cholesky(matrix), atol=1e-12)
    assert not np.triu(moved, 1).any()
    assert_allclose(np.tril(moved @ factor.mT + factor @ moved.mT), np.tril(change), atol=1e-12)


@pytest.mark.slow
def test_a_gaussian_process_has_its_textbook_derivatives():
    """With K = aS + bI, the likelihood is a sum over the eigenvalues of S."""
    rng, points = np.random.default_rng(0), 800
    t, y = rng.uniform(0, 40, points), rng.normal(size=points)
    signal, start = np.exp(-abs(t[:, None] - t)), np.array([0.7, 0.4])

    def loss(p):
        root = jnp.linalg.cholesky(p[0] * signal + p[1] * jnp.eye(points))
        white = jax.scipy.linalg.solve_triangular(root, y, lower=True)
        return white @ white / 2 + jnp.log(jnp.diag(root)).sum()

    spectrum, basis = np.linalg.eigh(signal)
    slopes = np.stack([spectrum, np.ones(points)])
    variance, squares = start @ slopes, (y @ basis) ** 2
    gradient = slopes @ (1 / variance - squares / variance**2) / 2
    hessian = slopes * (squares / variance**3 - 1 / variance**2 / 2) @ slopes.T

    result = jaxgd.minimize(loss, start, learning_rate=1e-4, max_steps=1)
    assert_allclose((start - result.params) / 1e-4, gradient, rtol=1e-9)
    landscape = prepare(Call(loss, start, None)).landscape()
    assert_allclose(landscape.hessian_times(start, np.eye(2)), hessian, rtol=1e-9)
    traced = jax.make_jaxpr(lambda: landscape.loss.outputs_and_gradient([start]))()
    products = (e for e in primitives.equations(traced.jaxpr) if e.primitive.name == "dot_general")
    assert all(list(map(primitives.shape, e.invars)) != [signal.shape] * 2 for e in products)

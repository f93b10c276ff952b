"""Fits whose Hessian costs many gradients, or does not exist."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxgd
from benchmarks.problems import dear
from jaxgd._api.call import Call
from jaxgd._api.prepare import prepare
from jaxgd._objective.curvature import eigen_by_differences
from tests.common import logistic, method_of

pytestmark = pytest.mark.usefixtures("x64")


def in_reverse_only(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: (function(x), x), lambda x, g: (g * jax.grad(function)(x),))
    return wrapped


@pytest.mark.slow
def test_a_gaussian_process_is_fitted_and_judged_without_its_hessian(compiles):
    loss, start = dear.gaussian_process(0, points=300)
    result = jaxgd.minimize(loss, start)
    assert result.converged and "jit(gradient)" in compiles
    assert not any("hessian" in name for name in compiles)
    peer = scipy.optimize.minimize(jax.jit(jax.value_and_grad(loss)), start, jac=True)
    np.testing.assert_allclose(result.params, peer.x, atol=1e-5)


def test_a_model_that_waits_for_its_data_keeps_newton():
    data = np.zeros((400_000, 12)), np.zeros(400_000)
    assert method_of(logistic, np.zeros(12), data) == "Newton"


def test_foreign_code_is_called_about_as_often_as_by_scipy():
    sizes, calls = np.arange(2.0, 10), []

    def both(x):
        calls.append(x)
        return np.cosh(x - 1) @ sizes + x.sum() ** 2 / 2, np.sinh(x - 1) * sizes + x.sum()

    shapes = jax.ShapeDtypeStruct((), float), jax.ShapeDtypeStruct((8,), float)
    forwards = lambda x: jax.pure_callback(lambda x: both(np.asarray(x)), shapes, x)
    loss = jax.custom_vjp(lambda x: forwards(x)[0])
    loss.defvjp(forwards, lambda gradient, g: (g * gradient,))
    result, ours = jaxgd.minimize(loss, np.zeros(8)), len(calls)
    peer = scipy.optimize.minimize(both, np.zeros(8), jac=True, tol=1e-10)
    assert result.converged and ours < peer.nfev + 40
    np.testing.assert_allclose(result.params, peer.x, atol=1e-7)


def by_differences(function, x, **limits):
    constraints = jaxgd.Constraints(**limits)
    landscape = prepare(Call(function, x, constraints=constraints)).landscape()
    gradient = landscape.value_and_gradient(x)[1]
    return eigen_by_differences(landscape, x, gradient, landscape.region(x, gradient))


def test_differences_give_the_hessian_within_their_estimate():
    rng = np.random.default_rng(0)
    a, x = rng.normal(size=(9, 5)) * [1, 1e3, 1e-3, 1, 1], rng.normal(size=5) / [1, 1e3, 1e-3, 1, 1]
    eigen, error = by_differences(lambda x: jnp.exp(a @ x).sum(), x)
    exact = np.linalg.eigvalsh((a * eigen.scale).T * np.exp(a @ x) @ (a * eigen.scale))[::-1]
    assert abs(eigen.curvatures - exact).max() < error < 1e-4


@pytest.mark.parametrize("odd", [lambda t: t**3, lambda t: t**4, lambda t: jnp.maximum(t, 0) ** 2])
def test_differences_own_up_to_a_curvature_that_is_only_their_step(odd):
    eigen, error = by_differences(lambda x: odd(x[0] - 1) + (x[1:] ** 2).sum(), np.ones(4))
    assert eigen.curvatures[-1] < 4 * error


NOT_MINIMA = {
    "inflection": lambda x: (x[0] - 1) ** 3 + ((x[1:] - 1) ** 2).sum(),
    "saddle": lambda x: ((x - 1) ** 2).sum() - 2.1 * (x[0] - 1) * (x[1] - 1),
    "one-sided": lambda x: (x[0] - 1) * abs(x[0] - 1) + ((x[1:] - 1) ** 2).sum(),
}


@pytest.mark.parametrize("name", NOT_MINIMA)
def test_a_stationary_point_is_not_taken_for_a_minimum(name):
    loss = in_reverse_only(NOT_MINIMA[name])
    result = jaxgd.minimize(loss, np.ones(5), learning_rate=0.1, max_steps=20)
    assert not result.converged


@pytest.mark.slow
def test_under_jit_and_with_a_bound():
    loss = in_reverse_only(lambda x: jnp.cosh(x - jnp.arange(4)).sum())
    fit = lambda start: jaxgd.minimize(loss, start, constraints=jaxgd.Constraints(upper=2.5))
    for result in (fit(np.ones(4)), jax.jit(fit)(np.ones(4))):
        assert result.converged
        np.testing.assert_allclose(result.params, [0, 1, 2, 2.5], atol=1e-7)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import Constraints, minimize
from tests.common import regression, squared


@pytest.mark.slow
@pytest.mark.parametrize(("features", "method"), [(3, {}), (3, {"learning_rate": 0.3}), (520, {})])
def test_derivatives_of_ridge_regression(x64, features, method):
    x, y = regression(40, features)

    def fitted(penalty, y):
        loss = lambda w, x, y: squared(w, x, y).mean() + penalty * (w @ w) / 2
        result = minimize(loss, np.zeros(features), (x, y), **method)
        return result.params.sum() + result.loss

    def closed_form(penalty, y):
        w = jnp.linalg.solve(x.T @ x / 40 + penalty * np.eye(features), x.T @ y / 40)
        return w.sum() + squared(w, x, y).mean() + penalty * (w @ w) / 2

    for found, expected in zip(*(jax.grad(f, (0, 1))(0.7, y) for f in (fitted, closed_form))):
        assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.slow
def test_forward_mode_and_bounds():
    def fitted(target, bound):
        return minimize(
            lambda x: jnp.sum((x - target) ** 2) + x[0] * x[1],
            np.zeros(2),
            constraints=Constraints(upper=jnp.array([bound, 9])),
        ).params

    by_target, by_bound = jax.jacfwd(fitted, (0, 1))(3.0, 1.0)  # the fit is (b, t - b / 2)
    assert_allclose([by_target, by_bound], [[0, 1], [1, -0.5]], atol=1e-5)


@pytest.mark.slow
def test_no_number_comes_from_a_run_that_did_not_converge():
    run = lambda a, epochs: minimize(lambda x: (x - a) ** 2, 0.0, learning_rate=0.1, epochs=epochs)
    assert np.isnan(jax.grad(lambda a: run(a, 3).params)(3.0))
    assert np.isnan(jax.grad(lambda a: run(a, 300).history.loss[0])(3.0))
    assert_allclose(jax.grad(lambda a: run(a, 300).params)(3.0), 1, rtol=1e-5)

"""With nothing tuned, against certified values."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxgd
from benchmarks.problems import mgh, nist
from benchmarks.problems.judge import can_descend, rescaled_fit
from benchmarks.problems.training import TASKS, best_of_adam
from jaxgd import minimize
from tests.common import (
    DATA,
    START,
    fit,
    least_squares,
    logistic,
    regression,
    row_squared,
    squared,
    squared_gradient,
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
def test_nist_nonlinear_regressions(x64, reference):
    solved = 0
    for name in nist.MODELS:
        problem = nist.nonlinear(name)
        for start in problem.starts:
            point, result = rescaled_fit(problem.residuals, start)
            solved += problem.is_solved(point) and result.converged
            assert problem.is_solved(point) or not (
                result.converged and can_descend(problem.residuals, point)
            ), name
    assert solved >= 50


@pytest.mark.parametrize("name", ["Filip", "Longley", "Wampler4"])
def test_nist_linear_regressions(x64, reference, name):
    problem = nist.linear(name)
    for units in (1, 1e6):
        point, result = rescaled_fit(problem.residuals, problem.starts[0], units)
        assert result.converged and problem.is_solved(point)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Brown badly scaled", "Powell singular", "Wood", "Extended Rosenbrock (1,000)"]
)
def test_classic_functions_in_any_units(x64, name):
    function = mgh.FUNCTIONS[name]
    for units in (1, 1e6, 1e-6):
        point, result = rescaled_fit(function.residuals, function.start, units)
        assert result.converged and function.is_solved(point)


@pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
@pytest.mark.parametrize("name", ["Bennett5", "MGH17"])
def test_float32_makes_no_false_claim_in_a_narrow_valley(reference, name):
    problem = nist.nonlinear(name)
    for start in problem.starts:
        point, result = rescaled_fit(problem.residuals, start)
        assert not result.converged or problem.loss(point) < 1.01 * problem.least


def test_badly_scaled_tables_in_float32(tutorial):
    x, y = tutorial("ex1data2.txt")
    x = np.c_[np.ones(47), x]
    result = minimize(squared, START, (x, y))
    assert result.converged
    assert_allclose(result.params, least_squares(x, y), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "features"), [(40_000, 30), (2000, 300)])
def test_logistic_regression_on_raw_correlated_columns(rows, features):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, features)) + 2 * rng.normal(size=(rows, 1))
    y = 1.0 * (x[:, 0] - x[:, 1] + rng.logistic(size=rows) > 0)
    x[:, -1] = np.arange(rows) % (rows // 6) < 2  # so rare that a sample of the rows misses it
    x *= np.logspace(-3, 3, features)
    result = minimize(jaxgd.per_example(logistic), np.zeros(features), (x, y), max_steps=300)
    p = expit(x @ np.asarray(result.params))
    gradient, hessian = x.T @ (p - y) / rows, (x.T * p * (1 - p)) @ x / rows
    assert result.converged and gradient @ np.linalg.solve(hessian, gradient) < 1e-6


def test_a_hand_derived_gradient_with_many_rows():
    data = regression(40_000, 30)
    result = minimize(row_squared, np.zeros(30), data, grad=squared_gradient)
    assert result.converged
    assert_allclose(result.params, least_squares(*data), rtol=1e-4)


def test_a_few_tens_of_mini_batches_get_close():
    assert fit(batch_size=8, epochs=6).loss < 0.05 * squared(START, *DATA).mean()


def test_it_backs_off_from_where_the_loss_is_not_defined():
    for size in (1, 300):
        result = minimize(lambda x: jnp.sum(x - jnp.log(x)), np.full(size, 100.0))
        assert result.converged
        assert_allclose(result.params, 1, rtol=1e-3)
    y = np.random.default_rng(0).exponential(0.01, 500)
    result = minimize(lambda s, y: jnp.log(s) + y / s, 10.0, y, batch_size=10, epochs=100)
    assert_allclose(result.params, y.mean(), rtol=0.1)  # from a thousand times too high


@pytest.mark.slow
def test_a_million_parameters():
    bends = np.geomspace(1e-6, 1e6, 10**6, dtype=np.float32)
    result = minimize(lambda x: jnp.sum(bends * (x - 3) ** 2), np.zeros(10**6))
    assert result.converged and np.abs(result.params - 3).max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "regression, columns from 1e-3 to 1e3",
        "breast cancer, unscaled",
        "digits network",
        "matrix factorisation",
    ],
)
def test_mini_batches_come_close_to_a_tuned_adam(name):
    task = TASKS[name]()
    first, best = task.loss(task.params, *task.data).mean(), best_of_adam(task)
    assert first - task.fit().loss >= 0.95 * (first - best)

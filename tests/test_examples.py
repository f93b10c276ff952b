"""Each example, against an answer that is known."""

from importlib import import_module

import matplotlib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit
from sklearn.datasets import load_diabetes

from jaxgd import Status
from tests.common import ROOT, least_squares

matplotlib.use("Agg")
pytestmark = pytest.mark.slow
research = lambda name: import_module(f"examples.research.{name}")


@pytest.fixture
def teach(tmp_path, monkeypatch):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        results = import_module(f"examples.teaching.{name}").main(*arguments)
        assert (tmp_path / f"{name}.png").stat().st_size > 5000
        return list(results.values()) if isinstance(results, dict) else results

    return run


def test_three_modes():
    example, (x, y) = import_module("examples.three_modes"), load_diabetes(return_X_y=True)
    x = np.c_[np.ones(len(y)), x]
    least = np.mean((x @ least_squares(x, y) - y) ** 2) / 2
    assert_allclose([result.loss for result in example.main().values()], least, rtol=0.005)


def test_from_disk(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    example = import_module("examples.from_disk")
    for result in example.main(900_000).values():
        assert_allclose(result.params, example.TRUTH, atol=0.005)


def test_max_likelihood():
    e = research("max_likelihood")
    assert_allclose(list(e.fit().params.values()), [e.SAMPLE.mean(), e.SAMPLE.std()], rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "most"), [("physics_informed", 1e-3), ("matrix_factorisation", 0.05)]
)
def test_what_is_recovered(name, most):
    assert research(name).error(research(name).fit().params) < most


def test_recommender():
    error, baseline = research("recommender").main(count=40_000, rows=2000)
    # The noise alone leaves 0.3, and the true biases without the tastes would leave 0.75.
    assert 0.3 < error < 0.55 and baseline > 0.9


def test_variational():
    e = research("variational")
    assert_allclose(list(e.fit().params.values()), list(e.POSTERIOR.values()), rtol=0.03)


def test_flax_digits():
    e = research("flax_digits")
    result = e.fit()
    logits = e.Net().apply({"params": result.params, **result.state}, e.held_x, False)
    accuracy = np.mean(np.argmax(logits, 1) == e.held_y)
    assert result.status == Status.STOPPED and accuracy > 0.96
    assert_allclose(result.history.validation_metrics["accuracy"].max(), accuracy, rtol=1e-6)


def test_lasso():
    assert_allclose(research("lasso").fit().params["w"], research("lasso").reference(), rtol=1e-3)


def test_regression_table():
    table, expected = (
        research("regression_table").table().to_frame(),
        research("regression_table").reference(),
    )
    assert list(table.index) == list(expected.params.index)
    assert_allclose(table.estimate, expected.params, rtol=1e-6)
    assert_allclose(table.standard_error, expected.bse, rtol=1e-6)


def test_confidence_band(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    e = research("confidence_band")
    band, x, y = e.main(), e.INCOME.to_numpy(), e.FOOD.to_numpy()
    (a, b), _ = curve_fit(
        lambda x, a, b: a * x / (b + x), x, y, [2000, 2000], xtol=1e-14, ftol=1e-14
    )
    slopes = lambda x: np.c_[x / (b + x), -a * x / (b + x) ** 2]
    errors, cross = a * x / (b + x) - y, -x / (b + x) ** 2
    bends = [[0, errors @ cross], [errors @ cross, errors @ (-2 * a * cross / (b + x))]]
    pulls = np.linalg.solve(slopes(x).T @ slopes(x) + bends, slopes(x).T * errors)
    assert_allclose(band.standard_errors, np.linalg.norm(slopes(e.GRID) @ pulls, axis=1), rtol=1e-3)
    assert (tmp_path / "confidence_band.png").stat().st_size > 5000


def test_multi_start():
    e = research("multi_start")
    assert_allclose(
        e.minima(e.fit()), [[-3.78, -3.28], [-2.81, 3.13], [3, 2], [3.58, -1.85]], rtol=1e-6
    )


def test_tune_penalty():
    e = research("tune_penalty")
    assert_allclose(
        np.exp(e.fit().params), min(np.geomspace(0.01, 10, 500), key=e.closed_form), rtol=0.02
    )


def test_population_profit(teach, reference):
    result = teach("population_profit", reference / "tutorial/data.txt")
    assert_allclose(result.params, [-3.24140214, 1.1272942], rtol=1e-5)


def test_compare_modes(teach):
    batch, mini_batch, stochastic = (run.history.loss[3] for run in teach("compare_modes"))
    assert batch > mini_batch > stochastic


def test_circling(teach):
    centre = import_module("examples.teaching.circling").POINTS.mean(0)
    constant, decaying = (
        np.abs(run.history.params[-10:] - centre).mean() for run in teach("circling")
    )
    assert decaying < constant / 20


def test_learning_rates(teach):
    assert [run.status for run in teach("learning_rates")] == [
        Status.BUDGET,
        Status.CONVERGED,
        Status.DIVERGED,
    ]


def test_local_minima(teach):
    assert_allclose(
        [run.params for run in teach("local_minima")],
        np.sort(np.roots([4, 0, -10, -3]))[::2],
        rtol=1e-3,
    )


def test_ascent(teach):
    assert_allclose(teach("ascent").params["chance"], 0.7, rtol=1e-3)


def test_cost_functions(teach):
    assert_allclose(
        [run.params for run in teach("cost_functions")], [3, np.log(3), np.log(2)], rtol=2e-3
    )

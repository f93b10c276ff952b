import jax
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_iris
from sklearn.linear_model import ElasticNet, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxgd
from benchmarks.problems import nist
from jaxgd.estimators import GDClassifier, GDRegressor
from tests.common import DATA, least_squares, regression


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([GDRegressor(), GDClassifier()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", ["data.txt", "ex1data2.txt"])
def test_the_tutorial_regressions(tutorial, name):
    x, y = tutorial(name)
    model = GDRegressor().fit(x, y)
    assert model.result_.converged and not jax.config.jax_enable_x64
    assert_allclose(
        [model.intercept_, *model.coef_], least_squares(np.c_[np.ones(len(y)), x], y), rtol=1e-9
    )


def test_the_tutorial_classification_with_text_labels(tutorial):
    x, y = tutorial("ex2data1.txt")
    labels = np.where(y, "in", "away")
    model, expected = (
        GDClassifier().fit(x, labels),
        LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12).fit(x, labels),
    )
    assert_allclose(model.coef_, expected.coef_, rtol=1e-7)
    assert_array_equal(model.predict(x), expected.predict(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", nist.LINEAR)
def test_certified_coefficients(reference, name):
    problem, intercept = nist.linear(name), not name.startswith("NoInt")
    model = GDRegressor(fit_intercept=intercept).fit(problem.x[:, intercept:], problem.y)
    # Filip's scaled Hessian has a condition of 1e19, and some orders of its rows err past 1e-5.
    assert_allclose(
        [*[model.intercept_] * intercept, *model.coef_],
        problem.certified,
        rtol=1e-4 if name == "Filip" else 1e-5,
    )


def test_awkward_columns():
    assert_allclose(GDRegressor().fit(np.arange(1000)[:, None], 2 * np.arange(1000) + 1).coef_, 2)
    rng = np.random.default_rng(0)
    year, stamp = rng.integers(1990, 2025, 80), 1_700_000_000 + rng.integers(0, 60, 80)
    table = pd.DataFrame({"year": year, "again": year, "stamp": stamp, "constant": 0.1})
    model = GDRegressor().fit(table, 4 * year + 0.5 * (stamp - 1.7e9))
    assert_allclose(model.coef_, [2, 2, 0.5, 0], atol=1e-8)


def test_penalties_and_weights_mean_what_they_do_in_scikit_learn():
    (x, y), weights = regression(100, 5), np.arange(100) % 3
    x = x * [0.01, 1, 100, 1, 1] + 7
    model = GDRegressor(l1=0.3, l2=0.1).fit(x, y, weights)
    expected = ElasticNet(0.4, l1_ratio=0.75, tol=1e-13).fit(x, y, weights)
    assert model.coef_[0] == 0
    assert_allclose(
        [model.intercept_, *model.coef_], [expected.intercept_, *expected.coef_], rtol=1e-6
    )

    x, y = (part[20:] for part in load_iris(return_X_y=True))
    model = GDClassifier(l2=1 / 130, class_weight="balanced").fit(x, y)
    expected = LogisticRegression(class_weight="balanced", solver="newton-cg", tol=1e-12).fit(x, y)
    assert_allclose(model.predict_proba(x), expected.predict_proba(x), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 1},
        {
            "batch_size": 10,
            "optimizer": optax.adam,
            "learning_rate": optax.cosine_decay_schedule(0.1, 500),
        },
    ],
)
def test_other_modes(options):
    x, y = DATA
    assert_allclose(
        GDRegressor(epochs=100, **options).fit(1e4 * x, y).coef_, [1e-4, 2e-4, 3e-4], rtol=0.05
    )


@pytest.mark.slow
def test_partial_fit_learns_from_all_its_calls():
    (x, y), model = regression(4000, noise=0.5), GDRegressor()
    for rows in np.split(np.arange(4000), 200):
        model.partial_fit(x[rows], y[rows])
    assert model.result_.steps == 200
    assert_allclose(model.coef_, [1, 2, 3], atol=0.1)


def test_separable_classes_warn():
    with pytest.warns(jaxgd.ConvergenceWarning, match="separable"):
        assert GDClassifier().fit(DATA[0], DATA[1] > 0).score(DATA[0], DATA[1] > 0) == 1


def test_a_grid_search_on_unequal_folds_compiles_once(compiles):
    x, y = DATA
    pipeline = make_pipeline(PolynomialFeatures(), GDRegressor())
    search = GridSearchCV(pipeline, {"gdregressor__l2": [1e-4, 1.0]}, cv=4, refit=False).fit(
        x, y + x[:, 0] ** 2
    )
    assert search.best_params_ == {"gdregressor__l2": 1e-4} and search.best_score_ > 0.99
    assert compiles.count("jit(advance)") <= 1


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 1000])
def test_partial_fit_weighs_each_call_against_the_others(scale):
    model, x = GDRegressor(learning_rate=0.05), np.zeros((8, 1))
    for _ in range(60):
        model.partial_fit(x, np.zeros(8), sample_weight=np.full(8, 9.0 * scale))
        model.partial_fit(x, np.ones(8), sample_weight=np.full(8, 1.0 * scale))
    assert_allclose(model.intercept_, 0.1, atol=0.01)  # the weighted mean


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_a_column_that_is_constant_up_to_rounding_gets_zero(kind, dtype):
    x, y = regression(200, 1)
    shares = np.random.default_rng(1).random((200, 3)).astype(dtype)
    ones = (shares / shares.sum(1, keepdims=True)).sum(1)
    assert np.ptp(ones) > 0
    table = kind(np.c_[x, ones].astype(dtype))
    model = GDRegressor().fit(table, y)
    assert_allclose([model.coef_[0], model.intercept_], np.polyfit(x[:, 0], y, 1), atol=1e-5)
    assert model.coef_[1] == 0
    assert GDClassifier(l2=1e-3).fit(table, y > 0).coef_[0, 1] == 0
    assert GDRegressor().partial_fit(table, y).coef_[1] == 0


def test_a_small_spread_around_a_large_value_is_not_rounding():
    x, y = regression(200, 1, noise=0)
    assert_allclose(GDRegressor().fit(x + 1e12, y).coef_, 1, rtol=1e-3)


def _survey():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"age": rng.normal(40, 9, 300), "income": rng.normal(5e4, 1e4, 300)})
    signal = 0.05 * (x.age - 40) - 1e-4 * (x.income - 5e4) + rng.logistic(size=300)
    return x, signal, sm.add_constant(x, prepend=False), rng


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_regressors_table_is_that_of_statsmodels(dtype):
    x, y, design, rng = _survey()
    x, weights, towns = x.astype(dtype), rng.integers(1, 4, 300), rng.integers(0, 20, 300)
    model, theirs = GDRegressor().fit(x, y, weights), sm.WLS(y, design, weights)
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": towns}}
    for options, expected in (({}, theirs.fit()), ({"clusters": towns}, theirs.fit(**clustered))):
        table = model.uncertainty(x, y, weights, **options).to_frame()
        assert list(table.index) == ["age", "income", "intercept"]
        assert_allclose(table.estimate, [*model.coef_, model.intercept_], 1e-6)
        assert_allclose(table.standard_error, expected.bse, 1e-4)
        assert_allclose(table[["lower", "upper"]], expected.conf_int(), 1e-3)
    with pytest.raises(ValueError, match="not at a minimum"):
        model.uncertainty(x[:100], y[:100])
    with pytest.raises(ValueError, match="An l1 penalty"):
        GDRegressor(l1=0.1).fit(x, y).uncertainty(x, y)


@pytest.mark.slow
def test_the_classifiers_table_is_that_of_statsmodels():
    x, signal, design, _ = _survey()
    y = np.where(signal > 0, "yes", "no")
    found = GDClassifier().fit(x, y).uncertainty(x, y)
    assert_allclose(found.covariance, sm.Logit(signal > 0, design).fit(disp=0).cov_params(), 1e-5)

    y = np.digitize(signal, [-1, 1])
    model, expected = GDClassifier().fit(x.to_numpy(), y), sm.MNLogit(y, design).fit(disp=0)
    found = model.uncertainty(x.to_numpy(), y)
    assert found.names[:3] == ["0: x0", "0: x1", "1: x0"] and found.names[-1] == "2: intercept"
    assert_allclose(found.estimates["coef"], model.coef_)
    against_first = found.of(lambda p: p["coef"][1:] - p["coef"][:1])
    assert_allclose(against_first.standard_errors, expected.bse.to_numpy()[:2].T, 1e-5)
    # With a penalty no class is pinned, and only the centred intercepts are identified.
    x = (x - x.mean()) / x.std()
    errors = lambda model: (
        model.fit(x, y).uncertainty(x, y, kind="likelihood").covariance.diagonal()
    )
    assert_allclose(errors(GDClassifier(l2=1e-7)), errors(GDClassifier()), 1e-4)

"""Standard errors, against statsmodels, SciPy, NIST, closed forms and simulation."""

import pickle
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.special import gammaln, log_ndtr
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from benchmarks.problems import nist
from jaxgd import Constraints, Extras, uncertainty
from jaxgd._uncertainty import scores
from tests.common import logistic, row_squared, squared

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
X = np.c_[np.ones(200), RNG.normal(size=(200, 2))]
Y = X @ [1, 2, -1] + RNG.normal(size=200) * (1 + abs(X[:, 1]))
LABELS = (RNG.random(200) < 1 / (1 + np.exp(-X @ [0.3, 1, -1]))).astype(float)
COUNTS = RNG.poisson(np.exp(X @ [1, 0.4, -0.3]) * RNG.gamma(2, 0.5, 200)).astype(float)
GROUPS, WEIGHTS, ZEROS = RNG.integers(0, 25, 200), RNG.integers(1, 5, 200) * 1.0, np.zeros(3)
T = np.linspace(0, 4, 40)
CURVE = 2 * np.exp(-0.7 * T) + 0.3 + RNG.normal(0, 0.05, 40)
START = np.array([1.0, 1.0, 0.0])
DESCENT = {"learning_rate": 0.5, "epochs": 200, "stop": None}  # quick to compile when traced

linear = jaxgd.least_squares(lambda w, x, y: x @ w - y)
decay = jaxgd.least_squares(lambda p, t, y: p[0] * jnp.exp(-p[1] * t) + p[2] - y)


def probit(w, x, y):
    return -log_ndtr((2 * y - 1) * (x @ w))


def poisson(w, x, y):
    return jnp.exp(x @ w) - y * (x @ w)


def fitted(loss, start=ZEROS, data=(X, Y), extras=None, constraints=None, **options):
    result = jaxgd.minimize(loss, start, data, extras=extras, constraints=constraints)
    return uncertainty(loss, result, data, **options)


def robust(x=X, y=Y):
    return sm.OLS(y, x).fit(cov_type="HC0")


def by_curve_fit(y=CURVE, t=T, **options):
    model = lambda t, a, k, c: a * np.exp(-k * t) + c
    return scipy.optimize.curve_fit(model, t, y, START, ftol=1e-14, xtol=1e-14, **options)[1]


def assert_same_table(found, expected, rtol=1e-6):
    columns = [expected.params, expected.bse, expected.tvalues, expected.pvalues]
    table = np.column_stack([*columns, expected.conf_int(0.1)])
    assert_allclose(found.to_frame(0.9).iloc[:, :6], table, rtol, 1e-12)
    assert_allclose(found.covariance, expected.cov_params(), 10 * rtol)


KINDS = {
    "likelihood": ({"kind": "likelihood"}, {}),
    "sandwich": ({}, {"cov_type": "HC0"}),
    "clustered": ({"clusters": GROUPS}, {"cov_type": "cluster", "cov_kwds": {"groups": GROUPS}}),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("loss", "model", "y"),
    [(logistic, sm.Logit, LABELS), (probit, sm.Probit, LABELS), (poisson, sm.Poisson, COUNTS)],
)
def test_generalised_linear_models_match_statsmodels(loss, model, y, kind):
    ours, theirs = KINDS[kind]
    assert_same_table(fitted(loss, data=(X, y), **ours), model(y, X).fit(disp=0, **theirs))


def test_a_negative_binomial_has_its_positive_dispersion_in_the_users_units():
    def log_likelihood(p, x, y):
        size, mean = 1 / p[1], jnp.exp(x @ p[0])
        logs = size * jnp.log(size / (size + mean)) + y * jnp.log(mean / (size + mean))
        return gammaln(y + size) - gammaln(size) + logs

    limits = Constraints(positive=[False, True])
    result = jaxgd.maximize(log_likelihood, [ZEROS, 1.0], (X, COUNTS), constraints=limits)
    expected = sm.NegativeBinomial(COUNTS, X).fit(method="newton", disp=0)
    found = uncertainty(log_likelihood, result, (X, COUNTS), kind="likelihood")
    assert_same_table(found, expected, 1e-5)
    assert found.names == ["params[0][0]", "params[0][1]", "params[0][2]", "params[1]"]
    assert [np.shape(leaf) for leaf in found.standard_errors] == [(3,), ()]


@pytest.mark.parametrize("kind", ["residual", "sandwich", "clustered"])
def test_weighted_least_squares_matches_statsmodels_at_any_scale_of_the_weights(kind):
    ours, theirs = KINDS.get(kind, ({}, {}))
    ours = {"kind": "sandwich"} if kind == "sandwich" else ours
    found = fitted(linear, extras=Extras(weights=1e3 * WEIGHTS), **ours)
    assert_same_table(found, sm.WLS(Y, X, WEIGHTS).fit(**theirs))


def test_a_likelihoods_weights_count_rows_and_a_weight_of_zero_drops_one():
    found = fitted(logistic, data=(X, LABELS), extras=Extras(weights=WEIGHTS), kind="likelihood")
    rows = np.repeat(np.arange(200), WEIGHTS.astype(int))
    assert_same_table(found, sm.Logit(LABELS[rows], X[rows]).fit(disp=0))
    kept, extras = GROUPS > 9, Extras(weights=GROUPS > 9)
    assert_same_table(fitted(linear, extras=extras), sm.OLS(Y[kept], X[kept]).fit())
    expected = sm.OLS(Y[kept], X[kept]).fit(cov_type="cluster", cov_kwds={"groups": GROUPS[kept]})
    assert_same_table(fitted(linear, extras=extras, clusters=GROUPS), expected)


def test_a_curve_matches_curve_fit_with_relative_and_with_absolute_errors():
    assert_allclose(fitted(decay, START, (T, CURVE)).covariance, by_curve_fit(), 1e-5)
    sigma = 0.03 + T / 50
    for kind, absolute in (("residual", False), ("likelihood", True)):
        found = fitted(decay, START, (T, CURVE), Extras(weights=sigma**-2), kind=kind)
        assert_allclose(found.covariance, by_curve_fit(sigma=sigma, absolute_sigma=absolute), 1e-5)


def test_residuals_are_counted_whatever_their_shape():
    expected = sm.OLS(Y, X).fit()
    closed = jaxgd.least_squares(lambda w: [X[:50] @ w - Y[:50], X[50:] @ w - Y[50:]])
    assert_same_table(fitted(closed, data=None), expected)
    assert_same_table(fitted(closed, data=None, kind="sandwich"), robust())
    pairs = X.reshape(100, 2, 3), Y.reshape(100, 2)
    assert_same_table(fitted(jaxgd.per_example(linear), data=pairs), expected)
    assert_same_table(fitted(lambda *a: 7 * squared(*a), kind="residual"), expected)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_scalar_loss_is_answered_once_its_reduction_is_known(reduction):
    loss = lambda w, x, y: getattr(jnp, reduction)(logistic(w, x, y))
    result, model = jaxgd.minimize(loss, ZEROS, (X, LABELS)), sm.Logit(LABELS, X)
    assert_same_table(
        uncertainty(loss, result, (X, LABELS), reduction=reduction), model.fit(disp=0)
    )
    found = uncertainty(loss, result, (X, LABELS), reduction=reduction, kind="sandwich")
    assert_same_table(found, model.fit(disp=0, cov_type="HC0"))
    with pytest.raises(ValueError, match="may be a sum or a mean"):
        uncertainty(loss, result, (X, LABELS))
    other = {"sum": "mean", "mean": "sum"}[reduction]
    with pytest.raises(ValueError, match=f"not the {other} of its values on single rows"):
        uncertainty(loss, result, (X, LABELS), reduction=other, kind="sandwich")


def test_rows_that_depend_on_earlier_ones_have_their_true_scores(monkeypatch):
    loss = lambda w, y: (y - w[0] - w[1] * jnp.pad(y[:-1], (1, 0))) ** 2
    lagged = np.c_[np.ones(200), np.r_[0, Y[:-1]]]
    clustered = sm.OLS(Y, lagged).fit(**KINDS["clustered"][1])
    for largest in (scores._LARGEST_BLOCK, 0):
        monkeypatch.setattr(scores, "_LARGEST_BLOCK", largest)
        assert_same_table(fitted(loss, np.zeros(2), Y), robust(lagged))
        assert_same_table(fitted(loss, np.zeros(2), Y, clusters=GROUPS), clustered)


@pytest.mark.slow
def test_the_sandwich_of_a_curve_is_the_same_in_every_mode_of_differentiation():
    @jax.custom_vjp
    def exp(x):
        return jnp.exp(x)

    looped = jax.custom_vjp(lambda x: exp(x))
    twice = lambda g: jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, c[1]), (0, g))[1]
    exp.defvjp(lambda x: (jnp.exp(x), jnp.exp(x)), lambda value, g: (g * value,))
    looped.defvjp(lambda x: (jnp.exp(x), jnp.exp(x)), lambda value, g: (twice(g) * value,))
    by = lambda exp: lambda p, t, y: (p[0] * exp(-p[1] * t) + p[2] - y) ** 2
    result = jaxgd.minimize(decay, START, (T, CURVE))
    jacobian = jax.jacfwd(by(jnp.exp))(result.params, T, CURVE)
    inverse = np.linalg.inv(jax.hessian(lambda p: by(jnp.exp)(p, T, CURVE).sum())(result.params))
    for loss in (by(exp), by(looped), jaxgd.per_example(by(looped))):
        found = uncertainty(loss, result, (T, CURVE))
        assert_allclose(found.covariance, inverse @ jacobian.T @ jacobian @ inverse, 1e-5)


class OnDisk:
    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, rows):
        return self.array[rows]


class Batches:
    def __iter__(self):
        return ((X[at : at + 64], Y[at : at + 64]) for at in range(0, 200, 64))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [row_squared, squared])
def test_every_form_of_data_gives_the_same_errors(loss, monkeypatch):
    monkeypatch.setattr(scores, "_CHUNK_ELEMENTS", 500)
    result, extras = jaxgd.minimize(loss, ZEROS, (X, Y)), Extras(chunk_size=64)
    clustered = sm.OLS(Y, X).fit(**KINDS["clustered"][1])
    for x in (OnDisk(X), scipy.sparse.csr_array(X), pd.DataFrame(X)):
        assert_same_table(uncertainty(loss, result, (x, Y), extras=extras), robust())
        found = uncertainty(loss, result, (x, Y), extras=extras, clusters=GROUPS)
        assert_same_table(found, clustered)
    for loader in (Batches(), iter(Batches())):
        assert_same_table(uncertainty(loss, result, loader), robust())
    with pytest.raises(ValueError, match="clusters cannot be matched to a loader"):
        uncertainty(loss, result, Batches(), clusters=GROUPS)


def test_a_batch_loss_that_was_fitted_in_batches_from_disk_is_read_in_chunks():
    data = OnDisk(X), Y
    result = jaxgd.minimize(squared, robust().params, data, batch_size=50, epochs=0)
    assert_same_table(uncertainty(squared, result, data), robust())


def test_sparse_rows_of_unequal_lengths():
    x = scipy.sparse.random_array((200, 30), density=0.06, rng=1).toarray()
    x[:40] += np.random.default_rng(2).normal(size=(40, 30)) * (np.arange(40) % 4 == 0)[:, None]
    for loss in (row_squared, squared):
        found = fitted(loss, np.zeros(30), (scipy.sparse.csr_array(x), Y))
        assert_allclose(found.standard_errors, robust(x).bse, 1e-6)


def test_clusters_may_be_any_labels():
    result = jaxgd.minimize(squared, ZEROS, (X, Y))
    errors = lambda labels: uncertainty(squared, result, (X, Y), clusters=labels).standard_errors
    words = [f"firm {group}" for group in GROUPS]
    pairs = [divmod(int(group), 5) for group in GROUPS]
    for labels in (words, np.array(words), pd.Series(words, dtype="category"), pairs):
        assert_allclose(errors(labels), errors(GROUPS))
    for labels, message in [
        (GROUPS[1:], "one label for each of 200 rows"),
        ([None, *words[1:]], "missing label"),
        (pd.Series([pd.NA, *words[1:]], dtype="string"), "missing label"),
        (np.r_[np.nan, GROUPS[1:]], "missing label"),
        (0 * GROUPS, "only one label"),
    ]:
        with pytest.raises(ValueError, match=message):
            errors(labels)


def test_frozen_leaves_and_bounds_are_marked_and_the_rest_are_conditional_on_them():
    loss = jaxgd.least_squares(lambda p, x, y: x @ p["w"] + p["b"] + 0 * p["n"] - y)
    x, start = np.c_[X[:, 1:], X[:, 1] ** 2], {"w": ZEROS, "b": 0.5, "n": 3, "name": "mine"}
    start["key"] = jax.random.key(0)
    limits = Constraints(frozen=["b", "n"], lower={"w": [-9, 0, 0.1]}, upper={"w": [9, 9, 0.1]})
    found = fitted(loss, start, (x, Y), constraints=limits)
    expected = sm.OLS(Y - 0.5 - 0.1 * x[:, 2], x[:, 0]).fit()
    assert found.names == ["b", "w[0]", "w[1]", "w[2]"]
    assert list(found.notes) == ["frozen", "", "at bound", "fixed"]
    assert_allclose(found.standard_errors["w"], [expected.bse[0], np.nan, 0])
    assert [found.standard_errors[key] for key in ("b", "n", "name")] == [0, 0, "mine"]
    derived = found.of(lambda p: [p["w"][0] + p["w"][1], 2 * p["w"][1], p["b"]])
    assert_allclose(derived.standard_errors, [expected.bse[0], np.nan, 0])


def test_a_simplex_has_the_multinomials_covariance():
    counts = np.array([[30.0, 50, 20, 0], [10, 10, 30, 50]])
    loss = lambda p: -(counts * jnp.log(jnp.where(counts > 0, p, 1))).sum()
    limits = Constraints(simplex=True)
    found = fitted(loss, np.full((2, 4), 0.25), None, constraints=limits, reduction="sum")
    blocks = [(np.diag(p) - np.outer(p, p)) / 100 for p in counts / 100]
    expected = scipy.linalg.block_diag(*blocks)
    expected[3] = expected[:, 3] = np.nan
    assert_allclose(found.covariance, expected, 1e-6, 1e-12)
    assert list(found.notes) == ["constrained"] * 3 + ["at bound"] + ["constrained"] * 4
    assert found.of(lambda p: p[1].sum()).standard_errors < 1e-12


@pytest.mark.slow
def test_a_linear_equality_and_an_active_inequality_match_restricted_least_squares():
    limits = Constraints(equality=lambda w: w[0] - 1, inequality=lambda w: [-w[1] - w[2], w[1] + 9])
    fit = lambda y: jaxgd.minimize(linear, ZEROS, (X, y), constraints=limits)
    result, error = fit(Y), sm.OLS(Y - 1, X[:, 1] - X[:, 2]).fit().bse[0]
    found = uncertainty(linear, result, (X, Y))
    assert_allclose(found.standard_errors, [0, error, error], 1e-6)
    assert list(found.notes) == ["fixed", "constrained", "constrained"]
    assert repr(found).endswith("Active constraints: equality(params), inequality(params)[0].")
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), result, fit(Y - 3 * X[:, 1]))
    both = uncertainty(linear, stacked, datasets=[(X, Y), (X, Y - 3 * X[:, 1])])
    free = sm.OLS(Y - 1, X[:, 1:]).fit().bse
    assert_allclose(both.standard_errors, [[0, error, error], [0, *free]], 1e-6)
    restored = pickle.loads(pickle.dumps(result))
    with pytest.raises(ValueError, match="does not hold the fit's constraints"):
        uncertainty(linear, restored, (X, Y))
    assert repr(uncertainty(linear, restored, (X, Y), constraints=limits)) == repr(found)


def test_a_curved_constraint_gives_the_errors_of_a_model_that_builds_it_in():
    limits = Constraints(equality=lambda w: w[1] ** 2 + w[2] ** 2 - 1)
    found = fitted(squared, np.ones(3), constraints=limits)
    on_circle = lambda p: jnp.array([p[0], jnp.cos(p[1]), jnp.sin(p[1])])
    by_angle = fitted(lambda p, x, y: squared(on_circle(p), x, y), np.zeros(2))
    assert_allclose(found.covariance, by_angle.of(on_circle).covariance, 1e-5)


def test_a_positive_parameter_that_vanishes_is_at_its_bound():
    loss = jaxgd.least_squares(lambda p, x, y: x[:, :2] @ p["w"] + p["v"] * x[:, 2] - y)
    expected = sm.OLS(Y, X[:, :2]).fit()
    start, limits = {"w": expected.params, "v": 1e-14}, Constraints(positive="v")
    result = jaxgd.minimize(loss, start, (X, Y), constraints=limits, epochs=0)
    found = uncertainty(loss, result, (X, Y))
    assert list(found.notes) == ["at bound", "", ""]
    assert_allclose(found.standard_errors["w"], expected.bse)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("loss", "y"), [(linear, Y), (logistic, LABELS)])
def test_collinear_dummies_are_named_while_the_others_keep_their_errors(loss, y, dtype):
    x = np.c_[X[:, :2], np.eye(3)[GROUPS % 3], np.zeros(200)]
    found = fitted(loss, np.zeros(6, dtype), (x.astype(dtype), y.astype(dtype)))
    model = sm.OLS if loss is linear else sm.Logit
    expected = model(y, x[:, :4]).fit(**({} if loss is linear else {"cov_type": "HC0", "disp": 0}))
    assert_allclose(found.standard_errors, [np.inf, expected.bse[1], *[np.inf] * 4], 1e-4)
    assert list(found.notes == "not identified") == [True, False, True, True, True, True]
    contrast = found.of(lambda w: w[2] - w[4])
    assert_allclose(contrast.standard_errors, expected.bse[2], 1e-4)


@pytest.mark.slow
@given(st.integers(0, 10**6), st.sampled_from([np.float32, np.float64]))
def test_only_the_product_of_two_factors_is_identified(seed, dtype):
    loss = lambda p, x, y: (p[0] * p[1] * x[:, 1] + p[2] - y) ** 2
    rng = np.random.default_rng(seed)
    y = Y + rng.normal(size=200)
    found = fitted(loss, rng.uniform(0.3, 3, 3).astype(dtype), (X.astype(dtype), y.astype(dtype)))
    expected = robust(X[:, :2], y).bse
    assert_allclose(found.standard_errors, [np.inf, np.inf, expected[0]], 1e-3)


@given(st.lists(st.integers(-6, 6), min_size=4, max_size=4))
def test_errors_follow_the_units_of_the_parameters_and_ignore_those_of_the_loss(powers):
    *units, size = 10.0 ** np.array(powers)
    loss = lambda w, x, y, size: size * squared(w, x, y)
    found = fitted(loss, data=(X * units, Y), extras=Extras(args=(np.array(size),)))
    assert_allclose(found.standard_errors * units, robust().bse, 1e-6)


@pytest.mark.parametrize("degree", [1, 2, 3, 5])
@pytest.mark.parametrize("offset", [0, 3, 100, 2000])
def test_float32_is_right_or_refused(degree, offset):
    x = (offset + 2 * X[:, 1:2]) ** np.arange(degree + 1)
    x /= abs(x).max(0)
    exact = np.linalg.lstsq(x, Y)[0]
    data = x.astype(np.float32), Y.astype(np.float32)
    result = jaxgd.minimize(linear, exact.astype(np.float32), data, epochs=0)
    try:
        found = uncertainty(linear, result, data)
    except ValueError as error:
        assert "float64" in str(error) and np.linalg.cond(x) > 1e5
    else:
        deviation = np.linalg.norm(x @ exact - Y) / (199 - degree) ** 0.5
        errors = np.linalg.norm(np.linalg.inv(np.linalg.qr(x)[1]), axis=1) * deviation
        assert_allclose(found.standard_errors, errors, 5e-3)


def test_the_delta_method_gives_a_band_and_composes():
    found, grid = fitted(linear), np.c_[np.ones(5), np.linspace(-2, 2, 5), np.zeros(5)]
    band, expected = found.of(lambda w: grid @ w), sm.OLS(Y, X).fit()
    assert_allclose(np.transpose(band.interval()), expected.get_prediction(grid).conf_int())
    w, ratio = expected.params, found.of(lambda w: {"a": w[1:]}).of(lambda v: v["a"][0] / v["a"][1])
    slope = np.array([0, 1 / w[2], -w[1] / w[2] ** 2])
    assert_allclose(ratio.standard_errors**2, slope @ expected.cov_params() @ slope)
    assert ratio.names == ["value"]
    with pytest.raises(TypeError, match="real floats"):
        found.of(lambda w: w > 0)


def test_the_table_prints_escapes_its_names_and_pickles():
    found = fitted(linear, names=["<b>one</b>", "a & b", "c"])
    lines = repr(found).splitlines()
    assert lines[1].split()[:3] == [
        "<b>one</b>",
        f"{found.estimates[0]:.6g}",
        f"{found.standard_errors[0]:.4g}",
    ]
    assert lines[-1] == "Residual standard errors, with 197 degrees of freedom."
    assert "<b>" not in found._repr_html_() and "<th>a &amp; b</th>" in found._repr_html_()
    assert repr(pickle.loads(pickle.dumps(found))) == repr(found)
    assert fitted(linear, names={"params": pd.Index([7, 8, 9])}).names == ["7", "8", "9"]
    with pytest.raises(ValueError, match="must have 3 names"):
        fitted(linear, names=["a"])
    with pytest.raises(ValueError, match="level must be between"):
        found.interval(95)


@pytest.mark.slow
def test_a_point_that_is_not_a_minimum_is_refused_whatever_its_status():
    converged = jaxgd.minimize(squared, ZEROS, (X, Y))
    with pytest.raises(ValueError, match=r"standard errors from one\. Give the loss and the data"):
        uncertainty(squared, converged, (X[:100], Y[:100]))
    rough = jaxgd.minimize(squared, ZEROS, (X, Y), batch_size=8, learning_rate=0.1, epochs=3)
    with pytest.raises(ValueError, match=r"Finish the fit from result\.params with all the rows"):
        uncertainty(squared, rough, (X, Y))
    assert_same_table(fitted(squared, rough.params), robust())
    rate = optax.cosine_decay_schedule(0.05, 4000)
    fine = jaxgd.minimize(squared, ZEROS, (X, Y), batch_size=50, learning_rate=rate, max_steps=4000)
    assert_allclose(uncertainty(squared, fine, (X, Y)).standard_errors, robust().bse, 1e-3)


def test_a_saddle_is_refused():
    residuals = lambda p, x, y: p[0] * p[1] * x[:, 1] + p[2] - y
    start = np.array([0, 0, Y.mean()])
    for loss in (jaxgd.least_squares(residuals), lambda *a: residuals(*a) ** 2):
        result = jaxgd.minimize(loss, start, (X, Y), epochs=0)
        with pytest.raises(ValueError, match="at a saddle"):
            uncertainty(loss, result, (X, Y))


@pytest.mark.parametrize("ridge", [0, 0.1])
def test_a_minimum_on_a_kink_is_refused(ridge):
    y = np.sort(Y[:199]) - np.median(Y[:199])
    loss = lambda m, y: abs(y - m) + ridge * m**2
    result = jaxgd.minimize(loss, 0.0, y, epochs=0)
    with pytest.raises(ValueError, match="kink"):
        uncertainty(loss, result, y)


def test_a_huber_loss_is_smooth_enough():
    found = fitted(lambda w, x, y: optax.losses.huber_loss(x @ w - y))
    errors = X @ found.estimates - Y
    inverse, pulls = np.linalg.inv(X.T * (abs(errors) < 1) @ X), X.T * np.clip(errors, -1, 1)
    assert_allclose(found.covariance, inverse @ pulls @ pulls.T @ inverse)


@pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
def test_separable_classes_are_refused():
    data = X, (X[:, 1] > 0) * 1.0
    for options in ({}, {"stop": jaxgd.stop.target_loss(1e-6)}):
        result = jaxgd.minimize(logistic, ZEROS, data, **options)
        for kind in ("likelihood", "sandwich"):
            with pytest.raises(ValueError, match=r"running away|not at a minimum|found none"):
                uncertainty(logistic, result, data, kind=kind)


def test_what_has_no_standard_errors_is_refused_with_its_remedy():
    unfitted = lambda loss, start=ZEROS, **options: jaxgd.minimize(
        loss, start, (X, Y), epochs=0, learning_rate=0.1, **options
    )
    noisy = lambda w, x, y, key: squared(w, x, y)
    plain, wide = unfitted(squared), lambda w, x, y: squared(w[:3], x, y)
    for result, options, message in [
        (unfitted(squared, constraints=Constraints(l1=0.1)), {}, "An l1 penalty"),
        (unfitted(squared, constraints=Constraints(project=abs)), {}, "project= or prox="),
        (unfitted(noisy, extras=Extras(key=True)), {}, "takes a key"),
        (unfitted(wide, np.zeros(5000)), {}, "too many for a dense covariance"),
        (plain, {"kind": "robust"}, "kind must be one of"),
        (plain, {"reduction": "none"}, "reduction must be"),
        (plain, {"kind": "residual", "clusters": GROUPS}, "clusters are for"),
        (plain, {"datasets": [(X, Y)]}, "but not both"),
    ]:
        with pytest.raises(ValueError, match=message):
            uncertainty(squared, result, (X, Y), **options)
    with pytest.raises(ValueError, match="Pass it again"):
        uncertainty(squared, plain)
    with pytest.raises(ValueError, match="no more observations than parameters"):
        fitted(linear, data=(X[:3], Y[:3]))
    with pytest.raises(ValueError, match="but the loss is negative"):
        fitted(poisson, data=(X, COUNTS), kind="residual")
    with pytest.raises(TypeError, match="what minimize or sweep returned"):
        uncertainty(squared, ZEROS, (X, Y))
    with pytest.raises(TypeError, match="cannot run inside jit"):
        jax.jit(lambda result: uncertainty(squared, result, (X, Y)))(plain)


@pytest.mark.slow
def test_a_result_remembers_its_terms_through_jit_and_pickle_but_holds_no_data():
    loss = lambda w, x, y, columns, how: squared(w, x[:, :columns], how["sign"] * y)
    extras, limits = Extras(args=(3, {"sign": -1.0}), weights=WEIGHTS), Constraints(upper=0.0)
    options = {"extras": extras, "constraints": limits} | DESCENT
    fit = lambda x, y: jaxgd.minimize(loss, ZEROS, (x, y), **options)
    expected = [*sm.WLS(Y, X[:, :2], WEIGHTS).fit(cov_type="HC0").bse, np.nan]
    for result in (pickle.loads(pickle.dumps(fit(X, Y))), jax.jit(fit)(X, Y)):
        assert_allclose(uncertainty(loss, result, (X, Y)).standard_errors, expected, 1e-6)

    large = np.zeros(10**5)
    loss, extras = lambda w, x, y, more: squared(w, x, y) + more.sum(), Extras(args=(large,))
    result = jaxgd.minimize(loss, ZEROS, (X, Y), extras=extras)
    assert max(map(np.size, jax.tree.leaves(result))) < large.size
    with pytest.raises(ValueError, match="Pass the fit's extras= again"):
        uncertainty(loss, result, (X, Y))
    assert_same_table(uncertainty(loss, result, (X, Y), extras=extras), robust())


def test_a_loaded_result_needs_its_structure_and_constraints(tmp_path):
    jaxgd.minimize(squared, ZEROS, (X, Y), checkpoint=tmp_path)
    with pytest.raises(ValueError, match="like=params"):
        uncertainty(squared, jaxgd.load(tmp_path), (X, Y))
    result = jaxgd.load(tmp_path, like=ZEROS)
    with pytest.raises(ValueError, match="does not hold the fit's constraints"):
        uncertainty(squared, result, (X, Y))
    assert_same_table(uncertainty(squared, result, (X, Y), constraints=Constraints()), robust())


def test_a_first_call_after_a_fit_compiles_at_most_the_scores(compiles):
    data = X[:77], Y[:77]
    for loss, expected in ((linear, 0), (squared, 1)):
        result = jaxgd.minimize(loss, ZEROS, data)
        compiles.clear()
        uncertainty(loss, result, data)
        assert len(compiles) == expected


def test_strict_promotion_changes_nothing():
    with jax.numpy_rank_promotion("raise"):
        found = fitted(
            row_squared, extras=Extras(weights=WEIGHTS), constraints=Constraints(lower=-9)
        )
        assert_allclose(found.of(lambda w: 2 * w).standard_errors, 2 * found.standard_errors)


def test_intervals_cover_the_truth_as_often_as_they_claim():
    rng, truth, runs = np.random.default_rng(1), np.array([2, 0.7, 0.3]), 2000
    t, clean = np.broadcast_to(T[::4], (runs, 10)), truth[0] * np.exp(-truth[1] * T[::4]) + truth[2]
    y = clean + rng.normal(0, 0.02, (runs, 10))
    results = jaxgd.sweep(decay, truth, datasets=(t, y))
    lower, upper = uncertainty(decay, results, datasets=(t, y)).interval(0.9)
    # Normal quantiles would cover 85.6%, and three binomial deviations are 2%.
    assert_allclose(((lower < truth) & (truth < upper)).mean(0), 0.9, atol=0.02)


@pytest.mark.slow
def test_many_runs_match_each_alone_and_those_that_fail_are_marked():
    y = np.stack([Y, -Y, Y * np.nan, Y[::-1]])
    weights, lower = np.stack([WEIGHTS, WEIGHTS[::-1]] * 2), np.array([-9, -9, -9, 0.0])

    def fit(y, weights, lower):
        options = {"extras": Extras(weights=weights), "constraints": Constraints(lower=lower)}
        return jaxgd.minimize(squared, ZEROS, (X, y), **options, **DESCENT)

    results, x = jax.vmap(fit)(y, weights, lower), np.broadcast_to(X, (4, *X.shape))
    for options in ({}, {"kind": "likelihood"}, {"clusters": GROUPS}):
        found = uncertainty(squared, results, datasets=(x, y), **options)
        assert list(found.failed) == [False, False, True, False]
        assert np.isnan(found.standard_errors[2]).all() and set(found.notes[2]) == {"diverged"}
        for run in (0, 1, 3):
            alone = uncertainty(
                squared, fit(y[run], weights[run], lower[run]), (X, y[run]), **options
            )
            pd.testing.assert_frame_equal(found[run].to_frame(), alone.to_frame(), rtol=1e-5)
    assert found.covariance.shape == (4, 3, 3) and len(found.to_frame()) == 12
    assert_allclose(found.of(lambda w: 2 * w[0]).standard_errors, 2 * found.standard_errors[:, 0])
    assert "of 4 runs, of which 1 failed" in repr(found)
    with pytest.raises(ValueError, match="4 runs, but datasets has 2"):
        uncertainty(squared, results, datasets=(x[:2], y[:2]), extras=Extras())
    with pytest.warns(UserWarning, match="No run has standard errors"):
        uncertainty(squared, results, (X, 3 * Y))


@pytest.mark.slow
def test_runs_that_share_their_data():
    results = jaxgd.sweep(squared, ZEROS, (X, Y), **DESCENT | {"learning_rate": [1e-4, 0.5]})
    found = uncertainty(squared, results, (X, Y))
    assert list(found.notes[:, 0]) == ["not a minimum", ""]
    assert_same_table(found[1], robust())
    in_chunks = uncertainty(squared, results, (X, Y), extras=Extras(chunk_size=64))
    assert_same_table(in_chunks[1], robust())
    assert_same_table(uncertainty(squared, results[1], (X, Y)), robust())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "lengths"), [(linear, [31, 200, 31]), (jaxgd.per_example(linear), [20, 31, 200, 150])]
)
def test_data_sets_of_any_lengths(loss, lengths):
    datasets, weights = [(X[:n], Y[:n]) for n in lengths], [WEIGHTS[:n] for n in lengths]
    models = [sm.WLS(y, x, w) for (x, y), w in zip(datasets, weights)]
    extras = Extras(weights=weights)
    results = jaxgd.sweep(loss, ZEROS, datasets=datasets, extras=extras)
    kinds = {"residual": "nonrobust", "sandwich": "HC0", "likelihood": "fixed scale"}
    for kind, theirs in kinds.items():
        found = uncertainty(loss, results, datasets=datasets, kind=kind, extras=extras)
        expected = [model.fit(cov_type=theirs).bse for model in models]
        assert_allclose(found.standard_errors, expected)
    with pytest.raises(ValueError, match="Pass the fit's extras= again"):
        uncertainty(loss, results, datasets=datasets)


@pytest.mark.slow
def test_a_sweep_remembers_each_runs_data_set_weights_and_bounds():
    datasets, weights = (X.reshape(4, 50, 3), Y.reshape(4, 50)), WEIGHTS.reshape(4, 50)
    options = {"extras": Extras(weights=weights), "constraints": Constraints(lower=0)}
    results = jaxgd.sweep(linear, ZEROS, datasets=datasets, seed=[0, 1], **options)
    each = [sm.WLS(y, x[:, :2], w).fit().bse for x, y, w in zip(*datasets, weights)]
    expected = np.c_[each * 2, np.full(8, np.nan)]
    assert_allclose(uncertainty(linear, results, datasets).standard_errors, expected)
    assert_allclose(uncertainty(linear, results[5:], datasets).standard_errors, expected[5:])
    alone = uncertainty(linear, results[6], (datasets[0][2], datasets[1][2]))
    assert_allclose(alone.standard_errors, expected[6])


def lanczos_spread_once_rounded(fit, near):
    """The exact residual deviation for the data as float64 holds it, over the certified one."""
    terms = [(Decimal(size), Decimal(rate)) for size, rate in near.reshape(3, 2).tolist()]
    exact = [
        float(sum(size * (-rate * Decimal(x)).exp() for size, rate in terms) - Decimal(y))
        for x, y in zip(np.ravel(fit.x).tolist(), fit.y.tolist())
    ]
    least = np.linalg.lstsq(jax.jacfwd(fit.model)(near, fit.x), exact)[1][0]
    return (least / fit.sum_of_squares) ** 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", [*nist.MODELS, "Filip", "Longley", "Pontius", "Wampler5"])
def test_nists_certified_deviations(name, reference):
    fit = nist.linear(name) if name in nist.LINEAR else nist.nonlinear(name)
    loss = jaxgd.least_squares(lambda b, x, y: fit.model(b, x) - y)
    found = fitted(loss, fit.starts[-1], (fit.x, fit.y))
    ratios = found.standard_errors / nist.deviations(name)
    if name == "Lanczos1":  # its residuals are 1e-13, of which float64 keeps three digits
        assert_allclose(ratios, ratios[0], 1e-6)
        assert_allclose(ratios, lanczos_spread_once_rounded(fit, found.estimates), 1e-3)
    else:
        assert_allclose(ratios, 1, 1e-6)
    assert_array_equal(found.notes, "")

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxgd
from benchmarks.problems import kinked
from jaxgd import Constraints, ConvergenceWarning, Status, minimize
from jaxgd._objective import kinks
from jaxgd._staging.smoothness import Dependence, dependence
from jaxgd._staging.traced import trace
from tests.common import assert_same_run, q

relu = jax.nn.relu
X, Y = kinked.table(np.random.default_rng(5), 41, 3, "plain")
SIGNS = np.sign(Y - np.median(Y) + 1e-3)


def assert_solved(fit, **options):
    result = fit.solve(**options)
    assert result.converged and fit.error(result.params) < 1e-5, fit.name
    return result


def nesterov(x):
    return abs(x[0] - 1) / 4 + abs(x[1:] - 2 * abs(x[:-1]) + 1).sum()


def svm(w, x, y, ridge=0.05):
    return kinked.hinge(w, x, y) + ridge * w @ w


@pytest.mark.slow
@pytest.mark.parametrize("is_float64", [False, True])
def test_linear_programmes(is_float64):
    with jax.enable_x64(is_float64):
        for fit in kinked.generated(2, [(41, 3)]):
            assert assert_solved(fit).steps < 60


@pytest.mark.slow
def test_stackloss_engel_and_a_thousand_rows():
    pytest.importorskip("statsmodels")
    table = kinked.table(np.random.default_rng(2), 1000, 10, "unscaled")
    for fit in (*kinked.classics(), kinked.Fit("1000 x 10", kinked.pinball, *table)):
        assert assert_solved(fit).steps < 60


@pytest.mark.slow
@given(*[st.floats(-6, 6)] * 4)
def test_any_units(of_loss, first, second, third):
    assert_solved(
        kinked.Fit("", kinked.absolute, X * 10 ** np.r_[first, second, third], Y * 10**of_loss)
    )


@pytest.mark.parametrize("name", ["newton", "bfgs", "lbfgs"])
def test_a_named_method(name):
    assert_solved(kinked.Fit(name, kinked.absolute, X, Y), optimizer=name)


def test_a_users_optimizer():
    rate = optax.exponential_decay(0.3, 1, 0.95)
    result = minimize(lambda x: abs(x - 3).sum() + 1, np.array([0.0, 1]), learning_rate=rate)
    assert result.converged
    assert_allclose(result.params, 3, rtol=1e-5)


def test_penalised_zeros_and_bounds_are_exact():
    sparse = assert_solved(kinked.Fit("", kinked.absolute, X * [1, 1, 0.01], Y, l1=0.05))
    assert sparse.params[2] == 0
    boxed = assert_solved(kinked.Fit("", kinked.absolute, X, X @ [3, -3, 0] + Y / 9, 0, -1, 1))
    assert list(boxed.params[:2]) == [1, -1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "start", "answer"),
    [
        (jnp.linalg.norm, [1, 2, -3], 0),
        (lambda x: 20 * jnp.linalg.norm(x) + q(x), [1, 2, -3], 0),
        (lambda x: abs(x).sum(), [0, 0], 0),
        (lambda x: abs(x - 3).sum() + 1e8, [0, 1], 3),
        (lambda x: abs(x - 1).sum() + 1, [1e6, -1e7], 1),
        (lambda x: 10 * abs(x[0] - x[1]) + q(x - np.array([0, 1])), [0, 1], 3.5),
        (nesterov, [0, -1], 1),
    ],
)
def test_known_minima(loss, start, answer):
    result = minimize(loss, np.array(start, float))
    assert result.converged
    assert_allclose(result.params, answer, atol=1e-3)


@pytest.mark.parametrize("ridge", [0, 1])
@pytest.mark.parametrize("start", [0.0, 2.0, 3.0])
def test_every_median_of_an_even_count_is_a_minimum(start, ridge):
    spread = lambda p: abs(p[0] - np.array([1.0, 2, 5, 9])).mean()
    result = minimize(lambda p: spread(p) + (q(p[1]) if ridge else 0), np.array([start, 0]))
    assert result.converged and 2 - 1e-5 <= result.params[0] <= 5 + 1e-5


def test_a_support_vector_machine_reaches_its_dual(x64):
    z, ridge = SIGNS[:, None] * X, 0.05
    dual = lambda a: ((v := a @ z) @ v / (4 * ridge) - a.sum(), z @ v / (2 * ridge) - 1)
    options = {"bounds": [(0, 1 / len(z))] * len(z), "options": {"ftol": 0, "gtol": 1e-12}}
    best = -scipy.optimize.minimize(dual, np.zeros(len(z)), jac=True, **options).fun
    result = minimize(svm, np.zeros(3), (X, SIGNS))
    assert result.converged
    assert_allclose(result.loss, best, rtol=1e-7)


def test_a_nonlinear_model_ignores_outliers():
    t = np.linspace(0, 4, 30)
    y = 3 * np.exp(-0.7 * t) + 0.5 + 2 * (np.arange(30) % 7 == 3)
    loss = lambda p, t, y: abs(p[0] * jnp.exp(-p[1] * t) + p[2] - y)
    result = minimize(loss, np.array([1.0, 1, 0]), (t, y))
    assert result.converged
    assert_allclose(result.params, [3, 0.7, 0.5], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "point"),
    [
        (lambda x: abs(x[0]) - abs(x[1]), [0, 0]),
        (nesterov, [0, -1]),
        (nesterov, [0.875, 0.75, 0.5, 0, -1]),
        (lambda x: x @ x - relu(x[2]) + 1, [0] * 4),
        (lambda x: x @ x - relu(x[2]) + 1, [0] * 100),
        (lambda x: abs(relu(x[0]) * relu(x[1]) * relu(x[2]) - 1), [0, 0, 0]),
        (lambda x: abs(x[0] - x[1]) - 1e-3 * x.sum() ** 2 + 1, [0, 0]),
        (lambda x: abs(x[0] - x[1]) + x.sum() ** 3 + 1, [0, 0]),
        (lambda x: abs(x[0] - x[1]) - (x.sum() - 2) ** 4 + 1, [1, 1]),
        (lambda x: abs(x[0] - x[1]) + 1e-4 * x[0] + 1, [1, 1]),
        (lambda x: 3 * abs(x[0] - x[1]) + abs(x[0] - 1.1) + 1e8, [1, 1]),
        (lambda x: abs(x[0] - x[1]) + jnp.exp(-x.sum()) + 1, [30, 30]),
        (lambda x: abs(x[0] - 1) + jnp.exp(-x[1]) + 1, [1, 2000]),
        (lambda x: abs(relu(x[0]) - 1) + abs(x[1]), [-1, 0]),
        (lambda x: jnp.where(x >= 1, x, -x), 1),
        (lambda x: -abs(x), 0),
    ],
)
def test_what_is_no_minimum_is_never_claimed(loss, point):
    held = {"optimizer": optax.set_to_zero(), "epochs": 12}
    assert minimize(loss, np.array(point, float), **held).status == Status.BUDGET


@pytest.mark.slow
def test_too_many_parameters_to_confirm_end_early_at_the_answer():
    fit = kinked.Fit("", kinked.absolute, *kinked.table(np.random.default_rng(0), 150, 70, "plain"))
    with pytest.warns(ConvergenceWarning, match="at a kink"):
        result = fit.solve()
    assert result.status == Status.STALLED and result.steps < 100
    assert fit.error(result.params) < 1e-5


@pytest.mark.parametrize(
    "of_residual",
    [
        lambda r: optax.huber_loss(r, delta=0.05),
        lambda r: relu(r) ** 2 + relu(-r) ** 2 / 9,
        lambda r: jnp.cosh(jnp.clip(r / 2, -30, 30)),
    ],
)
def test_a_smooth_loss_with_such_operations_keeps_newtons_steps(of_residual):
    fit = lambda **options: minimize(
        lambda w, x, y: of_residual(x @ w - y), np.full(3, 9.0), (X, Y), **options
    )
    assert fit().converged and fit().steps > 4
    assert_same_run(fit(), fit(optimizer="newton"))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jax.nn.softplus, False),
        (jax.nn.log_sigmoid, False),
        (jax.nn.log_softmax, False),
        (jax.nn.softmax, False),
        (jax.nn.logsumexp, False),
        (lambda x: jnp.logaddexp(x, 0), False),
        (lambda x: x * jnp.abs(np.arange(3.0)), False),
        (lambda x: jax.lax.fori_loop(0, 3, lambda _, x: jnp.sin(x), x), False),
        (relu, True),
        (jnp.sort, True),
        (jnp.linalg.norm, True),
        (lambda x: x * jax.lax.stop_gradient(jnp.sign(x)), True),
        (lambda x: jax.lax.scan(lambda c, v: (abs(c - v), c), 0.0, x)[0], True),
    ],
)
def test_which_functions_may_have_kinks(function, expected):
    found = dependence(trace(lambda x: function(x).sum(), np.zeros(3, np.float32)), 1)
    assert bool(found & (Dependence.KINKS | Dependence.JUMPS)) == expected


def test_a_loss_without_such_operations_never_looks_for_kinks(monkeypatch):
    monkeypatch.delattr(kinks, "sizes")
    assert minimize(lambda x: q(x) + jax.nn.softplus(x).sum(), np.zeros(2)).converged


@pytest.mark.parametrize("cut", [5, 10])
def test_resuming_and_checkpoints_change_nothing(tmp_path, cut):
    pytest.importorskip("orbax.checkpoint")
    fit = kinked.Fit("", kinked.absolute, X, Y, l1=0.01).solve
    whole, first = fit(), fit(max_steps=cut, checkpoint=tmp_path)
    assert whole.steps > cut
    assert_same_run(whole, fit(resume=first))
    assert_same_run(whole, fit(checkpoint=tmp_path))


def test_a_resumed_run_sees_new_data():
    first = kinked.Fit("", kinked.absolute, X, Y).solve(max_steps=10)
    assert_solved(kinked.Fit("", kinked.absolute, X, Y + 3 * X[:, 1]), resume=first)


@pytest.mark.slow
def test_under_jit_and_vmap():
    targets = np.stack([Y, Y[::-1], np.round(Y)])

    def fit(y):
        result = minimize(kinked.absolute, np.zeros(3), (X, y), constraints=Constraints(l1=0.05))
        return result.params, result.status

    with jax.numpy_rank_promotion("raise"):
        params, statuses = jax.jit(jax.vmap(fit))(targets)
    assert list(statuses) == [Status.CONVERGED] * 3
    for y, found in zip(targets, params):
        assert kinked.Fit("", kinked.absolute, X, y, l1=0.05).error(found) < 1e-5


@pytest.mark.slow
def test_the_derivative_of_a_fit_is_right_off_a_kink_and_nan_on_one():
    def shrunk(target):
        result = jaxgd.minimize(lambda x: (x - target) ** 2 / 2 + abs(x), 5.0)
        return result.params, result.status

    slope = jax.jit(jax.grad(shrunk, has_aux=True))
    (off, _), (on, status) = slope(3.0), slope(0.5)
    assert_allclose(off, 1, rtol=1e-5)
    assert status == Status.CONVERGED and np.isnan(on)

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxgd import ConvergenceWarning, Status, minimize, stop
from tests.common import (
    DATA,
    fit,
    least_squares,
    logistic,
    q,
    regression,
    rosenbrock,
    squared,
    squared_gradient,
)

quiet = pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")


def test_a_vanishing_step_is_not_convergence():
    faded = minimize(q, 0.0, learning_rate=optax.cosine_decay_schedule(0.01, 20), max_steps=500)
    assert faded.status == Status.BUDGET and abs(faded.params - 0.57) < 0.01
    for options in (
        {"optimizer": optax.MultiSteps(optax.sgd(0.1), 4)},
        {"learning_rate": lambda step: jnp.where(step < 50, 0, 0.1)},
    ):
        result = minimize(q, 0.0, **options)
        assert result.converged and abs(result.params - 3) < 1e-5


def test_a_gradient_small_beside_the_first_is_not_convergence():
    result = minimize(lambda x: x**4 + (x - 1) ** 2, 1000.0)
    assert result.converged and abs(result.params - 0.5897545) < 1e-4


@pytest.mark.parametrize("rate", [0.1, 0.003])
def test_working_precision_is_convergence(rate):
    result = minimize(lambda x: (x - 1000.1) ** 2, 0.0, learning_rate=rate, max_steps=10**9)
    assert result.converged and result.steps < 30 / rate
    assert abs(result.params - 1000.1) < 1e-4 / rate


def test_a_minimum_at_zero():
    result = minimize(lambda x: jnp.sum(x**2), np.array([1.0, -2.0]), learning_rate=0.1, epochs=200)
    assert result.converged and np.abs(result.params).max() < 1e-6
    centred = np.random.default_rng(0).normal(size=100)
    assert minimize(
        lambda m, y: (m - y) ** 2, 1.0, centred - centred.mean(), learning_rate=0.1
    ).converged


def test_weight_decay_runs_to_the_budget():
    result = minimize(
        q, 0.0, optimizer=optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1)), epochs=999
    )
    assert result.status == Status.BUDGET and abs(result.params - 6 / 2.1) < 1e-4


def test_only_a_budget_that_the_user_did_not_set_warns():
    with pytest.warns(ConvergenceWarning, match="budget") as caught:
        assert minimize(q, 0.0, learning_rate=1e-6).steps == 10_000
    assert caught[0].filename == __file__
    assert minimize(q, 0.0, learning_rate=0.1, epochs=500, stop=None).steps == 500


def test_mini_batches_converge_only_at_the_minimum_of_all_the_data():
    exact = fit(data=regression(noise=0), batch_size=10, learning_rate=0.1, epochs=2000)
    assert exact.converged and exact.epochs < 200
    assert fit(batch_size=10, learning_rate=0.1, epochs=2000, shuffle=False).status == Status.BUDGET


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, 32])
def test_divergence_ends_early_and_names_a_rate_that_works(size):
    x = np.arange(1000)
    loss = lambda p, x, y: (p[0] * x + p[1] - y) ** 2
    run = lambda rate: minimize(
        loss, np.zeros(2), (x, 2 * x + 1), learning_rate=rate, batch_size=size, epochs=100
    )
    with pytest.warns(ConvergenceWarning, match="learning rate, scale the features"):
        result = run(0.01)
    assert result.status == Status.DIVERGED and result.epochs < 6
    assert result.loss <= np.mean((2.0 * x + 1) ** 2) * 1.0001
    assert run(float(result.message.split("learning_rate=")[1].split()[0])).loss < 1


def test_slow_divergence_is_caught_while_finite(x64):
    with pytest.warns(ConvergenceWarning):
        result = minimize(q, 0.0, learning_rate=1.01, epochs=1000)
    assert result.status == Status.DIVERGED and result.steps < 400 and result.params == 0


def test_leaving_a_near_perfect_start_is_not_divergence():
    warm_up = optax.adam(optax.linear_schedule(0, 0.1, 50))
    assert minimize(q, 3.000001, optimizer=warm_up, epochs=300, stop=None).status == Status.BUDGET


@quiet
@pytest.mark.parametrize("options", [{"learning_rate": 0.1}, {}])
def test_what_is_not_finite_is_named_and_the_rate_is_not_blamed(options):
    x = DATA[0].copy()
    x[17, 2] = np.nan
    for result, expected, steps in [
        (minimize(lambda p: q(p["a"]), {"a": 0.0, "b": np.inf}, **options), "params['b']", 0),
        (fit(data=(x, DATA[1]), **options), "Row 17 of data[0]", 0),
        (fit(data=(x, DATA[1]), batch_size=10, **options), "Row 17 of data[0]", 5),
        (minimize(jnp.linalg.norm, np.zeros(2), **options), "gradient for params", 1),
        (minimize(jnp.log, -1.0, **options), "loss is not finite at the start", 0),
    ]:
        assert result.status == Status.DIVERGED and result.steps <= steps
        assert expected in result.message and "rate" not in result.message


@quiet
def test_a_last_step_out_of_the_domain_is_divergence():
    result = minimize(lambda x: x - jnp.log(x), 5.0, learning_rate=10.0, max_steps=1)
    assert (result.status, result.params) == (Status.DIVERGED, 5)


@pytest.mark.parametrize("offset", [1e8, -24.2, -1e-3])
@pytest.mark.parametrize("size", [2, 300])
def test_an_offset_does_not_move_the_answer(x64, offset, size):
    result = minimize(lambda x: rosenbrock(x) + np.float64(offset), np.full(size, 0.5))
    assert result.converged
    assert_allclose(result.params, 1, atol=1e-6)


def test_an_offset_that_hides_the_whole_loss_in_float32():
    for options in ({}, {"learning_rate": 0.01}):
        result = minimize(lambda x: q(x) + 1e8, 0.0, **options)
        assert result.converged and abs(result.params - 3) < 1e-3


@pytest.mark.slow
@quiet
@pytest.mark.parametrize(
    "loss", [logistic, lambda w, x, y: jnp.log(1 + jnp.exp((1 - 2 * y) * (x @ w)))]
)
@pytest.mark.parametrize("features", [3, 300])
def test_separable_classes_have_no_minimum(loss, features):
    x, y = regression(features=features)
    x = np.c_[x, np.ones(len(x))]
    assert not minimize(loss, np.zeros(features + 1), (x, 1.0 * (y > 0)), max_steps=1500).converged


@quiet
@pytest.mark.parametrize(
    "loss",
    [
        lambda x: 10 * jnp.abs(x[0] - x[1]) + q(x),
        lambda x: jnp.sum(jnp.abs(x - 3)),
        lambda x: jnp.sum(jnp.exp(-x)) + 1,
        lambda x: jnp.sum(x),
    ],
)
def test_kinks_and_endless_slopes_claim_no_false_minimum(loss):
    result = minimize(loss, np.array([0.0, 1.0]))
    assert not result.converged or np.allclose(result.params, 3, atol=1e-4)


@pytest.mark.parametrize("size", [2, 300])
def test_a_saddle_as_the_start(size):
    saddle = lambda x: jnp.sum(x[1:] ** 2) + (x[0] ** 2 - 1) ** 2
    assert minimize(saddle, np.zeros(size), learning_rate=0.1, epochs=50).status == Status.BUDGET
    escaped = minimize(saddle, np.zeros(size))
    assert escaped.converged and escaped.loss < 1e-9


@pytest.mark.parametrize(
    ("loss", "is_minimum"),
    [
        (jnp.cos, False),
        (lambda x: x**3, False),
        (lambda x: -(x**4), False),
        (lambda x: x**4, True),
        (jnp.square, True),
    ],
)
def test_a_stationary_start(loss, is_minimum):
    assert minimize(loss, 0.0, learning_rate=0.1, epochs=20).converged == is_minimum


def test_a_local_minimum_is_a_minimum():
    result = minimize(lambda x: (x**2 - 1) ** 2 + 0.3 * x, 2.0, learning_rate=0.01)
    assert result.converged and 0.9 < result.params < 1


@pytest.mark.slow
@pytest.mark.parametrize("turned", [False, True])
def test_a_loss_that_ignores_scale(turned):
    rng = np.random.default_rng(0)
    starts, axes = rng.uniform(0.5, 2, (20, 3)), np.linalg.qr(rng.normal(size=(3, 3)))[0]
    matrix = np.float32((axes * [3, 1, 2]) @ axes.T if turned else np.diag([3, 1, 2]))
    results = [minimize(lambda x: x @ matrix @ x / (x @ x), start) for start in starts]
    assert_allclose([result.loss for result in results], 1, rtol=1e-6)
    assert all(result.converged for result in results)


@quiet
def test_a_loss_without_a_floor_is_named():
    for options in ({}, {"learning_rate": 0.1}):
        assert "without limit" in minimize(lambda x: -(x**2), 1.0, **options).message


def test_an_unused_leaf_and_a_repeated_column():
    result = minimize(lambda p: q(p["used"]), {"used": 0.0, "unused": 7.0})
    assert result.converged and result.params["unused"] == 7
    x, y = DATA
    for options in ({}, {"learning_rate": 0.3}):
        result = minimize(squared, np.zeros(4), (np.c_[x, x[:, 0]], y), **options)
        assert result.converged
        assert_allclose(result.params, least_squares(np.c_[x, x[:, 0]], y), atol=1e-2)


@quiet
def test_a_saturated_start():
    loss = lambda x: (jnp.tanh(x) - 0.3) ** 2
    assert not minimize(loss, 40.0, learning_rate=0.1, epochs=50).converged
    result = minimize(loss, 40.0)
    assert result.converged and abs(result.params - np.arctanh(0.3)) < 1e-4
    flat = minimize(lambda x: 1 - jnp.exp(-((x - 1000) ** 2)), 0.0)
    assert flat.status == Status.STALLED and "flat" in flat.message


@pytest.mark.parametrize("wrong", [lambda x: 2 * (x - 2), lambda x: -2 * (x - 3)])
def test_a_wrong_gradient(wrong):
    with pytest.warns(ConvergenceWarning, match="grad disagrees"):
        assert minimize(q, 0.0, grad=wrong).status == Status.STALLED


def test_a_wrong_gradient_of_a_loss_that_autodiff_cannot_see():
    opaque = lambda x: jax.pure_callback(
        lambda x: np.float32((x - 3) ** 2), jax.ShapeDtypeStruct((), "float32"), x
    )
    run = lambda zero: minimize(
        opaque, 0.0, grad=lambda x: 2 * (x - zero), learning_rate=0.1, epochs=200
    )
    assert run(3.0).converged and not run(2.9).converged


@given(*[st.floats(-6, 6)] * 3, st.integers(1, 60))
def test_the_verdict_is_true_in_any_units(loss_unit, first_unit, second_unit, steps):
    units = np.float32(10) ** np.float32([[first_unit, second_unit]])
    loss = lambda x, units, size: size[0] * rosenbrock(x * units[0])
    result = minimize(loss, [-1.2, 1] / units[0], (units, [10**loss_unit]), max_steps=steps)
    assert np.allclose(result.params * units[0], 1, atol=1e-3) if result.converged else steps < 45


@pytest.mark.parametrize(
    ("rule", "steps"),
    [  # each step halves the distance to 3: loss 9 / 4**k, gradient 6 / 2**k, step 1.5 / 2**k
        (stop.step_size(0.1), 4),
        (stop.gradient_norm(0.1), 6),
        (stop.target_loss(0.01), 5),
        (stop.loss_change(0.01), 6),
        (stop.plateau(3, min_delta=1.0), 5),
        (stop.step_size(0.1) | stop.gradient_norm(0.1) | stop.converged(), 4),
        (stop.step_size(0.1) & stop.gradient_norm(0.1), 6),
    ],
)
def test_stop_rules(rule, steps):
    result = minimize(q, 0.0, learning_rate=0.25, stop=rule)
    assert (result.status, result.steps, result.params) == (Status.STOPPED, steps, 3 - 3 / 2**steps)


def test_rules_on_mini_batches_use_all_the_data():
    result = fit(batch_size=1, learning_rate=0.003, epochs=999, stop=stop.gradient_norm(0.05))
    assert result.status == Status.STOPPED
    assert 0.03 < np.linalg.norm(squared_gradient(np.asarray(result.params), *DATA)) <= 0.05


def test_a_looser_tolerance_stops_sooner(x64):
    loose, tight = (minimize(q, 0.0, learning_rate=0.01, stop=stop.converged(t)) for t in (1e-3, 0))
    assert loose.converged and loose.steps < tight.steps / 2
    assert abs(loose.params - 3) < 1e-2 and abs(tight.params - 3) < 1e-10

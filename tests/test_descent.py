"""The three modes against hand-derived NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status
from jaxgd._data import plan
from jaxgd._data.shuffle import shuffled
from tests.common import (
    DATA,
    START,
    assert_same_run,
    fit,
    q,
    regression,
    row_squared,
    squared,
    squared_gradient,
)


def test_the_tutorial_run(x64, tutorial):
    x, y = tutorial("data.txt")
    data = np.c_[np.ones(97), x], y
    result = jaxgd.minimize(row_squared, np.array([0, 0]), data, learning_rate=0.01, epochs=1000)
    assert_allclose(result.history.loss[0], 32.072733877455676, rtol=1e-13)
    assert_allclose(result.loss, 4.515955503078912, rtol=1e-12)
    assert_allclose(result.params, [-3.24140214, 1.1272942], atol=1e-8)
    assert (result.steps, len(result.history), result.status) == (1000, 1000, Status.BUDGET)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "size", "shuffle", "loss", "grad"),
    [
        (50, None, True, squared, None),
        (50, 1, True, row_squared, None),
        (50, 7, False, squared, squared_gradient),
        (50, 10, True, lambda *a: squared(*a).mean(), None),
        (20011, 3, True, row_squared, None),
    ],
)
def test_each_mode_matches_numpy_step_for_step(x64, rows, size, shuffle, loss, grad):
    (x, y), rate = regression(rows), lambda step: 0.1 / (1 + 0.05 * step)
    options = {"batch_size": size, "shuffle": shuffle, "grad": grad, "stop": None, "path": True}
    result = fit(loss, (x, y), learning_rate=rate, epochs=3, seed=5, **options)

    w, step, history = START, 0, result.history
    for epoch in range(3):
        order = np.arange(rows)
        if shuffle:
            order = np.asarray(shuffled(jnp.uint32([0, 5]), jnp.int32(epoch), order, rows))
        assert_allclose(history.params[epoch], w, rtol=1e-6)
        total = 0
        for batch in np.split(order, range(size or rows, rows, size or rows)):
            total += squared(w, x[batch], y[batch]).sum()
            gradient = squared_gradient(w, x[batch], y[batch])
            w, step = w - rate(step) * gradient, step + 1
        found = history.loss[epoch], history.grad_norm[epoch], history.learning_rate[epoch]
        assert_allclose(found, [total / rows, np.linalg.norm(gradient), rate(step - 1)], rtol=1e-5)
    assert result.steps == step
    assert_allclose(result.params, w, rtol=1e-6)
    assert_allclose(result.loss, squared(w, x, y).mean(), rtol=1e-6)


def test_a_short_last_batch_is_weighted_by_its_rows_and_trained_on():
    options = {"batch_size": 2, "shuffle": False, "epochs": 1, "learning_rate": 1.0}
    loss = lambda w, value, slope: value + w * slope
    data = ([11.0, 9.0, 9.0], [0.0, 0.0, 1.0])
    result = jaxgd.minimize(loss, 0.0, data, **options)
    assert_allclose(result.history.loss, [29 / 3], rtol=1e-6)
    assert (result.params, result.steps) == (-1, 2)
    dropped = jaxgd.minimize(loss, 0.0, data, drop_last=True, **options)
    assert (dropped.params, dropped.steps, dropped.history.loss[0]) == (0, 1, 10)


def test_wide_rows_step_as_narrow_ones_do():
    wide = np.pad(DATA[0], ((0, 0), (0, 597))), DATA[1]
    options = {"batch_size": 7, "learning_rate": 0.1, "epochs": 2}
    result = jaxgd.minimize(row_squared, np.zeros(600), wide, **options)
    assert_allclose(result.params[:3], fit(**options).params, rtol=1e-5)


def test_a_short_batch_is_not_padded():
    loss = jaxgd.per_example(lambda w, x: (w - jnp.log(x)) ** 2)
    result = jaxgd.minimize(
        loss, 0.0, [1, 2, 3, 4, 5], batch_size=2, learning_rate=0.01, epochs=300
    )
    assert_allclose(result.params, np.log(120) / 5, atol=0.03)


def test_the_loss_is_measured_at_the_returned_parameters():
    result = jaxgd.minimize(q, 0.0, learning_rate=0.1, max_steps=1)
    assert_allclose([result.params, result.loss], [0.6, 2.4**2], rtol=1e-6)
    assert jaxgd.minimize(q, 0.0, learning_rate=0.1, max_steps=0).loss == 9


def test_the_budget_is_whichever_ends_first():
    run = lambda **budget: fit(batch_size=16, learning_rate=0.01, **budget)
    assert run(epochs=2, max_steps=100).steps == 8
    partial = run(epochs=5, max_steps=6)
    assert (partial.steps, partial.epochs, len(partial.history)) == (6, 1, 2)
    assert fit(batch_size=10**6, learning_rate=0.01, epochs=3).steps == 3


def test_maximize_reports_in_the_users_sign():
    hill, slope = lambda x: 5 - q(x), lambda x: -2 * (x - 3)
    result = jaxgd.maximize(hill, 0.0, learning_rate=0.1, grad=slope)
    assert result.converged and "maximum" in result.message
    assert_allclose([result.params, result.loss, result.history.loss[0]], [3, 5, -4], rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": optax.cosine_decay_schedule(0.01, 300)},
        {"batch_size": 7, "optimizer": optax.adam(0.01)},
        {"batch_size": 7},
    ],
)
def test_100_steps_and_100_more_equal_200(options):
    first = fit(max_steps=100, seed=3, **options)
    assert_same_run(
        fit(max_steps=100, resume=first, **options), fit(max_steps=200, seed=3, **options)
    )
    assert first.steps == 100


def test_resuming_under_a_changed_problem():
    done = jaxgd.minimize(q, 0.0, learning_rate=0.1)
    assert jaxgd.minimize(q, 0.0, learning_rate=0.1, resume=done).steps == done.steps
    moved = jaxgd.minimize(lambda x: jnp.sum((x - 7) ** 2), 0.0, learning_rate=0.1, resume=done)
    assert moved.converged and abs(moved.params - 7) < 1e-4
    with pytest.raises(ValueError, match="optimizer"):
        jaxgd.minimize(q, 0.0, optimizer=optax.adam(0.1), resume=done)
    with pytest.raises(ValueError, match="parameters"):
        jaxgd.minimize(q, np.zeros(2), learning_rate=0.1, resume=done)
    mid_epoch = fit(batch_size=16, learning_rate=0.01, max_steps=3)
    assert fit(batch_size=25, learning_rate=0.01, epochs=2, resume=mid_epoch).steps == 7


@pytest.mark.slow
def test_under_jit_and_vmap(compiles):
    run = lambda rate, seed: fit(batch_size=7, learning_rate=rate, epochs=4, seed=seed)
    alone = run(0.05, 2)
    jitted = jax.jit(run)(0.05, 2)
    assert_allclose(jitted.params, alone.params, rtol=1e-5)
    assert_allclose(jitted.history.loss, alone.history.loss, rtol=1e-5)
    many = jax.vmap(run)(jnp.array([0.01, 0.05, 1e4]), jnp.array([1, 2, 3]))
    assert_allclose(many.params[1], alone.params, rtol=1e-5)
    assert_array_equal(many.status, [Status.BUDGET, Status.BUDGET, Status.DIVERGED])


def test_history_can_be_read_inside_jit():
    losses = jax.jit(
        lambda: jaxgd.minimize(q, 0, learning_rate=0.25, epochs=3, stop=None).history.loss
    )()
    assert_allclose(losses[:3], [9, 9 / 4, 9 / 16])
    assert np.isnan(losses[3:]).all()


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, 3])
def test_the_unrolled_loop_of_gpus_takes_the_same_steps(monkeypatch, size):
    options = {"batch_size": size, "optimizer": optax.adam(0.01), "max_steps": 43}
    rolled = fit(**options)
    monkeypatch.setattr(plan, "unrolling", lambda *_: 4)
    unrolled = fit(callbacks=[jaxgd.Callback(lambda run: None, steps=5)], **options)
    assert unrolled.steps == 43
    assert_allclose(unrolled.params, rolled.params, rtol=1e-5)
    assert_allclose(unrolled.history.loss, rolled.history.loss, rtol=1e-5)


@pytest.mark.slow
def test_a_chunked_full_batch_gives_the_exact_gradient():
    x, y = (array.astype(np.float32) for array in regression(140_003, 128))
    result = jaxgd.minimize(row_squared, np.zeros(128), (x, y), learning_rate=1.0, epochs=1)
    assert_allclose(result.params, x.T.astype(float) @ y / len(y), rtol=1e-4, atol=1e-4)


def test_the_textbook_procedure(x64):
    expected = [10.0]
    while abs(0.2 * 2 * expected[-1]) >= 1e-3:
        expected.append(expected[-1] - 0.2 * 2 * expected[-1])
    steps, x = jaxgd.gradient_descent(10, lambda v: 2 * v, 0.2, 100)
    assert_allclose(steps, expected, rtol=1e-12)
    assert x == steps[-1]
    assert_allclose(jaxgd.gradient_descent(10, lambda v: np.array([2 * v]), 0.2, 100)[0], expected)
    assert_allclose(jaxgd.gradient_descent(10, lambda v: 2 * v, 0.2, 3)[0], expected[:4])
    assert_array_equal(jaxgd.gradient_descent([1, 2], lambda v: 0 * v, 0.2, 9)[0], [[1, 2]])
    assert_array_equal(jaxgd.gradient_descent(0, lambda v: -1, 1, 40_000)[0], np.arange(40_001))

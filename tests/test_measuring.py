"""A mini-batch loss is measured in batches of the training size, in stored order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd._data import dataset, plan
from tests.common import fit, regression, squared

X, Y = regression(1003)
STEPS = {"batch_size": 16, "learning_rate": 0.01, "epochs": 2}


def centred(w, x, y):
    errors = x @ w - y
    return ((errors - errors.mean()) ** 2).mean()


def by_hand(w, x, y, size=16):
    errors = np.split(x @ np.asarray(w, float) - y, range(size, len(y), size))
    return sum(len(batch) * batch.var() for batch in errors) / len(y)


@pytest.fixture(autouse=True)
def _several_groups(monkeypatch):
    monkeypatch.setattr(plan, "MB", 2**11)


@pytest.mark.slow
@pytest.mark.parametrize("vectorized", [True, False])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_batch_loss_never_sees_more_than_a_batch(on_disk, vectorized, monkeypatch, tmp_path):
    def loss(w, x, y):
        assert len(y) <= 16
        return centred(w, x, y)

    np.save(tmp_path / "x.npy", X)
    monkeypatch.setattr(dataset, "LOADED_UP_TO", 0)
    monkeypatch.setattr(plan, "vectorizes_gradients", lambda *_: vectorized)
    x = np.load(tmp_path / "x.npy", mmap_mode="r") if on_disk else X
    held_out = x[:500], Y[:500]
    rules = [jaxgd.stop.target_loss(0), jaxgd.stop.gradient_norm(1e-9)]
    result = fit(loss, (x, Y), validation=jaxgd.Validation(held_out), stop=rules, **STEPS)
    assert_allclose(result.loss, by_hand(result.params, X, Y), rtol=1e-5)
    assert_allclose(
        result.history.validation_loss[-1], by_hand(result.params, *held_out), rtol=1e-5
    )


def test_evaluate_is_batched_too():
    result = fit(data=(X, Y), extras=jaxgd.Extras(evaluate=centred), **STEPS)
    assert_allclose(result.loss, by_hand(result.params, X, Y), rtol=1e-5)


@pytest.mark.slow
def test_drop_last_spares_a_scalar_loss_the_short_batch():
    fixed_size = lambda w, x, y: centred(w, x.reshape(16, 3), y)
    result = fit(fixed_size, (X, Y), drop_last=True, **STEPS)
    assert_allclose(result.loss, by_hand(result.params, X[:992], Y[:992]), rtol=1e-5)
    result = fit(squared, (X, Y), drop_last=True, **STEPS)
    assert_allclose(result.loss, squared(result.params, X, Y).mean(), rtol=1e-5)


def test_a_loss_that_cannot_be_vectorized_is_measured():
    def loss(w, x, y):
        y = jax.pure_callback(lambda y: y, jax.ShapeDtypeStruct(y.shape, y.dtype), y)
        return centred(w, x, y)

    result = fit(loss, (X, Y), **STEPS)
    assert_allclose(result.loss, by_hand(result.params, X, Y), rtol=1e-5)


def test_heavy_independent_rows_are_measured_a_batch_at_a_time():
    heavy = plan.RowCost(data_bytes=100, working_bytes=2**28, flops=1e9, parameters=10**6)
    assert plan.measuring_chunk(10**5, 8, heavy, "cpu") == 8


def test_a_path_of_epochs_that_hold_one_batch():
    options = {"batch_size": 32, "drop_last": True, "shuffle": False, "path": True}
    result = jaxgd.minimize(
        lambda w, y: jnp.square(w - y), 0.0, np.arange(50.0), learning_rate=0.1, epochs=3, **options
    )
    assert_allclose(result.history.params[:3], 15.5 * (1 - 0.8 ** np.arange(3)), rtol=1e-6)

"""Validation and callbacks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Callback, Status, Validation, minimize
from tests.common import assert_same_run, fit, q

distance = lambda w, y: (w - y) ** 2


@pytest.mark.parametrize(("size", "rate"), [(None, 0.25), (1, (1 - 0.5**0.5) / 2)])
def test_early_stopping_returns_the_best_epoch(size, rate):
    # Epochs end at 4, 6, 7, 7.5, ...; the held-out target is 6.1.
    run = lambda patience: minimize(
        distance,
        0.0,
        [8, 8],
        batch_size=size,
        learning_rate=rate,
        validation=Validation([6.1], patience),
    )
    result = run(3)
    assert (result.status, result.epochs) == (Status.STOPPED, 5)
    assert_allclose([result.params, result.loss], [6, 4], rtol=1e-5)
    assert_allclose(result.history.validation_loss[:3], [2.1**2, 0.1**2, 0.9**2], rtol=1e-3)
    unhurried = run(None)  # the run converges at 8, but what it returns is not that point
    assert unhurried.status == Status.STOPPED and unhurried.params == result.params


def test_the_best_iterate_without_held_out_data():
    rate = lambda step: 0.25 + 0.8 * (step >= 2)
    result = minimize(q, 0.0, learning_rate=rate, epochs=6, validation=Validation())
    assert (result.params, result.steps) == (2.25, 6)


def test_callbacks_fire_exactly_and_change_nothing():
    options, steps, epochs = {"batch_size": 7, "learning_rate": 0.01, "epochs": 7}, [], []
    callbacks = [
        Callback(lambda run: steps.append(run.step), steps=13),
        Callback(lambda run: epochs.append((run.epoch, len(run.history))), epochs=3),
        lambda run: run.record(loss=run.loss, w=run.params),
    ]
    result = fit(callbacks=callbacks, **options)
    assert steps == [13, 26, 39, 52] and epochs == [(3, 3), (6, 6)]
    assert_same_run(result, fit(**options))
    at, values = result.history.metrics["w"]
    assert_array_equal(at, 8 * np.arange(1, 8))
    assert_array_equal(values[-1], result.params)
    assert_allclose(result.history.metrics["loss"][1][-1], result.loss)


def test_a_callback_stops_the_run():
    result = fit(
        batch_size=7, learning_rate=0.01, callbacks=[Callback(lambda run: run.stop(), steps=11)]
    )
    assert (result.status, result.steps) == (Status.STOPPED, 11)


@pytest.mark.parametrize("method", [{"learning_rate": 0.1}, {}])
def test_a_callback_replaces_the_data(method):
    swap = lambda run: run.step == 1 and run.replace(data=[5.0, 7.0])
    result = minimize(distance, 0.0, [1.0, 3.0], callbacks=[swap], **method)
    assert result.converged and abs(result.params - 6) < 1e-3


def test_a_callback_replaces_parameters_and_state():
    loss = lambda w, state: (w, state + 1)
    jump = Callback(lambda run: run.replace(params=10, state=run.state + 100), steps=3)
    result = minimize(
        loss, 0.0, extras=jaxgd.Extras(state=0), learning_rate=1, epochs=5, callbacks=[jump]
    )
    assert (result.params, result.state) == (8, 105)
    with pytest.raises(ValueError, match="must keep"):
        minimize(q, 0.0, learning_rate=0.1, callbacks=[lambda run: run.replace(params=np.zeros(2))])

"""An exception keeps its type, carries the run so far, and leaves a save."""

import pickle
import signal

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._data import dataset, streamed
from jaxgd._run import driver
from tests.common import DATA, assert_same_run, fit, squared

STEPS = {"batch_size": 10, "learning_rate": 0.01, "stop": None}
X, Y = DATA


@pytest.mark.parametrize("kind", [KeyError, SystemExit])
def test_a_callbacks_error_leaves_a_result_and_a_save(kind, tmp_path):
    def fail(run):
        if run.epoch == 3:
            raise kind("typo")

    with pytest.raises(kind, match="typo") as caught:
        fit(epochs=5, callbacks=[fail], checkpoint=tmp_path, **STEPS)
    sent_home = pickle.loads(pickle.dumps(caught.value))
    assert_same_run(sent_home.result, fit(epochs=3, **STEPS))
    assert jaxgd.load(tmp_path).steps == 15
    assert_same_run(fit(epochs=2, resume=caught.value.result, **STEPS), fit(epochs=5, **STEPS))


@pytest.mark.filterwarnings("error::jaxgd.ConvergenceWarning")
def test_a_warning_that_is_raised_carries_the_result():
    with pytest.raises(jaxgd.ConvergenceWarning) as caught:
        jaxgd.minimize(lambda x: -x, 0.0, learning_rate=1.0, stop=None)
    assert caught.value.result.params == 10_000


class Failing:
    """Fails from its fifth pass on."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        if self.passes >= 5:
            raise ConnectionError("the share went away")
        return ((X[at : at + 10], Y[at : at + 10]) for at in range(0, 50, 10))


@pytest.mark.slow
@pytest.mark.parametrize("role", ["data", "validation"])
def test_a_run_whose_loader_is_gone_can_be_read_and_resumed(role):
    options = STEPS | {"shuffle": False}
    given = {"data": Failing()} if role == "data" else {role: jaxgd.Validation(Failing())}
    with pytest.raises(ConnectionError) as caught:
        fit(squared, epochs=9, callbacks=[id], **given, **options)
    partial = caught.value.result
    assert partial.steps == 15 and np.isnan(partial.loss)
    assert_allclose(partial.params, fit(epochs=3, **options).params, rtol=1e-6)
    mended = {} if role == "data" else {role: jaxgd.Validation(DATA)}
    resumed = fit(squared, epochs=2, resume=partial, **mended, **options)
    assert_allclose(resumed.params, fit(epochs=5, **options).params, rtol=1e-6)


def test_a_final_loss_that_runs_out_of_memory_costs_only_the_loss(monkeypatch, tmp_path):
    def exhausted(problem, state):
        raise MemoryError

    expected = fit(epochs=2, **STEPS)
    monkeypatch.setattr(driver, "finish", exhausted)
    with pytest.raises(MemoryError) as caught:
        fit(epochs=2, checkpoint=tmp_path, **STEPS)
    assert_array_equal(caught.value.result.params, expected.params)
    monkeypatch.undo()
    assert jaxgd.load(tmp_path).steps == 10
    assert_same_run(fit(epochs=2, checkpoint=tmp_path, **STEPS), expected)


def test_a_failure_inside_the_compiled_loop_spares_the_state():
    def check(loss):
        if loss < 3:
            raise ValueError("too good")
        return loss

    def evaluate(w, x, y):
        loss = squared(w, x, y).mean()
        return jax.pure_callback(check, jax.ShapeDtypeStruct((), loss.dtype), loss)

    watched = {"extras": jaxgd.Extras(evaluate=evaluate), "validation": jaxgd.Validation(DATA)}
    with pytest.raises(Exception, match="too good") as caught:
        fit(squared, epochs=99, callbacks=[id], **watched, **STEPS)
    partial = caught.value.result
    assert partial.steps > 0
    assert_allclose(partial.params, fit(max_steps=partial.steps, **STEPS).params, rtol=1e-6)


def test_ctrl_c_inside_a_read_from_disk_is_still_ctrl_c(monkeypatch, tmp_path):
    def fill(feed, request, arrays, fill=streamed.Feed.fill):
        if request.epoch == streamed.IN_STORED_ORDER:  # the final loss
            signal.default_int_handler(signal.SIGINT, None)
        fill(feed, request, arrays)

    np.save(tmp_path / "x.npy", X)
    monkeypatch.setattr(dataset, "LOADED_UP_TO", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(streamed.Feed, "fill", fill)
        fit(data=(np.load(tmp_path / "x.npy", mmap_mode="r"), Y), epochs=2, **STEPS)
    partial = caught.value.result
    assert partial.steps == 10
    assert_allclose(partial.loss, squared(partial.params, X, Y).mean(), rtol=1e-5)

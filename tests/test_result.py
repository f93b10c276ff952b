import os
import pickle
import signal
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxgd
from jaxgd._loop import history
from tests.common import assert_same_run, fit, q


def test_a_long_history_is_thinned_evenly_and_keeps_its_last_entry():
    result = jaxgd.minimize(lambda x: -x, 0.0, learning_rate=1.0, max_steps=100_004, stop=None)
    assert_array_equal(result.history.epoch, [*range(0, 100_004, 8), 100_003])
    assert_array_equal(result.history.loss, -result.history.epoch)


@given(st.integers(1, 300), st.sampled_from([3, 5, 9]))
def test_no_kept_entry_is_overwritten(count, capacity):
    buffer = np.zeros(capacity + 1)
    for epoch, slot in enumerate(np.asarray(history.slot_of(jnp.arange(300), capacity))[:count]):
        buffer[slot] = epoch
    epochs, values = history.in_order(buffer, count)
    assert_array_equal(epochs, values)
    assert (epochs[0], epochs[-1]) == (0, count - 1) and len(epochs) >= min(count, capacity / 2)


def test_it_reads_well_and_survives_pickling():
    result = jaxgd.minimize(lambda p: q(p["<b>"]), {"<b>": 0.0}, learning_rate=0.25, epochs=2)
    assert "BUDGET" in repr(result) and "{'<b>': 2.25}" in repr(result)
    assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_()
    assert result.history.to_frame().loc[1].to_dict() == {
        "loss": 2.25,
        "grad_norm": 3,
        "learning_rate": 0.25,
    }
    assert_same_run(pickle.loads(pickle.dumps(result)), result)


def test_the_bar_shows_only_when_wanted(capsys):
    fit(learning_rate=0.1, epochs=5)
    assert capsys.readouterr().err == ""
    fit(learning_rate=0.1, epochs=5, progress=True)
    assert "100%" in capsys.readouterr().err


def test_ctrl_c_raises_with_a_result_that_resumes(ctrl_c):
    options = {"batch_size": 7, "learning_rate": 0.01, "stop": None}
    fit(epochs=1, **options)
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as interrupt:
        begun = jaxgd.Callback(lambda run: run.step == 2**10 and timer.start(), steps=2**10)
        fit(epochs=10**9, callbacks=[begun], **options)
    partial = interrupt.value.result
    assert partial.steps >= 2**10
    assert_same_run(
        fit(max_steps=10, resume=partial, **options), fit(max_steps=partial.steps + 10, **options)
    )

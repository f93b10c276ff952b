import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status, sweep
from tests.common import DATA, START, fit, q, row_squared


def assert_close_run(run, alone):
    assert (run.status, run.steps) == (alone.status, alone.steps)
    assert_allclose(run.params, alone.params, rtol=1e-9)
    assert_allclose(run.history.loss, alone.history.loss, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "group"), [(None, None), (7, None), (7, 3)])
def test_each_run_equals_the_run_alone(x64, size, group):
    rates, options = [0.001, 0.1, 0.4, 50.0], {"batch_size": size, "epochs": 300}
    runs = sweep(row_squared, START, DATA, learning_rate=rates, group_size=group, **options)
    assert runs.params.shape == (4, 3) and runs.status[3] == Status.DIVERGED
    for run, rate in zip(runs, rates[:3]):
        assert_close_run(run, fit(learning_rate=rate, **options))
    assert runs.best.loss == runs.loss[:3].min()


@pytest.mark.slow
def test_settings_and_seeds_form_a_grid(x64):
    options = {"batch_size": 7, "epochs": 3}
    runs = sweep(
        row_squared,
        START,
        DATA,
        optimizer=optax.adam,
        learning_rate=[0.1, 0.2],
        settings={"b1": [0.5, 0.9]},
        seed=[1, 2],
        **options,
    )
    frame = runs.to_frame()
    assert list(frame.loc[5, ["learning_rate", "b1", "seed", "status"]]) == [0.2, 0.5, 2, "BUDGET"]
    assert_close_run(runs[5], fit(optimizer=optax.adam(0.2, b1=0.5), seed=2, **options))
    assert runs.history.to_frame().shape == (24, 3)


def test_multi_start_with_the_automatic_method():
    runs = sweep(
        lambda p: (p["x"] ** 2 - 1) ** 2 + 0.3 * p["x"], None, starts=[{"x": 2}, {"x": -2}]
    )
    assert runs.converged.all()
    assert_array_equal(jnp.sign(runs.params["x"]), [1, -1])
    assert runs.best_index == 1


def test_the_best_run_is_judged_on_held_out_data():
    validation = jaxgd.Validation([1.0])
    runs = sweep(
        lambda w, y: (w - y) ** 2,
        0.0,
        [8.0],
        learning_rate=[0.5, 0.06],
        epochs=2,
        validation=validation,
    )
    assert runs.best_index == 1 and runs.loss[0] < runs.loss[1]


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 0.1},
        {"learning_rate": []},
        {"learning_rate": [0.1, -1]},
        {"starts": [0.0, np.zeros(2)]},
        {"settings": {"b1": [0.5]}},
    ],
)
def test_bad_sweeps(options):
    with pytest.raises(ValueError, match=r"learning_rate|starts"):
        sweep(q, 0.0, **options)

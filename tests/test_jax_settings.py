"""A healthy run gives the same answer under the settings that JAX users debug with."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Constraints, Extras, Validation, stop
from tests.common import DATA, START, fit, regression, squared

SETTINGS = {
    "nans": lambda: jax.debug_nans(True),
    "infs": lambda: jax.debug_infs(True),
    "dtypes": lambda: jax.numpy_dtype_promotion("strict"),
    "ranks": lambda: jax.numpy_rank_promotion("raise"),
}
HELD_OUT = Validation(regression(seed=1), patience=3)
FEW, RATE = {"epochs": 3}, {"epochs": 3, "learning_rate": 0.05}
CALLS = {
    "batch": {},
    "batch, rate": {"learning_rate": 0.5},
    "batch, validation": {"validation": HELD_OUT},
    "stochastic": FEW | {"batch_size": 1},
    "stochastic, rate": RATE | {"batch_size": 1, "stop": stop.plateau(5)},
    "mini-batch, validation": FEW | {"batch_size": 16, "validation": HELD_OUT},
    "mini-batch, rate, validation": RATE | {"batch_size": 10, "validation": HELD_OUT},
    "bounds": FEW | {"batch_size": 16, "constraints": Constraints(upper=2.0)},
    "many rows": RATE
    | {
        "data": regression(300),
        "batch_size": 16,
        "optimizer": optax.adam,
        "extras": Extras(weights=np.arange(300)),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_healthy_run_is_the_same(setting, call):
    def run():
        first = fit(squared, **CALLS[call] | {"max_steps": 7})
        result = fit(squared, resume=first, **CALLS[call])
        return result.status, result.params, result.history.loss, repr(result)

    with SETTINGS[setting]():
        status, params, losses, _ = run()
    expected = run()
    assert status == expected[0]
    assert_allclose(params, expected[1], rtol=1e-5)
    assert_allclose(losses, expected[2], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_healthy_sweep_is_the_same(setting):
    options = RATE | {"batch_size": 10, "validation": HELD_OUT}
    with SETTINGS[setting]():
        run = jaxgd.sweep(squared, START, DATA, seed=[0, 1, 2], group_size=2, **options)[2]
    assert_allclose(run.params, fit(seed=2, **options).params, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("validation", [None, HELD_OUT])
def test_a_whole_result_leaves_jit_under_debug_infs_and_resumes(validation):
    options = {"batch_size": 10, "learning_rate": 0.05, "stop": stop.plateau(3)}
    run = lambda start, **more: jaxgd.minimize(
        squared, start, DATA, validation=validation, **options, **more
    )
    with jax.debug_infs(True):
        first = jax.jit(lambda start: run(start, max_steps=0))(START)
    resumed, whole = run(START, resume=first, epochs=4), run(START, epochs=4)
    assert_allclose(resumed.params, whole.params, rtol=1e-5)
    assert (resumed.status, resumed.steps) == (whole.status, whole.steps)


def test_debug_nans_still_finds_the_users_own():
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        jaxgd.minimize(lambda w: jax.numpy.log(w - 1).sum(), START, learning_rate=0.1)

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Constraints, Extras, minimize
from tests.common import DATA, START, assert_same_run, fit, q, squared

X, Y = DATA
STEPS = {"learning_rate": 0.05, "batch_size": 16, "epochs": 2}


@pytest.mark.parametrize(
    "data",
    [
        (X.tolist(), tuple(Y)),
        (pd.DataFrame(X), pd.Series(Y)),
        (pd.DataFrame(X).astype("Float64"), pd.Series(Y, dtype=object)),
        (pl.DataFrame(X), pl.Series(Y)),
        (jnp.asarray(X), np.asfortranarray(Y)),
    ],
)
def test_data_in_any_form_gives_the_same_fit(data):
    assert_same_run(fit(data=data, **STEPS), fit(**STEPS))


def test_other_containers_and_types():
    nested = fit(lambda w, d: squared(w, d["x"], d["y"]), {"x": X, "y": Y}, **STEPS)
    assert_allclose(nested.params, fit(**STEPS).params, rtol=1e-6)
    mixed = pd.DataFrame({"a": X[:, 0], "b": X[:, 1] > 0, "c": np.arange(50) % 3})
    assert_same_run(fit(data=(mixed, Y), **STEPS), fit(data=(mixed.to_numpy(float), Y), **STEPS))


def test_parameters_come_back_in_their_structure():
    key, w = jax.random.key(1), np.zeros(2)
    params = {"w": w, "b": 0, "f": jnp.tanh, "name": "m", "on": True, "key": key, "none": None}
    loss = lambda p: q(p["w"]) + q(p["b"]) + (p["f"](0.0) if p["on"] else 1)
    result = minimize(loss, params, learning_rate=0.5, epochs=1)
    assert all(result.params[name] is params[name] for name in ("f", "name", "on", "key", "none"))
    assert result.params["b"] == 3 and result.params["w"].dtype == np.float32 and not w.any()
    assert all(
        isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in jax.tree.leaves(result)
    )


def test_an_integer_start_is_a_float_start():
    runs = [
        minimize(q, start, optimizer=optax.adam(0.1), epochs=30)
        for start in (100, 100.0, np.array(100))
    ]
    assert_same_run(runs[0], runs[1])
    assert_same_run(runs[2], runs[1])


def test_an_integer_array_beside_floats_must_be_frozen():
    params, loss = {"w": np.zeros(2), "at": np.array([1])}, lambda p: q(p["w"][p["at"]])
    with pytest.raises(TypeError, match=r"params\['at'\] is an integer array"):
        minimize(loss, params)
    result = minimize(
        loss, params, learning_rate=0.5, epochs=1, constraints=Constraints(frozen="at")
    )
    assert_array_equal(result.params["w"], [0, 3])


def test_a_column_against_a_vector():
    with pytest.raises(ValueError, match=r"\(50, 50\).*ravel"):
        fit(squared, (X, Y[:, None]))
    with pytest.warns(UserWarning, match=r"\(50,\) and \(50, 1\)"):
        fit(lambda *args: squared(*args).mean(), (X, Y[:, None]), learning_rate=0.1, epochs=0)
    assert_allclose(fit(data=(X, Y[:, None]), **STEPS).params, fit(**STEPS).params, rtol=1e-6)


@pytest.mark.filterwarnings("error::UserWarning")
def test_deliberate_pairs_do_not_warn():
    pairs = lambda w, x, y: jnp.mean(((x @ w)[:, None] - x @ w - (y[:, None] - y)) ** 2)
    assert fit(pairs, learning_rate=0.1, epochs=0).steps == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (X[:0], Y[:0])}, "no rows"),
        ({"data": (X, Y[:-1])}, r"data\[0\] has 50 rows but data\[1\] has 49"),
        ({"data": (X, 0.5)}, "single value"),
        ({"data": (pd.DataFrame({"age": Y, "city": "Oslo"}), Y)}, "column 'city'.*text"),
        ({"data": (pl.DataFrame({"age": Y, "city": ["1"] * 50}), Y)}, "column 'city'.*text"),
        ({"data": (X, np.arange(50).astype("datetime64[D]"))}, "dates"),
        ({"data": ([[1, 2], [3]], [1, 2])}, "unequal length"),
        ({"data": (X, np.ma.masked_less(Y, 0))}, "masked"),
        ({"data": (X, np.arange(50) + 2**31)}, "past what int32.*jax_enable_x64"),
        ({"data": (np.c_[X[:, :2], 1.7e9 + np.arange(50)], Y)}, "column 2 .*float32.*Subtract"),
        ({"data": (X, Y * 1e300)}, "float32 cannot hold"),
        ({"batch_size": 0}, "batch_size.*at least 1"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"epochs": -1}, "epochs"),
        ({"max_steps": "9"}, "max_steps"),
        ({"learning_rate": -0.1}, "learning_rate.*negative"),
        ({"learning_rate": np.nan}, "learning_rate.*finite"),
        ({"learning_rate": [0.1, 0.2]}, "sweep"),
        ({"learning_rate": optax.adam(0.1)}, "optimizer="),
        ({"learning_rate": lambda step: 0.1 if step < 5 else 0.2}, "schedule branches"),
        ({"optimizer": optax.adam}, "together with learning_rate"),
        ({"optimizer": "adam"}, "optax transformation"),
        ({"optimizer": optax.adam(0.1), "learning_rate": 0.1}, "would be ignored"),
        ({"loss": lambda w, x, y: np.square(np.asarray(x @ w))}, "NumPy"),
        ({"loss": lambda w, x, y: q(w) if w[0] > 0 else 0.0}, "branches"),
        ({"loss": lambda w, x, y: math.exp(w[0])}, "branches"),
        ({"loss": lambda w, x, y: x * w}, r"shape \(50, 3\)"),
        ({"loss": lambda w, x, y: None}, "must return a number"),
        ({"loss": lambda w, x, y: (x @ w > y).sum()}, "no gradient"),
        ({"loss": lambda w, x, y: (q(w), w)}, "aux=True"),
        ({"grad": lambda w, x, y: w[:2]}, r"grad gives shape \(2,\)"),
        ({"stop": 1e-6}, "jaxgd.stop"),
        ({"seed": 0.5}, "seed"),
        ({"shuffle": "no"}, "shuffle"),
        ({"device": "abacus"}, "device"),
        ({"resume": START}, "resume"),
        ({"callbacks": [3]}, "callback"),
        ({"constraints": Constraints(lower=1, upper=0)}, "lower must not exceed"),
        ({"constraints": Constraints(lower=[0, 0])}, r"shape \(2,\)"),
        ({"constraints": Constraints(frozen={"w": True})}, "names 'w'"),
        ({"constraints": Constraints(frozen=True)}, "no numbers to train"),
        ({"constraints": Constraints(positive=True)}, "above zero"),
        ({"extras": Extras(weights=-np.ones(50))}, "not negative"),
        ({"extras": Extras(weights=np.ones(5))}, "one value for each"),
        ({"validation": jaxgd.Validation((X[:, :2], Y))}, "validation data"),
    ],
)
def test_bad_input_is_refused_before_the_loop_compiles(compiles, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**options)
    assert not {"jit(begin)", "jit(advance)"} & set(compiles)


def test_data_that_float32_holds_well_enough_is_accepted():
    rng = np.random.default_rng(0)
    x = np.c_[np.full(50, 1e10), 1e9 * rng.normal(size=50), 2000 + rng.random(50)]
    assert fit(data=(x, Y), learning_rate=0.1, epochs=0).steps == 0

"""Data that would be misread is put right or refused, and data that only looks odd is used."""

import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxgd
from jaxgd import Constraints, Extras, Validation, minimize
from jaxgd._data import dataset
from tests.common import DATA, START, assert_same_run, fit, regression, squared

X, Y = DATA
HELD_X, HELD_Y = regression(seed=1)
STEPS = {"learning_rate": 0.05, "batch_size": 16, "epochs": 2}
FRAMES = {
    "pandas": lambda table, names: pd.DataFrame(table, columns=list(names)),
    "polars": lambda table, names: pl.DataFrame(table, schema=list(names)),
}


def replacing(data):
    return [lambda run: run.epoch == 1 and run.replace(data=data)]


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_columns_are_matched_by_name(frame):
    data, held = (frame(X, "abc"), Y), (frame(HELD_X[:, [2, 0, 1]], "cab"), HELD_Y)
    result = fit(data=data, validation=Validation(held), **STEPS)
    expected = squared(np.asarray(result.params), HELD_X, HELD_Y).mean()
    assert_allclose(result.history.validation_loss[-1], expected, rtol=1e-5)
    assert_same_run(
        fit(data=data, callbacks=replacing(held), **STEPS),
        fit(callbacks=replacing((HELD_X, HELD_Y)), **STEPS),
    )
    other = frame(HELD_X, "abd"), HELD_Y
    for use in ({"validation": Validation(other)}, {"callbacks": replacing(other)}):
        with pytest.raises(ValueError, match=r"data\[0\] has the columns \['a', 'b', 'd'\]"):
            fit(data=data, **use, **STEPS)


def test_a_sweep_matches_columns_by_name():
    frame = FRAMES["pandas"]
    validation = Validation((frame(HELD_X[:, ::-1], "cba"), HELD_Y))
    options = STEPS | {"learning_rate": [0.05], "validation": validation}
    run = jaxgd.sweep(squared, START, (frame(X, "abc"), Y), **options)[0]
    expected = squared(np.asarray(run.params), HELD_X, HELD_Y).mean()
    assert_allclose(run.history.validation_loss[-1], expected, rtol=1e-5)


def test_an_index_in_another_order_is_refused():
    x, y = pd.DataFrame(X), pd.Series(Y)
    for options, message in [
        ({"data": (x[::-1], y)}, r"data\[0\] and data\[1\] have the same index"),
        ({"data": (x, Y), "extras": Extras(weights=y.abs()[::-1])}, "and weights have the same"),
        ({"validation": Validation((x, y[::-1]))}, r"validation data\[0\] and"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(**options)
    assert_same_run(fit(data=(x.set_axis(range(50, 100)), y), **STEPS), fit(**STEPS))


@pytest.mark.parametrize("value", [datetime.date(2020, 1, 1), datetime.timedelta(3)])
def test_dates_beside_numbers_in_polars_are_refused(value):
    with pytest.raises(TypeError, match=r"column 'when' of data\[0\] holds dates"):
        fit(data=(pl.DataFrame({"a": Y, "b": Y, "when": [value] * 50}), Y))


@pytest.mark.parametrize("on_disk", [False, True])
def test_big_endian_arrays(on_disk, tmp_path, monkeypatch):
    def run(order):
        x, counts = X.astype(order + "f8"), np.arange(50).astype(order + "i2")
        if on_disk:
            np.save(tmp_path / f"{ord(order)}.npy", x)
            x = np.load(tmp_path / f"{ord(order)}.npy", mmap_mode="r")
        params = {"w": START.astype(order + "f4"), "shift": np.ones(1, order + "f4")}
        loss = lambda p, x, y: squared(p["w"], x + p["shift"], y)
        return minimize(loss, params, (x, counts), constraints=Constraints(frozen="shift"), **STEPS)

    monkeypatch.setattr(dataset, "LOADED_UP_TO", 0)
    assert_same_run(run(">"), run("<"))


def test_a_copy_of_a_memmap_is_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "LOADED_UP_TO", 0)
    np.save(tmp_path / "x.npy", X)
    copy = np.load(tmp_path / "x.npy", mmap_mode="r").astype(np.float32)
    assert_same_run(fit(data=(copy, Y), **STEPS), fit(**STEPS))


def test_a_result_shares_no_memory_with_the_caller():
    frozen, state, seed = np.ones(3), np.ones(2**21, np.float32), np.zeros(2, np.uint32)
    options = {"constraints": Constraints(frozen="f"), "learning_rate": 0.1, "seed": seed}
    loss = lambda p, state: (p["w"] ** 2, state)
    params = {"w": 1.0, "f": frozen}
    result = minimize(loss, params, extras=Extras(state=state), epochs=0, **options)
    arrays = list(map(np.asarray, jax.tree.leaves(result)))
    assert not any(np.shares_memory(a, b) for a in arrays for b in (frozen, state, seed))
    assert_array_equal(result.params["f"], frozen)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_missing_validation_values_are_refused_unless_masked(value):
    x, y = HELD_X.copy(), HELD_Y.copy()
    x[5, 1] = y[7] = value
    known = jnp.isfinite
    masked = lambda w, x, y: known(y) * squared(w, x, jnp.where(known(y), y, 0))
    message = rf"validation data\[0\] holds {value} in row 5"
    with pytest.raises(ValueError, match=message):
        fit(masked, validation=Validation((x, y)), **STEPS)
    with pytest.raises(ValueError, match=message):
        jaxgd.sweep(masked, START, DATA, seed=[0, 1], validation=Validation((x, y)), **STEPS)
    result = fit(masked, validation=Validation((HELD_X, y)), **STEPS)
    expected = np.delete(squared(np.asarray(result.params), HELD_X, HELD_Y), 7).sum() / 50
    assert_allclose(result.history.validation_loss[-1], expected, rtol=1e-5)


EPOCH = 1_700_000_000
TIMES = EPOCH + np.arange(200)


def in_a_scan(t):
    return jax.lax.scan(lambda _, t: (None, t - 1.7e9), None, t)[1]


def in_a_while_loop(t):
    step = lambda carry: (carry[0] + 1, carry[1] + (t - 1.7e9) / 2)
    return jax.lax.while_loop(lambda carry: carry[0] < 2, step, (0, jnp.zeros(t.shape)))[1]


def in_a_loops_test(t):
    return jax.lax.while_loop(lambda x: (x < t - 1.7e9).any(), lambda x: x + 1, jnp.zeros(t.shape))


def after_a_loop(t):
    return jax.lax.fori_loop(0, 2, lambda i, t: t + i, t) - 1.7e9


@pytest.mark.parametrize("batch_size", [None, 1, 32])
@pytest.mark.parametrize(
    "elapsed",
    [
        lambda t: t - 1.7e9,
        jax.jit(lambda t: (t + 1).astype(float) - 1.7e9),
        in_a_scan,
        in_a_while_loop,
        in_a_loops_test,
        after_a_loop,
    ],
)
def test_integer_timestamps_are_refused_where_they_become_floats(elapsed, batch_size):
    loss = lambda w, y, t: (w * elapsed(t) - y) ** 2
    for times in (TIMES, jnp.asarray(TIMES)):
        with pytest.raises(ValueError, match=r"data\[1\] has values near 1.7e\+09.*offset"):
            minimize(loss, 0.0, (np.arange(200) / 2, times), batch_size=batch_size)


def test_large_integers_are_fine_as_integers():
    exact = jaxgd.per_example(lambda w, t, y: (w * (t - EPOCH) - y) ** 2)
    assert_allclose(minimize(exact, 0.0, (TIMES, np.arange(200) / 2)).params, 0.5, rtol=1e-5)
    table, y = np.c_[TIMES, np.arange(200)], np.arange(200) * (1 + TIMES % 2)
    by_id = lambda w, x, y: (w[x[:, 0] % 2] * x[:, 1] - y) ** 2
    assert_allclose(minimize(by_id, np.zeros(2), (table, y)).params, [1, 2], rtol=1e-5)
    with pytest.raises(ValueError, match="column 0 of data"):
        minimize(jaxgd.per_example(lambda w, x: (x @ w) ** 2), np.ones(2), table)


def test_large_integers_are_fine_as_integers_in_a_loop():
    def loss(w, t, y):
        step = lambda carry: (carry[0] + 1, carry[1] + (t - EPOCH) / 2)
        elapsed = jax.lax.while_loop(lambda carry: carry[0] < 2, step, (0, jnp.zeros(t.shape)))[1]
        return (w * elapsed - y) ** 2

    assert_allclose(minimize(loss, 0.0, (TIMES, np.arange(200) / 2)).params, 0.5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda loss: loss, jaxgd.per_example])
@pytest.mark.parametrize("first", [np.arange(200), np.arange(200.0)], ids=["integers", "floats"])
def test_integer_timestamps_from_a_callback_are_refused(first, wrap):
    loss, y = wrap(lambda w, t, y: (w * (t - 1.7e9) / 1e9 - y) ** 2), np.ones(200)
    with pytest.raises(ValueError, match=r"new data\[0\] has values near 1.7e\+09"):
        minimize(loss, 0.0, (first, y), callbacks=replacing((TIMES, y)), **STEPS)


def test_large_integers_from_a_callback_are_fine_as_integers():
    loss, y = lambda w, t, y: (w * (t % 2) - y) ** 2, np.ones(200)
    run = lambda new: minimize(
        loss, 0.0, (np.arange(200), y), callbacks=replacing((new, 2 * y)), **STEPS
    )
    assert_same_run(run(TIMES), run(TIMES - EPOCH))


@pytest.mark.slow
def test_sparse_data_with_rows_of_other_lengths():
    short, long = np.where(np.arange(3) == 1, X, 0), HELD_X
    for first, second in ((short, long), (long, short)):
        dense = (first, Y), (second, HELD_Y)
        results = [
            fit(data=data, validation=Validation(other), callbacks=replacing(other), **STEPS)
            for data, other in (dense, [(sparse.csr_array(x), y) for x, y in dense])
        ]
        views = [(r.params, r.loss, r.history.validation_loss) for r in results]
        jax.tree.map(lambda *pair: assert_allclose(*pair, rtol=1e-5), *views)
    with pytest.raises(ValueError, match="Rows of the validation data"):
        narrow = sparse.csr_array(X[:, :2]), Y
        fit(data=(sparse.csr_array(X), Y), validation=Validation(narrow))


def test_a_sparse_vector():
    assert_same_run(fit(data=(X, sparse.coo_array(Y)), **STEPS), fit(**STEPS))


def test_a_raw_rbg_key_is_a_seed():
    typed = jax.random.key(5, impl="rbg")
    assert_same_run(fit(seed=jax.random.key_data(typed), **STEPS), fit(seed=typed, **STEPS))


def test_missing_values_in_streamed_validation_data_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "LOADED_UP_TO", 0)
    x = HELD_X.copy()
    x[37, 1] = np.nan
    np.save(tmp_path / "x.npy", x)
    batches = [(x[at : at + 10], HELD_Y[at : at + 10]) for at in range(0, 50, 10)]
    for held_out in (batches, iter(batches), (np.load(tmp_path / "x.npy", mmap_mode="r"), HELD_Y)):
        with pytest.raises(ValueError, match="holds nan in row 37"):
            fit(squared, validation=Validation(held_out), **STEPS)


@pytest.mark.parametrize("chunk_size", [None, 1, 30, 500])
def test_integer_timestamps_from_a_loader_are_refused(chunk_size):
    options = {"learning_rate": 1e-6, "extras": Extras(chunk_size=chunk_size)}
    batches = [(TIMES[at : at + 100], np.arange(100.0)) for at in (0, 100)]
    with pytest.raises(ValueError, match=r"values near 1.7e\+09"):
        minimize(lambda w, t, y: (w * (t - 1.7e9) - y) ** 2, 0.0, batches, **options)

"""A sweep over data sets, against least squares in NumPy and SciPy and against each run alone."""

import importlib
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import leastsq

import jaxgd
from benchmarks.problems.pixels import pixels
from jaxgd import Constraints, Extras, Status, Validation, minimize, sweep
from jaxgd._api import families
from jaxgd._sweep import compiled, on_host

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 20, 2))
Y = X @ [1.0, -2.0] + RNG.normal(size=(6, 20))
LENGTHS = [20, 3, 7, 12, 7, 19]
RAGGED = [(x[:n], y[:n]) for x, y, n in zip(X, Y, LENGTHS)]
START = np.zeros(2)

residual = lambda w, x, y: x @ w - y
squared = lambda w, x, y: residual(w, x, y) ** 2 / 2
by_rows = jaxgd.per_example(squared)


def solution(x, y, weights=1.0):
    root = np.sqrt(weights * np.ones(len(y)))
    return np.linalg.lstsq(x * root[:, None], y * root)[0]


def assert_solves(runs, datasets):
    assert runs.converged.all()
    assert_allclose(runs.params, [solution(*data) for data in datasets], atol=2e-5)
    losses = [squared(solution(*data), *data).mean() for data in datasets]
    assert_allclose(runs.loss, losses, rtol=1e-4)


def curves(name, count):
    model, start, t, y, hopeless = pixels(name, count)
    loss = jaxgd.least_squares(lambda p, t, y: model(p, t, jnp) - y)
    return loss, start, (np.broadcast_to(t, y.shape), y), hopeless


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decay", "peak"])
def test_curves_end_where_scipy_does_and_noise_ends_soon(x64, name):
    loss, start, data, hopeless = curves(name, 400)
    runs = sweep(loss, start, datasets=data)
    assert runs.converged[~hopeless].all() and runs.steps.max() <= 256
    model, _, t, y, _ = pixels(name, 400)
    expected = [leastsq(lambda p, y: model(p, t, np) - y, start, (y,))[0] for y in y[~hopeless]]
    assert_allclose(runs[~hopeless].params, expected, rtol=1e-4, atol=1e-5)
    for at in np.flatnonzero(runs.converged)[:4]:
        alone = minimize(loss, start, (t, y[at]))
        assert alone.converged
        assert_allclose(runs[at].history.loss[:4], alone.history.loss[:4], rtol=1e-8)


@pytest.mark.slow
def test_only_a_runaway_is_given_up_and_only_without_a_budget(x64):
    loss, start, (t, y), _ = curves("decay", 2)
    data = t, np.stack([y[0], 0.02 * t[0] ** 2])  # the best decay for a parabola is a line
    runs = sweep(loss, start, datasets=data)
    assert list(runs.status) == [Status.CONVERGED, Status.BUDGET] and runs.steps[1] <= 256
    assert sweep(lambda *a: loss(*a), start, datasets=data).steps[1] <= 512  # by Newton's method
    assert sweep(loss, start, datasets=data, max_steps=300).steps[1] == 300


@pytest.mark.slow
def test_the_last_few_runs_get_a_budget_from_the_others(x64):
    valley = lambda p, steep: steep[0] * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2
    start, easy, hard = np.array([-1.2, 1.0]), [[1.0]], [[1e7]]
    few = sweep(valley, start, datasets=np.array(easy * 7 + hard))
    assert few.converged[:7].all() and (few.status[7], few.steps[7]) == (Status.BUDGET, 256)
    many = sweep(valley, start, datasets=np.array(easy + hard))
    assert many.converged.all() and many.steps[1] > 256


@pytest.mark.slow
def test_lengths_share_one_problem_only_if_rows_are_independent(monkeypatch):
    made, prepare = [], families.prepare
    monkeypatch.setattr(families, "prepare", lambda *a, **k: made.append(1) or prepare(*a, **k))
    assert_solves(sweep(by_rows, START, datasets=RAGGED), RAGGED)
    assert len(made) == 1
    summed = sweep(lambda *a: squared(*a).sum(), START, datasets=RAGGED[2:5])
    assert len(made) == 3
    assert_allclose(summed.loss, [squared(solution(*d), *d).sum() for d in RAGGED[2:5]], rtol=1e-4)


@pytest.mark.slow
def test_very_unequal_lengths_are_not_padded_to_the_longest(monkeypatch):
    monkeypatch.setattr(families, "_PADDING_ROWS", 0)
    sets = [(X.reshape(-1, 2), Y.ravel()), *RAGGED[1:3] * 3]
    data = families.RunData.of(sets, by_rows, None, Extras(), None)
    assert [list(which) for which in data.families()] == [[0], [1, 2, 3, 4, 5, 6]]
    assert_solves(sweep(by_rows, START, datasets=sets), sets)


def test_padding_holds_real_rows():
    loss = jaxgd.per_example(jaxgd.least_squares(lambda m, y: jnp.log(y) - m))
    runs = sweep(loss, 0.0, datasets=[[1.0, 4.0], [2.0, 3.0, 36.0], [5]])
    assert_allclose(np.exp(runs.params), [2, 6, 5], rtol=1e-5)


def test_frames_are_matched_by_column_and_weights_go_with_their_data_sets():
    frames = [(pd.DataFrame(x, columns=["a", "b"]), pd.Series(y)) for x, y in RAGGED]
    frames[2] = frames[2][0][["b", "a"]], frames[2][1]
    weights = [np.arange(n) % 3 + 0.5 for n in LENGTHS]
    runs = sweep(by_rows, START, datasets=frames, extras=Extras(weights=weights))
    expected = [solution(*data, each) for data, each in zip(RAGGED, weights)]
    assert_allclose(runs.params, expected, atol=2e-5)


@pytest.mark.slow
def test_each_fold_is_validated_on_its_own_rows():
    held_out = [(x[n - 1 :], y[n - 1 :]) for x, y, n in zip(X, Y, LENGTHS)]
    evaluate = jaxgd.per_example(lambda *a: (squared(*a), {"error": abs(residual(*a))}))
    options = {"epochs": 5, "extras": Extras(evaluate=evaluate)}
    each = {"datasets": RAGGED, "validation": Validation(held_out)}
    runs = sweep(by_rows, START, learning_rate=[0.01, 0.1], **each, **options)
    assert list(runs.to_frame().loc[8, ["learning_rate", "dataset"]]) == [0.1, 2]
    alone = minimize(
        by_rows, START, RAGGED[2], learning_rate=0.1, validation=Validation(held_out[2]), **options
    )
    assert_allclose(runs[8].history.validation_loss, alone.history.validation_loss, rtol=1e-5)
    errors = [run.history.validation_metrics["error"] for run in (runs[8], alone)]
    assert_allclose(*errors, rtol=1e-5)
    assert_allclose(runs[8].params, alone.params, rtol=1e-5)


@pytest.mark.parametrize("starts", [[{"x": 3}, {"x": -3}], {"x": np.array([3.0, -3.0])}])
def test_each_data_set_has_its_own_start(starts):
    loss = lambda p, y: (p["x"] ** 2 - y) ** 2
    runs = sweep(loss, None, datasets=np.array([[4.0], [1.0]]), starts=starts)
    assert_allclose(runs.params["x"], [2, -1], rtol=1e-5)


def test_a_bad_data_set_spoils_no_other_and_bounds_hold():
    y = np.where(np.arange(6)[:, None] == 0, np.nan, Y)
    runs = sweep(squared, START, datasets=(X, y), constraints=Constraints(lower=np.array([-9, -1])))
    assert list(runs.status) == [Status.DIVERGED] + [Status.CONVERGED] * 5
    expected = [[solution(x[:, :1], y + x[:, 1])[0], -1] for x, y in zip(X[1:], Y[1:])]
    assert_allclose(runs[1:].params, expected, atol=2e-5)
    assert_array_equal(runs[runs.converged].settings["dataset"], range(1, 6))


@pytest.mark.slow
def test_mini_batches_with_keys_in_the_state_equal_the_run_alone():
    noisy = optax.chain(optax.add_noise(0.1, 0.5, jax.random.key(0)), optax.sgd(0.05))
    options = {"optimizer": noisy, "batch_size": 8, "epochs": 3}
    runs = sweep(squared, START, datasets=(X, Y), group_size=4, **options)
    first = minimize(squared, START, (X[5], Y[5]), **options)
    assert_allclose(runs[5].params, first.params, rtol=1e-5)
    more = [minimize(squared, START, (X[5], Y[5]), resume=r, **options) for r in (runs[5], first)]
    assert_allclose(more[0].params, more[1].params, rtol=1e-5)


def test_runs_that_have_ended_leave_their_groups(monkeypatch):
    sizes, work = [], compiled.CompiledGroups.work
    noting = lambda self, runs, **more: sizes.append(len(runs)) or work(self, runs, **more)
    monkeypatch.setattr(compiled.CompiledGroups, "work", noting)
    monkeypatch.setattr("jaxgd._sweep.choice.cores", lambda: 1)
    rates = [1e-3, 1e30, 1e30, 1e30] * 3
    runs = sweep(squared, START, (X[0], Y[0]), learning_rate=rates, epochs=900, group_size=4)
    assert sizes == [4, 4, 4, 3] and list(runs.steps[::4]) == [900] * 3


def test_a_thinned_history_stays_right_when_resumed(monkeypatch):
    monkeypatch.setattr("jaxgd._loop.history._SWEEP_BYTES", 1)
    options = {"learning_rate": 0.002, "stop": None}
    run = sweep(squared, START, datasets=(X, Y), epochs=300, **options)[1]
    resumed = minimize(squared, START, (X[1], Y[1]), epochs=300, resume=run, **options).history
    whole = minimize(squared, START, (X[1], Y[1]), epochs=600, **options).history
    assert len(run.history) < 70 and resumed.epoch[-1] == 599
    assert_allclose(resumed.loss, whole.loss[resumed.epoch], rtol=1e-4)


def test_ctrl_c_hands_back_the_runs_so_far(monkeypatch, ctrl_c):
    work, answered = on_host.GroupsOnHost.work, threading.Event()

    def interrupting(self, runs, **more):
        if runs[0] == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert answered.wait(60)  # so the answer cannot have waited for this thread
        work(self, runs, **more)

    monkeypatch.setattr(on_host.GroupsOnHost, "work", interrupting)
    with pytest.raises(KeyboardInterrupt) as caught:
        sweep(squared, START, datasets=(X, Y), group_size=1)
    answered.set()
    runs = caught.value.result
    assert_solves(runs[:2], list(zip(X, Y))[:2])
    assert list(runs.status[2:]) == [Status.BUDGET] * 4 and not runs.steps[2:].any()
    assert_allclose(runs.loss[2:], (Y[2:] ** 2).mean(1) / 2, rtol=1e-5)


def test_the_bar_counts_runs(capsys):
    sweep(squared, START, datasets=(X, Y), progress=True)
    assert "6.00/6.00" in capsys.readouterr().err


def test_a_sweep_inside_jit():
    options = {"learning_rate": 0.1, "epochs": 3, "stop": None}
    swept = lambda y: sweep(squared, START, datasets=(X, y), **options).params
    assert_allclose(jax.jit(swept)(Y), swept(Y), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datasets": (X, Y), "data": X}, "not both"),
        ({"datasets": []}, "empty list"),
        ({"datasets": (X, Y[:, 0])}, r"datasets\[1\] has shape \(6,\)"),
        ({"datasets": (X, Y[:, :5])}, "same number of rows on axis 1"),
        ({"datasets": (X[0], Y)}, "data sets on axis 0"),
        ({"datasets": [RAGGED[0], (X[0, :, :1], Y[0])]}, r"datasets\[1\] differs"),
        ({"datasets": [RAGGED[0], (X[0, :0], Y[0, :0])]}, r"datasets\[1\] has no rows"),
        ({"datasets": iter(RAGGED)}, "arrays or a list"),
        ({"datasets": RAGGED, "starts": [START] * 2}, "one start for each of the 6"),
        ({"datasets": RAGGED, "starts": {"a": X, "b": Y[0]}}, "same leading axis"),
        ({"datasets": (X, Y), "extras": Extras(weights=np.ones(20))}, "a vector for each"),
        ({"datasets": (X, Y), "extras": Extras(weights=-np.ones((6, 20)))}, "In data set 0"),
        ({"datasets": RAGGED, "validation": Validation(RAGGED[:2])}, "but there are 2"),
        ({"datasets": RAGGED, "batch_size": 5}, "has only 3 rows"),
        ({"datasets": RAGGED, "callbacks": [print]}, "cannot use callbacks"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(squared, START, **options)


@pytest.mark.slow
def test_the_bootstrap_example_agrees_with_scipy():
    example = importlib.import_module("examples.research.bootstrap")
    runs = example.bootstrap()[1]
    power = lambda p, income, food: p[0] * (income / 1000) ** p[1] - food
    expected = [leastsq(power, [500, 1], data)[0] for data in zip(*example.resamples())]
    assert runs.converged.all()
    assert_allclose(np.transpose(list(runs.params.values())), expected, rtol=2e-4)


@pytest.mark.slow
def test_a_plain_vmap_of_many_fits_goes_in_groups_with_the_same_answers():
    ys = Y[0] + np.random.default_rng(1).normal(size=(37, 20))  # two groups and part of a third
    fits = jax.vmap(lambda y: minimize(squared, START, (X[0], y), stop=None, epochs=5).params)
    assert_allclose(fits(ys), [solution(X[0], y) for y in ys], atol=2e-5)

"""Metrics of `evaluate`: their means, and early stopping by one of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Callback, Extras, Status, Validation, minimize
from tests.common import DATA, START, assert_same_run, fit, regression, squared

HELD_X, HELD_Y = HELD_OUT = regression(23, seed=1)
STEPS = {"batch_size": 10, "learning_rate": 0.05, "epochs": 3}


def evaluate(w, x, y):
    error = jnp.abs(x @ w - y)
    return squared(w, x, y), {"near": error < 1.5, "error": error.mean(), "a/b": 2}


def by_hand(w, x=HELD_X, y=HELD_Y, weights=None):
    error = np.abs(x @ np.asarray(w) - y)
    mean = lambda rows: np.average(rows, weights=weights)
    return {"near": mean(error < 1.5), "error": mean(error), "a/b": 2}


def assert_recorded(history, expected):
    assert set(history.validation_metrics) == set(expected[0])
    for name, values in history.validation_metrics.items():
        assert_allclose(values, [epoch[name] for epoch in expected], rtol=1e-5)


def on_disk(directory):
    for name, array in zip("xy", HELD_OUT):
        np.save(directory / f"{name}.npy", array)
    return tuple(np.load(directory / f"{name}.npy", mmap_mode="r") for name in "xy")


def uneven_batches(_):
    return iter(zip(np.split(HELD_X, [3, 12, 21]), np.split(HELD_Y, [3, 12, 21])))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "source", "extras", "options"),
    [
        (evaluate, None, {}, {}),
        (evaluate, None, {"chunk_size": 5}, {"batch_size": None}),
        (jaxgd.per_example(evaluate), None, {}, {}),
        (evaluate, on_disk, {}, {}),
        (evaluate, uneven_batches, {}, {}),
        (evaluate, None, {}, {"batch_size": None, "learning_rate": None, "epochs": 1}),
    ],
    ids=["short last batch", "chunks", "per_example", "disk", "loader", "newton"],
)
def test_metrics_are_means_over_the_rows(function, source, extras, options, tmp_path):
    seen = []
    with jax.numpy_rank_promotion("raise"):
        result = fit(
            squared,
            extras=Extras(evaluate=function, **extras),
            validation=Validation(source(tmp_path) if source else HELD_OUT),
            callbacks=[lambda run: seen.append((by_hand(run.params), run.history))],
            **STEPS | options,
        )
    expected = [metrics for metrics, _ in seen]
    assert_recorded(result.history, expected)
    assert_recorded(seen[0][1], expected[:1])
    frame = result.history.to_frame()
    assert_array_equal(frame["validation.a/b"], result.history.validation_metrics["a/b"])


def test_on_training_data_rows_count_by_their_weights():
    weights = np.arange(50.0) ** 2
    run = lambda function: fit(
        extras=Extras(evaluate=function, weights=weights), validation=Validation(), **STEPS
    )
    result = run(jaxgd.per_example(evaluate))
    last = {name: values[-1] for name, values in result.history.validation_metrics.items()}
    assert last == pytest.approx(by_hand(result.params, *DATA, weights), rel=1e-5)
    with pytest.raises(ValueError, match=r"With weights, the metric 'a/b' must have one value"):
        run(evaluate)


def scripted(scores, call=minimize, epochs=None, patience=None, watch=None, **options):
    """Epoch n ends at w = n, with the nth score and a loss that is better than ever."""
    sign = 1 if call is minimize else -1
    table = jnp.array([0, *scores], jnp.float32)
    scored = lambda w: (-sign * w, {"score": table[w.round().astype(int)], "w": w})
    return call(
        lambda w: -sign * w,
        0.0,
        learning_rate=1.0,
        epochs=len(scores) if epochs is None else epochs,
        extras=Extras(evaluate=scored),
        validation=Validation(None, patience, **watch or {"highest": "score"}),
        **options,
    )


@pytest.mark.parametrize("call", [minimize, jaxgd.maximize])
@pytest.mark.parametrize(("direction", "best"), [("highest", 2), ("lowest", 3)])
def test_the_watched_metric_chooses_and_stops(call, direction, best):
    scores = [5, 7, 1, 6, 2, 4, 9, 0]
    result = scripted(scores, call, patience=3, watch={direction: "score"})
    assert (result.status, result.params, result.epochs) == (Status.STOPPED, best, best + 3)
    assert_array_equal(result.history.validation_metrics["score"], scores[: best + 3])


@pytest.mark.parametrize(
    ("scores", "best"),
    [
        ([1, 3, 3, 2, 3, 3, 3, 3], 2),
        ([1, 3, 3, 2, 3, 3, 3, np.nextafter(np.float32(3), 4)], 2),
        ([np.nan, 1, np.nan, 2, np.inf, 1, 1, np.nan], 4),
        ([np.nan] * 8, 8),
    ],
    ids=["ties", "rounding", "not finite", "never finite"],
)
def test_a_tie_keeps_the_earlier_epoch_and_nan_is_never_best(scores, best):
    assert scripted(scores).params == best


def test_a_converged_point_that_ties_is_returned():
    watching = Validation(HELD_OUT, highest="near")
    result = fit(learning_rate=0.5, extras=Extras(evaluate=evaluate), validation=watching)
    assert result.converged and result.history.validation_metrics["near"][-5] == 1
    assert_same_run(result, fit(learning_rate=0.5, extras=Extras(evaluate=evaluate)))


def test_resuming_keeps_the_best_and_the_patience(tmp_path):
    scores = [5, 7, 1, 6, 2, 4, 9, 0]
    whole = scripted(scores, patience=3)
    first = scripted(scores, epochs=3, patience=3, checkpoint=tmp_path)
    loaded = jaxgd.load(tmp_path)
    assert_array_equal(loaded.history.validation_metrics["score"], scores[:3])
    for options in ({"resume": first}, {"resume": loaded}, {"checkpoint": tmp_path}):
        rest = scripted(scores, patience=3, **options)
        assert_same_run(rest, whole)
        assert_array_equal(rest.history.validation_metrics["w"], [1, 2, 3, 4, 5])
    for watch in ({"lowest": "score"}, {"highest": "w"}, {"highest": None}):
        with pytest.raises(ValueError, match="metrics, or the one that it watches"):
            scripted(scores, watch=watch, resume=first)
        with pytest.raises(ValueError, match="aux or validation"):
            scripted(scores, watch=watch, resume=loaded)
        with pytest.raises(ValueError, match="differs in its watched metric"):
            scripted(scores, watch=watch, checkpoint=tmp_path)


def test_names_stay_text(tmp_path, capsys):
    names = ["a/b", "a", "0", "", "loss", "{x}%s\x1b[2J\n", "é$"]
    named = lambda w, x, y: (squared(w, x, y), {name: at for at, name in enumerate(names)})
    options = {"extras": Extras(evaluate=named), "validation": Validation(HELD_OUT, lowest="a/b")}
    fit(checkpoint=tmp_path, progress=True, **options, **STEPS)
    bar = capsys.readouterr().err
    assert "val_loss=" in bar and "val.loss=4" in bar and r"\x1b[2J\n'=5" in bar
    assert "\x1b[2J" not in bar
    resumed = fit(resume=jaxgd.load(tmp_path), **options, **STEPS)
    for result in (jaxgd.load(tmp_path), resumed):
        frame = result.history.to_frame()
        for at, name in enumerate(names):
            assert_allclose(frame[f"validation.{name}"], at, rtol=1e-6)


@pytest.mark.slow
def test_a_sweep_follows_the_watched_metric():
    """The least rate has the worst loss, and the smallest parameters."""
    sized = lambda w, x, y: (squared(w, x, y), {"size": w @ w})
    options = {"extras": Extras(evaluate=sized), "validation": Validation(HELD_OUT, lowest="size")}
    runs = jaxgd.sweep(squared, START, DATA, **options | STEPS | {"learning_rate": [0.2, 0.05]})
    alone = fit(squared, **options, **STEPS)
    assert runs.best_index == 1
    assert_allclose(runs.best.params, alone.params, rtol=1e-5)
    sizes = runs.history.to_frame()["validation.size"][1]
    assert_allclose(sizes, alone.history.validation_metrics["size"], rtol=1e-5)


def test_the_best_is_measured_again_when_a_callback_replaces_the_data():
    """On the training data, whose target moves from 1 to 4."""
    near = lambda w, y: (-w, {"closeness": -abs(w - y)})
    result = minimize(
        lambda w, y: -w,
        0.0,
        [1.0],
        learning_rate=1.0,
        epochs=6,
        extras=Extras(evaluate=near),
        validation=Validation(highest="closeness"),
        callbacks=[Callback(lambda run: run.replace(data=[4.0]), steps=2)],
    )
    assert result.params == 4


@pytest.mark.parametrize(
    ("more", "watch", "error", "message"),
    [
        ([{"a": 1, "b": 2}], {"highest": "c"}, ValueError, r"is 'c', but .* are \['a', 'b'\]"),
        ([], {"lowest": "c"}, ValueError, "there are no metrics"),
        ([{"a": 1}], {"lowest": "a", "highest": "a"}, ValueError, "both highest and lowest"),
        ([{"a": 1}], {"highest": True}, TypeError, "must be the name of a metric"),
        ([1.0], {}, TypeError, "as a dictionary with string keys"),
        ([{1: 1.0}], {}, TypeError, "as a dictionary with string keys"),
        ([{"a": "high"}], {}, TypeError, "'a' must be real or boolean"),
        ([{"a": np.ones(4)}], {}, ValueError, r"'a' must be a scalar or one value per row"),
        ([{"a": 1}, {"b": 1}], {}, TypeError, "all the metrics in one dictionary"),
    ],
)
def test_refusals(more, watch, error, message):
    extras = Extras(evaluate=lambda w, x, y: (squared(w, x, y), *more))
    with pytest.raises(error, match=message):
        fit(extras=extras, validation=Validation(HELD_OUT, **watch), **STEPS)

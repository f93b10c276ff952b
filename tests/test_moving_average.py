"""`Extras(ema=)`, against averages worked out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Callback, Constraints, Extras, Status, Validation, minimize, stop
from jaxgd._api.call import Call
from jaxgd._api.prepare import prepare
from jaxgd._methods.moving_average import _kept
from tests.common import DATA, START, assert_same_run, fit, least_squares, q, regression, squared

EMA = Extras(ema=0.7)
STEPS = {"batch_size": 8, "epochs": 5}
RATE = STEPS | {"learning_rate": 0.1}


def averaged(points, decay):
    """`decay` may be one for each step."""
    average = 0
    for t, (point, d) in enumerate(zip(points, np.broadcast_to(decay, len(points))), 1):
        keep = min(d, (t - 1) / (t + 8))
        average = keep * average + (1 - keep) * np.asarray(point, float)
    return average


def points_of(run):
    """What a run without `ema` reports after each step."""
    points = []
    return points, run(callbacks=[Callback(lambda run: points.append(run.params), steps=1)])


def test_a_numpy_loop_validates_and_returns_the_same_average():
    (x, y), (held_x, held_y) = DATA, regression(20, seed=1)
    w, points, ends = START, [], []
    for _ in range(5):
        for at in range(0, 50, 8):
            rows, targets = x[at : at + 8], y[at : at + 8]
            w = w - 0.1 * rows.T @ (rows @ w - targets) / len(rows)
            points.append(w)
        ends.append(averaged(points, 0.7))
    losses = [squared(end, held_x, held_y).mean() for end in ends]
    with jax.numpy_rank_promotion("raise"):
        result = fit(extras=EMA, validation=Validation((held_x, held_y)), shuffle=False, **RATE)
    assert_allclose(result.history.validation_loss, losses, rtol=1e-4)
    assert_allclose(result.params, ends[np.argmin(losses)], rtol=1e-5)
    assert_allclose(result.loss, squared(result.params, x, y).mean(), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": optax.adam(0.1), "constraints": Constraints(upper=2.0)},
        {"optimizer": optax.contrib.schedule_free_adamw(0.1)},
        {"optimizer": optax.lbfgs(), "batch_size": None},
    ],
    ids=["untuned", "adam with bounds", "schedule-free", "line search"],
)
def test_it_averages_what_any_optimizer_reports_and_changes_no_step(options):
    points, plain = points_of(lambda **more: fit(stop=None, **STEPS | options, **more))
    result = fit(extras=EMA, stop=None, **STEPS | options)
    assert_allclose(result.params, averaged(points, 0.7), rtol=1e-5)
    assert_allclose(result.history.loss, plain.history.loss, rtol=1e-4)
    assert_array_equal(result.history.learning_rate, plain.history.learning_rate)


def test_a_short_run_is_not_dragged_towards_its_start():
    result = minimize(q, 1000.0, learning_rate=0.25, epochs=60, extras=Extras(ema=0.9999))
    assert abs(result.params - 3) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("constraints", "expected"),
    [
        ({"positive": True}, lambda points: np.exp(averaged(np.log(points), 0.7))),
        ({"simplex": True}, lambda points: averaged(points, 0.7)),
        (
            {"project": optax.projections.projection_l2_sphere},
            lambda points: (mean := averaged(points, 0.7)) / np.linalg.norm(mean),
        ),
    ],
    ids=["positive", "simplex", "sphere"],
)
def test_the_average_is_feasible(constraints, expected):
    run = lambda **more: minimize(
        squared, np.ones(3) / 3, DATA, constraints=Constraints(**constraints), **RATE, **more
    )
    assert_allclose(run(extras=EMA).params, expected(points_of(run)[0]), rtol=1e-5, atol=1e-7)


def test_the_verdict_and_the_rules_judge_the_average():
    run = lambda **more: fit(learning_rate=0.5, **more)
    plain, slow = run(), Extras(ema=0.9999)
    assert plain.converged
    assert run(extras=slow, max_steps=plain.steps).status == Status.BUDGET
    result = run(extras=slow)
    error = lambda run: np.abs(run.params - least_squares(*DATA)).max()
    assert result.converged and error(result) < 2 * error(plain) < 1e-4
    for rule, value in [
        (stop.target_loss(0.006), lambda w: squared(w, *DATA).mean() / 0.006),
        (stop.gradient_norm(1e-2), lambda w: 100 * np.linalg.norm(slope(w))),
    ]:
        result = run(extras=slow, stop=rule)
        assert result.status == Status.STOPPED and value(result.params) <= 1


def slope(w):
    x, y = DATA
    return x.T @ (x @ np.asarray(w) - y) / len(y)


def test_the_average_reaches_a_point_at_rest_exactly():
    """Increments of a thousandth of the gap would round to nothing 6e-5 short of it."""
    rate = lambda step: 0.5 * (step == 9000)
    extras = Extras(ema=0.999)
    assert minimize(q, 1.0, learning_rate=rate, epochs=30_000, extras=extras, stop=None).params == 3


def test_a_diverged_run_returns_a_finite_point():
    with pytest.warns(jaxgd.ConvergenceWarning):
        result = fit(extras=EMA, **RATE | {"learning_rate": 1e4})
    assert result.status == Status.DIVERGED and np.isfinite(result.loss)


def test_callbacks_see_the_optimizer_and_restart_the_average():
    """Each step adds one, and the model state counts them."""
    optimizer = optax.inject_hyperparams(optax.sgd)(1.0)

    def jump(run):
        state = run.optimizer_state
        faster = state._replace(hyperparams=state.hyperparams | {"learning_rate": 2.0})
        run.replace(params=100.0, optimizer_state=faster)

    result = minimize(
        lambda w, state: (-w, state + 1),
        0.0,
        optimizer=optimizer,
        epochs=9,
        extras=Extras(state=0, ema=0.7),
        callbacks=[Callback(jump, steps=5)],
    )
    assert result.state == 9
    assert_allclose(result.params, averaged([102, 104, 106, 108], 0.7), rtol=1e-6)


@pytest.mark.slow
def test_jit_vmap_and_sweep():
    run = lambda decay: fit(squared, extras=Extras(ema=decay), **RATE).params
    both = jax.jit(jax.vmap(run))(jnp.array([0.3, 0.7]))
    assert_allclose(both, [run(0.3), run(0.7)], rtol=1e-5)
    runs = jaxgd.sweep(squared, START, DATA, extras=EMA, learning_rate=[0.01, 0.1], **STEPS)
    assert_allclose(runs.best.params, both[1], rtol=1e-5)


RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(4200, 8))
PAIRS = RNG.choice([*range(40), 4199], (70, 2)), RNG.normal(size=70)


def pairs(table, ids, y):
    return ((table[ids[:, 0]] * table[ids[:, 1]]).sum(-1) - y) ** 2


def on_table(decay, steps, **options):
    options = {"batch_size": 4, "max_steps": steps, "extras": Extras(ema=decay)} | options
    return minimize(pairs, TABLE, PAIRS, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer", [optax.sgd(0.02), jaxgd.lazy(optax.adam(0.05)), None], ids=["sgd", "lazy", "own"]
)
def test_a_table_goes_by_rows_and_its_average_is_exact(optimizer):
    call = Call(pairs, TABLE, PAIRS, batch_size=4, optimizer=optimizer, extras=EMA)
    assert prepare(call).problem.method.tables == (0,)
    points, _ = points_of(lambda **more: on_table(None, 40, optimizer=optimizer, **more))
    with jax.numpy_rank_promotion("raise"):
        result = on_table(0.7, 40, optimizer=optimizer)
    assert_allclose(result.params, averaged(points, 0.7), atol=2e-6)
    assert_array_equal(result.params[40:-1], np.float32(TABLE[40:-1]))

    first = on_table(0.7, 25, optimizer=optimizer)
    assert_same_run(on_table(0.7, 15, optimizer=optimizer, resume=first), result)
    changed = on_table(0.3, 15, optimizer=optimizer, resume=first)
    assert_allclose(changed.params, averaged(points, [0.7] * 25 + [0.3] * 15), atol=2e-6)


@pytest.mark.slow
def test_a_table_may_go_on_densely():
    points = []
    record = [Callback(lambda run: points.append(run.params), steps=1)]
    for decay, callbacks in ((None, record), (0.7, None)):
        first = on_table(decay, 25, learning_rate=0.02, callbacks=callbacks)
        options = {"batch_size": None, "resume": first, "callbacks": callbacks}
        result = on_table(decay, 3, learning_rate=0.02, **options)
    assert_allclose(result.params, averaged(points, 0.7), atol=2e-6)


@given(st.integers(1, 400), st.integers(0, 400), st.floats(0.001, 0.999))
def test_the_closed_form_is_the_product(since, gap, decay):
    keeps = [min(decay, (t - 1) / (t + 8)) for t in range(since + 1, since + gap + 1)]
    found = _kept(np.int32([since]), np.int32(since + gap), np.float64(decay))
    assert_allclose(found, np.prod(keeps), rtol=1e-9, atol=1e-300)


def test_a_loader():
    batches = [(x, y) for x, y in zip(*(np.split(a, range(8, 50, 8)) for a in DATA))]
    result = fit(squared, iter(batches), extras=EMA, learning_rate=0.1)
    alone = fit(squared, extras=EMA, shuffle=False, **RATE | {"epochs": 1})
    assert_allclose(result.params, alone.params, rtol=1e-5)


def test_checkpoints(tmp_path):
    run = lambda steps, extras=EMA, **more: fit(
        batch_size=8, optimizer=optax.adam(0.1), max_steps=steps, extras=extras, **more
    )
    whole, first = run(30), run(17, checkpoint=tmp_path)
    loaded = jaxgd.load(tmp_path, START)
    assert_array_equal(loaded.params, first.params)
    assert_same_run(run(13, resume=loaded), whole)
    assert_same_run(run(30, checkpoint=tmp_path), whole)
    for other in (Extras(ema=0.8), None):
        with pytest.raises(ValueError, match="differs in its ema"):
            run(30, other, checkpoint=tmp_path)
    for earlier in (first, loaded):
        with pytest.raises(ValueError, match=r"differs in its .*ema"):
            run(13, None, resume=earlier)


@pytest.mark.parametrize(
    ("decay", "options", "error", "message"),
    [
        (True, RATE, TypeError, "ema must be a decay"),
        ("0.9", RATE, TypeError, "ema must be a decay"),
        (1, RATE, ValueError, "above 0 and below 1"),
        (np.nan, RATE, ValueError, "above 0 and below 1"),
        (0.9, {}, ValueError, "their last point is their best"),
        (0.9, {"optimizer": "lbfgs"}, ValueError, "their last point is their best"),
        (0.9, RATE | {"constraints": Constraints(l1=0.1)}, ValueError, "blur the exact zeros"),
    ],
)
def test_refusals(decay, options, error, message):
    with pytest.raises(error, match=message):
        fit(extras=Extras(ema=decay), **options)

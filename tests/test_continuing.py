"""What a checkpoint recognises, and what a continued run keeps and forgets."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Callback, Extras, Status, Validation, minimize, stop
from jaxgd._staging.fingerprint import fingerprint
from jaxgd._staging.traced import trace
from tests.common import DATA, START, assert_same_run, fit, q, regression, squared

OPTIONS = {"batch_size": 10, "optimizer": optax.adam(0.01)}
WEIGHTS = np.arange(3.0)


def scanned(step):
    return lambda w: jax.lax.scan(lambda total, x: (step(total, x), None), 0.0, w)[0]


def reordered(w):
    b, _unused, a = jnp.cos(w), jnp.exp(w), jnp.sin(w)
    return b + a


def digest(function):
    return fingerprint(trace(function, np.zeros(3, np.float32)))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (q, jax.jit(q)),
        (q, jax.checkpoint(q)),
        (q, lambda w: jnp.square(w - 3).sum()),
        (lambda w: 0.3 * w + 2, lambda w: jax.jit(lambda w, a, b: a * w + b)(w, 0.3, 2)),
        (lambda w: w @ WEIGHTS, jax.jit(lambda w: w @ WEIGHTS)),
        (lambda w: jax.nn.softplus(w).mean(), jax.jit(lambda w: jax.nn.softplus(w).mean())),
        (lambda w: jnp.sin(w) + jnp.cos(w), reordered),
        (scanned(lambda a, x: a * 0.9 + x), scanned(jax.jit(lambda a, x: a * 0.9 + x))),
    ],
)
def test_one_computation_has_one_fingerprint(one, other):
    assert digest(one) == digest(other)


def test_other_computations_have_other_fingerprints():
    functions = [
        *(lambda w, a=a: jax.jit(lambda w: w * a)(w) for a in (0.3, 0.3001, 0, WEIGHTS, -WEIGHTS)),
        *(scanned(lambda total, x, a=a: total * a + x) for a in (0.9, 0.8)),
        *(lambda w, at=at: w[at] for at in (0, 1)),
        *(lambda w, f=f: jax.lax.cond(w[0] > 9, f, jnp.abs, w) for f in (jnp.sin, jnp.cos)),
        *(lambda w, s=s: w + jax.random.normal(jax.random.key(s)) for s in (0, 1)),
        *(lambda w: w - 3, lambda w: 3 - w, lambda w: w**2, lambda w: w**3, lambda w: w),
        *(jax.nn.relu, jax.nn.softplus, jax.lax.stop_gradient),
        lambda w: w.astype(jnp.bfloat16).astype(jnp.float32),
    ]
    assert len(set(map(digest, functions))) == len(functions)


@pytest.mark.slow
def test_a_renamed_or_jitted_helper_continues(tmp_path):
    def predict(w, x):
        return x @ w

    def model(w, x):
        return x @ w

    for epochs, helper in enumerate([predict, jax.jit(predict), jax.jit(model)], 1):
        loss = lambda w, x, y, helper=helper: (helper(w, x) - y) ** 2 / 2
        result = fit(loss, epochs=epochs, checkpoint=tmp_path, **OPTIONS)
    assert_same_run(result, fit(squared, epochs=3, **OPTIONS))


def test_another_constraint_is_refused(tmp_path):
    within = lambda radius: jaxgd.Constraints(
        project=lambda w: optax.projections.projection_l2_ball(w, radius)
    )
    fit(epochs=1, checkpoint=tmp_path, constraints=within(50.0), **OPTIONS)
    with pytest.raises(ValueError, match="differs in its constraints"):
        fit(epochs=2, checkpoint=tmp_path, constraints=within(60.0), **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("method", [OPTIONS, {"batch_size": 10}, {}])
def test_a_loaded_result_resumes(tmp_path, method):
    def loss(p, x, y, **state):
        value = squared(jnp.stack(p[:3]), x, y) + sum(q(leaf) for leaf in p[3:])
        return (value, jax.tree.map(lambda n: n + 1, state["state"])) if state else value

    start = list(np.arange(12.0))  # enough for names to sort out of order
    extras = Extras(state={"calls": 0} if method else None)
    run = lambda steps, **more: minimize(
        loss, start, DATA, max_steps=steps, extras=extras, stop=stop.plateau(9), **method | more
    )
    first = run(2, checkpoint=tmp_path)
    expected = run(7, resume=first)
    for loaded in (jaxgd.load(tmp_path, start), jax.device_get(jaxgd.load(tmp_path))):
        assert_same_run(resumed := run(7, resume=loaded), expected)
        assert resumed.state == expected.state
    with pytest.raises(ValueError, match="resume comes from a run that differs"):
        run(7, resume=loaded, optimizer=optax.adagrad(0.1))


def test_new_terms_reopen_an_ended_run(tmp_path):
    rough = {"learning_rate": 0.05, "checkpoint": tmp_path / "rough"}
    raised = lambda x: q(x) + 1
    assert abs(minimize(raised, 0.0, stop=stop.converged(0.1), **rough).params - 3) > 0.01
    assert_allclose(minimize(raised, 0.0, **rough).params, 3, rtol=1e-3)
    halt = lambda run: run.epoch == 2 and run.stop()
    assert fit(epochs=4, callbacks=[halt], checkpoint=tmp_path / "halted", **OPTIONS).epochs == 2
    assert_same_run(
        fit(epochs=5, checkpoint=tmp_path / "halted", **OPTIONS), fit(epochs=5, **OPTIONS)
    )


def test_replaced_data_is_saved(tmp_path):
    swap = lambda run: run.epoch == 1 and run.replace(data=regression(seed=1))
    options = OPTIONS | {"callbacks": [swap], "extras": Extras(weights=np.arange(50.0))}
    for epochs in (2, 3, 4):
        result = fit(epochs=epochs, checkpoint=tmp_path, **options)
    assert_same_run(result, fit(epochs=4, **options))


@pytest.mark.parametrize("name", ["hidden=[64, 64]", "a b#c%20?*{x}"])
def test_any_local_path(tmp_path, name):
    for epochs in (1, 2):
        result = fit(epochs=epochs, checkpoint=tmp_path / name / "run", **OPTIONS)
    assert_same_run(jaxgd.load(tmp_path / name / "run", START), result)


def test_a_url_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for url in ("no-such-scheme://bucket/run", type(tmp_path)("no-such-scheme://bucket/run")):
        with pytest.raises(ValueError, match="is a URL"):
            fit(epochs=1, checkpoint=url, **OPTIONS)
        with pytest.raises(ValueError, match="is a URL"):
            jaxgd.load(url)
    assert not list(tmp_path.iterdir())


PLATEAU = {"learning_rate": 0.1, "stop": stop.plateau(5, min_delta=1e-3)}
distance = lambda w, x: (w - x) ** 2


def test_a_rule_forgets_another_loss():
    done = minimize(distance, 0.0, [3.0], **PLATEAU)
    again = lambda target: minimize(distance, 0.0, target, resume=done, **PLATEAU).params
    swap = Callback(lambda run: run.step == 20 and run.replace(data=[70.0]), steps=1)
    replaced = minimize(distance, 0.0, [3.0], callbacks=[swap], **PLATEAU).params
    ends = [again([70.0]), jax.jit(again)(np.array([70.0])), replaced]
    assert_allclose(ends, 70, atol=0.1)


def test_a_rule_remembers_the_same_loss():
    whole = minimize(distance, 0.0, [3.0], **PLATEAU)
    first = minimize(distance, 0.0, [3.0], max_steps=whole.steps - 2, **PLATEAU)
    assert whole.status == Status.STOPPED
    assert_same_run(minimize(distance, 0.0, [3.0], resume=first, **PLATEAU), whole)


def test_patience_starts_again_on_other_validation_data():
    run = lambda held, **more: minimize(
        distance, 0.0, [3.0], learning_rate=0.01, validation=Validation(held, patience=4), **more
    )
    first = run([-1.0], epochs=3)  # its first epoch is its best
    assert run([-1.0], resume=first).epochs == 5
    assert run([-2.0], resume=first).epochs == 3 + 4

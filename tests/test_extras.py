"""What a loss can take and give, and models from Equinox and Flax."""

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Extras, Status, minimize
from tests.common import DATA, fit, least_squares, regression, squared

X, Y = DATA


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, 1, 16])
def test_aux_is_averaged_over_each_epochs_rows(size):
    loss = jaxgd.per_example(lambda w, x, y: (squared(w, x, y), {"y": y, "x": x, "up": y > 0}))
    aux = fit(
        loss, extras=Extras(aux=True), batch_size=size, learning_rate=0.01, epochs=2
    ).history.aux
    assert_allclose(aux["x"], [X.mean(0)] * 2, atol=1e-6)
    assert_allclose([aux["y"][1], aux["up"][1]], [Y.mean(), np.mean(Y > 0)], atol=1e-6)


def test_each_step_gets_a_fresh_key_and_its_number():
    loss = lambda w, key, step: (w**2, {"draw": jax.random.uniform(key), "step": step})
    options = {"extras": Extras(key=True, step=True, aux=True), "learning_rate": 0.5, "epochs": 40}
    result = minimize(loss, 1.0, seed=1, **options)
    assert result.status == Status.BUDGET  # a stochastic loss has no verdict
    assert_array_equal(result.history.aux["step"], np.arange(40))
    draws = [r.history.aux["draw"] for r in (result, minimize(loss, 1.0, seed=2, **options))]
    assert len(np.unique(draws)) == 80
    assert_array_equal(
        minimize(loss, 1.0, seed=jax.random.key(1), **options).history.aux["draw"], draws[0]
    )


def test_each_row_gets_its_own_key():
    loss = jaxgd.per_example(lambda w, x, key: (w - jax.random.normal(key)) ** 2)
    result = minimize(
        loss, 0.0, np.zeros(10_000), extras=Extras(key=True), learning_rate=0.5, epochs=1
    )
    assert abs(result.loss - 1) < 0.05 and abs(result.params) < 0.04


@pytest.mark.parametrize(("size", "steps"), [(None, 3), (16, 12)])
def test_state_is_carried_and_args_are_not_batched(size, steps):
    def loss(w, x, y, scale, state):
        return scale * squared(w, x, y), {
            "rows": state["rows"] + len(y),
            "calls": state["calls"] + 1,
        }

    extras = Extras(
        state={"rows": 0, "calls": 0},
        args=(4.0,),
        evaluate=lambda w, *_, state: state["calls"] * 1.0,
    )
    result = fit(loss, extras=extras, batch_size=size, learning_rate=0.01, epochs=3)
    assert result.state == {"rows": 150, "calls": steps}
    assert_allclose(result.loss, steps, rtol=1e-6)  # a weighted mean over batches
    assert_allclose(
        result.params, fit(batch_size=size, learning_rate=0.04, epochs=3).params, rtol=1e-5
    )


def test_weights_count_in_every_mode():
    weights = np.where(X[:, 0] > 0, 9, 1)
    y = Y + (X[:, 0] > 0) * X[:, 1]
    expected = least_squares(X * weights[:, None] ** 0.5, y * weights**0.5)
    assert abs(expected - least_squares(X, y)).max() > 0.2
    assert_allclose(
        fit(squared, (X, y), extras=Extras(weights=weights)).params, expected, rtol=1e-5
    )
    single = fit(data=(X, y), extras=Extras(weights=weights), batch_size=1, epochs=200)
    assert_allclose(single.params, expected, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, 32])
def test_accumulation_equals_the_large_batch(x64, size):
    def loss(w, x, y):
        assert len(y) <= 7
        return squared(w, x, y).mean()

    options = {"batch_size": size, "optimizer": optax.adam(0.1), "epochs": 5}
    assert_allclose(
        fit(loss, extras=Extras(chunk_size=7), **options).params, fit(**options).params, rtol=1e-10
    )


def _equinox():
    layers = [
        eqx.nn.MLP(3, 8, 16, 1, key=jax.random.key(0)),
        eqx.nn.Dropout(0.05),
        eqx.nn.Linear(8, "scalar", key=jax.random.key(1)),
    ]
    loss = jaxgd.per_example(lambda model, x, y, key: (model(x, key=key) - y) ** 2)
    evaluate = jaxgd.per_example(lambda model, x, y: (eqx.nn.inference_mode(model)(x) - y) ** 2)
    return loss, eqx.nn.Sequential(layers), Extras(key=True, evaluate=evaluate)


def _linen():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(1)(nn.BatchNorm(not train, momentum=0.9)(nn.Dense(8)(x)))[:, 0]

    def loss(params, x, y, state):
        predicted, state = Net().apply(
            {"params": params, **state}, x, True, mutable=["batch_stats"]
        )
        return (predicted - y) ** 2, state

    evaluate = lambda params, x, y, state: (
        (Net().apply({"params": params, **state}, x, False) - y) ** 2
    )
    variables = Net().init(jax.random.key(0), X, False)
    return loss, variables.pop("params"), Extras(state=variables, evaluate=evaluate)


def _nnx():
    # Flax 0.12.12's NNX does not import on JAX 0.12.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.02, rngs=rngs)
    graph, params, rest = nnx.split(
        nnx.Sequential(*layers, nnx.Linear(8, 1, rngs=rngs)), nnx.Param, ...
    )

    def loss(params, x, y, state):
        model = nnx.merge(graph, params, state, copy=True)
        return (model(x)[:, 0] - y) ** 2, nnx.split(model, nnx.Param, ...)[2]

    return loss, params, Extras(state=rest)


@pytest.mark.slow
@pytest.mark.parametrize("library", [_equinox, _linen, _nnx])
def test_models_of_real_libraries_train(library):
    loss, params, extras = library()
    result = minimize(
        loss,
        params,
        regression(512),
        extras=extras,
        optimizer=optax.adamw(0.01),
        batch_size=128,
        epochs=100,
    )
    assert result.loss < 0.4 and result.history.loss[0] > 5
    assert jax.tree.structure(result.params) == jax.tree.structure(params)
    if library is _equinox:
        assert result.params.layers[1].p == 0.05

"""No needless compile, and never a stale program."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd._api.call import Call
from jaxgd._api.prepare import prepare
from jaxgd._staging.cache import RecentlyUsed
from tests.common import fit, q, regression, squared


def one_step(loss):
    """Where a step of 0.5 from zero lands: the minimum, for a loss like `(x - a) ** 2`."""
    return jaxgd.minimize(loss, 0.0, learning_rate=0.5, epochs=1).params


@pytest.mark.parametrize(
    "method",
    [
        lambda rate: {"learning_rate": rate},
        lambda rate: {"optimizer": optax.adam(optax.cosine_decay_schedule(rate, int(1 / rate)))},
    ],
)
def test_another_lambda_rate_seed_budget_or_data_needs_no_compile(compiles, method):
    def run(k):
        loss = lambda w, x, y: squared(w, x, y) + jax.nn.relu(w).sum() * (0.03 * k)
        return fit(loss, regression(seed=k), batch_size=8, seed=k, epochs=k, **method(0.001 * k))

    first = run(1)
    compiles.clear()
    assert float(run(2).loss) != float(first.loss) and run(7).steps == 49
    assert not compiles


def test_the_loss_is_traced_once_for_each_batch_size():
    sizes = []

    def loss(w, x, y):
        sizes.append(len(y))
        return squared(w, x, y)

    fit(loss, batch_size=16, learning_rate=0.1, epochs=5)
    assert sorted(sizes) == [2, 16]


def _custom_vjp(target):
    f = jax.custom_vjp(lambda x: 0 * x)
    f.defvjp(lambda x: (0 * x, x), lambda x, bar: (2 * (x - target[0]) * bar,))
    return f


def _custom_jvp(target):
    f = jax.custom_jvp(jnp.sin)
    f.defjvps(lambda t, _, x: 2 * (x - target[0]) * t)
    return f


def _scan(target):
    step = lambda x: lambda total, _: (total + jnp.sum((x - target) ** 2), None)
    return lambda x: jax.lax.scan(step(x), 0.0, length=1)[0]


def _callback(target):
    read = lambda: jax.pure_callback(lambda: target[0], jax.ShapeDtypeStruct((), "float32"))
    return lambda x: (x - read()) ** 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda target: lambda x: (x - float(target[0])) ** 2,
        lambda target: lambda x: jnp.sum((x - target) ** 2),
        lambda target: lambda x: jax.jit(lambda x: jnp.sum((x - target) ** 2))(x),
        pytest.param(
            _scan,
            marks=pytest.mark.skipif(
                jax.config.values.get("jax_scan3", False),
                reason="scan has no reverse derivative under jax_scan3",
            ),
        ),
        _custom_vjp,
        _custom_jvp,
        _callback,
    ],
)
def test_a_changed_capture_is_never_stale(make):
    target = np.float32([3])
    loss = make(target)
    assert one_step(loss) == 3
    target[0] = 5
    assert one_step(loss) == 5
    assert one_step(make(np.float32([7]))) == 7


def test_a_changed_schedule_is_never_stale():
    rate = [0.5]
    optimizer = optax.sgd(lambda step: rate[0])
    assert jaxgd.minimize(q, 0.0, optimizer=optimizer, epochs=1).params == 3
    rate[0] = 0.25
    assert jaxgd.minimize(q, 0.0, optimizer=optimizer, epochs=1).params == 1.5


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_captured_array_is_an_argument(wrap):
    big = np.random.default_rng(0).random(2_000_000, np.float32)
    loss = wrap(lambda x: jnp.mean((x - big) ** 2))
    traced = prepare(Call(loss, 0.0)).landscape().loss
    value = lambda traced: traced.outputs([jnp.float32(0)])
    assert len(jax.jit(value).lower(traced).as_text()) < 10_000
    assert_allclose(one_step(loss), big.mean(), rtol=1e-4)


def test_calls_keep_nothing_alive():
    def run():
        captured = jnp.ones(5000)
        one_step(lambda x: jnp.mean((x - captured) ** 2))
        return weakref.ref(captured)

    references = [run() for _ in range(3)]
    gc.collect()
    before = len(jax.live_arrays())
    references += [run() for _ in range(100)]
    gc.collect()
    assert len(jax.live_arrays()) <= before and not any(ref() is not None for ref in references)


def test_the_cache_drops_what_was_used_least_recently():
    cache, made = RecentlyUsed(2), []
    for key in "abacab":
        cache.get(key, lambda key=key: made.append(key))
    assert made == list("abcb")


def test_the_counter_sees_a_compile(compiles):
    def novel(x):
        return x + 1

    jax.jit(novel)(1.0)
    assert compiles == ["jit(novel)"]

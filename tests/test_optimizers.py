import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib

import jaxgd
from tests.common import DATA, START, fit, least_squares, q, squared, squared_gradient

PLAIN, VALUE = lambda f, v, g: {}, lambda f, v, g: {"value": v}
SEARCH = lambda f, v, g: {"value": v, "grad": g, "value_fn": f}
ascent = optax.chain(contrib.normalize(), optax.sgd(0.01))
OPTIMIZERS = {
    "momentum": (optax.sgd(0.05, momentum=0.9), PLAIN),
    "chain": (optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1)), PLAIN),
    "lbfgs": (optax.lbfgs(), SEARCH),
    "backtracking": (
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9)),
        SEARCH,
    ),
    "polyak": (optax.polyak_sgd(0.5), VALUE),
    "schedule-free": (optax.chain(optax.clip(9), contrib.schedule_free_adamw(0.1)), PLAIN),
    "accumulated": (optax.MultiSteps(optax.polyak_sgd(0.5), 3), VALUE),
    "plateau": (optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau(patience=1)), VALUE),
    "sam": (contrib.sam(optax.sgd(0.1), ascent), PLAIN),
    "opaque sam": (
        contrib.sam(optax.sgd(0.1), ascent, opaque_mode=True),
        lambda f, v, g: {"grad_fn": lambda w, _: jax.grad(f)(w)},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_steps_as_in_a_loop_of_its_own(x64, name):
    optimizer, keywords = OPTIMIZERS[name]

    @jax.jit
    def step(w, state, x, y):
        loss = lambda w: squared(w, x, y).mean()
        value, gradient = jax.value_and_grad(loss)(w)
        updates, state = optimizer.update(gradient, state, w, **keywords(loss, value, gradient))
        return w + updates, state

    w, state = START, optimizer.init(START)
    for first in [0, 25] * 4:
        w, state = step(w, state, *(part[first : first + 25] for part in DATA))
    if name == "schedule-free":
        w = contrib.schedule_free_eval_params(state[1], w)
    result = fit(optimizer=optimizer, batch_size=25, shuffle=False, epochs=4)
    assert_allclose(result.params, w, rtol=1e-6)


def test_a_line_search_uses_a_hand_derived_gradient():
    opaque = lambda *args: jax.lax.stop_gradient(squared(*args))
    result = fit(opaque, optimizer=optax.lbfgs(), grad=squared_gradient)
    assert result.converged
    assert_allclose(result.params, least_squares(*DATA), rtol=1e-4)


def test_a_factory_takes_a_schedule_in_epochs():
    rate = jaxgd.by_epoch(lambda epoch: 0.1 * 0.5**epoch)
    result = fit(optimizer=optax.adam, learning_rate=rate, batch_size=16, epochs=3)
    assert_allclose(result.history.learning_rate, [0.1, 0.05, 0.025], rtol=1e-6)
    same = optax.adam(optax.exponential_decay(0.1, 4, 0.5, staircase=True))
    assert_allclose(result.params, fit(optimizer=same, batch_size=16, epochs=3).params, rtol=1e-5)
    with pytest.raises(TypeError, match="length of an epoch"):
        fit(optimizer=optax.adam(rate))


def test_optimizers_see_the_users_structure():
    optimizer = optax.multi_transform(
        {"a": optax.sgd(0.5), "b": optax.set_to_zero()}, {"u": "a", "v": "b"}
    )
    loss = lambda p: q(p["u"]) + q(p["v"])
    assert jaxgd.minimize(loss, {"u": 0, "v": 0}, optimizer=optimizer, epochs=1).params == {
        "u": 3,
        "v": 0,
    }


def test_apply_if_finite_skips_a_bad_batch():
    x, y = DATA[0].copy(), DATA[1]
    x[7, 1] = np.nan
    optimizer = optax.apply_if_finite(optax.sgd(0.1), 5)
    result = fit(data=(x, y), optimizer=optimizer, batch_size=5, epochs=30)
    assert result.status == jaxgd.Status.BUDGET and np.isfinite(result.history.loss).all()
    assert_allclose(result.params, [1, 2, 3], atol=0.1)


@pytest.mark.parametrize("options", [{"learning_rate": 0.1}, {"optimizer": optax.adam(0.1)}, {}])
def test_complex_parameters(options):
    result = jaxgd.minimize(lambda z: jnp.abs(z - (1 + 2j)) ** 2, 0j, **options)
    assert result.converged and abs(result.params - (1 + 2j)) < 1e-4


def test_half_precision_trains_on_float32_weights():
    result = jaxgd.minimize(lambda w: -w, jnp.bfloat16(1), learning_rate=1e-3, epochs=1000)
    assert result.params.dtype == jnp.bfloat16 and result.params == 2


def test_lookahead_is_refused_by_name():
    with pytest.raises(TypeError, match="lookahead keeps two sets"):
        fit(optimizer=optax.lookahead(optax.sgd(0.1), 3, 0.5))


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (contrib.dpsgd(0.1, 10.0, 0.0, 0), "gradient for each row"),
        (optax.stateless(lambda g, _: -0.1 * g.mean()), r"updates have shapes \[\(\)\]"),
        (optax.stateless(lambda g, _: -0.1 * g[None]), r"updates have shapes \[\(1, 3\)\]"),
        (optax.GradientTransformation(lambda _: (), lambda g, *_: (g, (g,))), "changes structure"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused(optimizer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(optimizer=optimizer, batch_size=10)


def test_a_monitor_measures_each_step():
    optimizer, seen = optax.chain(optax.sgd(0.1), optax.monitor({"size": optax.tree.norm})), []
    read = lambda run: seen.append(run.optimizer_state[1].measurements["size"])
    jaxgd.minimize(q, 0.0, optimizer=optimizer, epochs=2, callbacks=[read])
    assert_allclose(seen, [0.6, 0.48], rtol=1e-6)


@pytest.mark.slow
def test_an_optimizer_that_needs_the_value_and_the_function():
    optimizer = optax.chain(contrib.sophia(0.1), contrib.reduce_on_plateau())
    w, state = jnp.zeros(3), optimizer.init(jnp.zeros(3))
    update = jax.jit(lambda w, s: optimizer.update(jax.grad(q)(w), s, w, value=q(w), obj_fn=q))
    for _ in range(3):
        step, state = update(w, state)
        w = w + step
    assert_allclose(jaxgd.minimize(q, START, optimizer=optimizer, epochs=3).params, w, rtol=1e-5)


def test_schedule_free_on_part_of_a_tree_or_on_one_vector():
    free, params = contrib.schedule_free_sgd(0.1), {"a": {"x": 0.0, "y": START}, "b": START}
    loss = lambda p: sum(map(q, jax.tree.leaves(p)))
    jump = lambda run: run.step == 2 and run.replace(params=jax.tree.map(lambda x: x - 9, params))
    run = lambda optimizer: (
        jaxgd.minimize(loss, params, optimizer=optimizer, epochs=5, callbacks=[jump]).params
    )
    averaged, plain = run(free), run(optax.sgd(0.1))
    parted = run(
        optax.partition({"free": free, "plain": optax.sgd(0.1)}, {"a": "plain", "b": "free"})
    )
    close = lambda *trees: jax.tree.map(lambda *pair: assert_allclose(*pair, rtol=1e-5), *trees)
    close(parted, {"a": plain["a"], "b": averaged["b"]})
    close(run(optax.flatten(free)), averaged)


def test_replacing_the_point_moves_a_schedule_free_average():
    seen = []
    jump = lambda run: (run.replace(params=10.0), seen.append(run.params))
    jaxgd.minimize(q, 0.0, optimizer=contrib.schedule_free_sgd(0.1), epochs=3, callbacks=[jump])
    assert_allclose(seen, [10, 10, 10], rtol=1e-6)


def test_an_injected_rate_is_that_of_the_step_taken():
    optimizer = optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.4, 0, 4))
    rates = fit(optimizer=optimizer, epochs=4, stop=None).history.learning_rate
    assert_allclose(rates, [0.4, 0.3, 0.2, 0.1], rtol=1e-6)


def test_a_rate_test_passes_on_its_options():
    test = lambda *a, **k: jaxgd.diagnostics.learning_rate_test(*a, 0.0, **k).losses
    assert_allclose(test(lambda x, a: (x - a) ** 2, extras=jaxgd.Extras(args=(3.0,))), test(q))

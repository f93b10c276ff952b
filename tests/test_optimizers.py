import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib

import jaxgd
from tests.common import *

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

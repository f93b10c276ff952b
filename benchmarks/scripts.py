"""The research examples, each beside the same job as a hand-written jitted loop."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import rivals
from benchmarks.timing import race


def _lbfgs(loss, start, steps, tolerance=0.0):
    optimizer, evaluate = optax.lbfgs(), optax.value_and_grad_from_state(loss)

    def step(carry):
        params, state = carry
        value, gradient = evaluate(params, state=state)
        updates, state = optimizer.update(
            gradient, state, params, value=value, grad=gradient, value_fn=loss
        )
        return optax.apply_updates(params, updates), state

    def unfinished(carry):
        count, gradient = optax.tree.get(carry[1], "count"), optax.tree.get(carry[1], "grad")
        return (count == 0) | ((count < steps) & (optax.tree.norm(gradient) > tolerance))

    start = jax.tree.map(lambda leaf: jnp.asarray(leaf, "float32"), start)
    return jax.lax.while_loop(unfinished, step, (start, optimizer.init(start)))[0]


def _keyed(loss, start, optimizer, steps):
    step, keys = rivals.optax_step(loss, optimizer), jax.random.split(jax.random.key(0), steps)
    return jax.lax.scan(step, (start, optimizer.init(start)), (keys,))[0][0]


def _logged(p):
    return p | {"scale": jnp.exp(p["scale"])}


def max_likelihood(e):
    loss = lambda p: -e.log_likelihood(_logged(p), e.SAMPLE).mean()
    return -loss(_lbfgs(loss, {"mean": 0.0, "scale": 0.0}, 100, 1e-3))


def physics_informed(e):
    loss = lambda p: e.residual(p, e.GRID).mean()
    return loss(_lbfgs(loss, _keyed(e.on_fresh_points, e.START, optax.adam(0.01), 3000), 100))


def variational(e):
    loss = lambda p, key: -e.evidence_bound(_logged(p), key)
    return -loss(_keyed(loss, {"mean": 0.0, "scale": 0.0}, e.OPTIMIZER, 5000), jax.random.key(1))


def matrix_factorisation(e):
    return rivals.expert_program(e.loss, optax.adam(0.01), 128, 12)(e.START, e.SEEN)[0]


def flax_digits(e, epochs):
    """For as many epochs as the example took, keeping the best."""
    optimizer, (x, y) = optax.adam(3e-3), map(jnp.asarray, e.TRAINING)
    whole = len(y) // 64

    def step(carry, batch):
        (params, moments, state), (rows, key) = carry, batch
        (value, state), gradient = jax.value_and_grad(e.loss, has_aux=True)(
            params, x[rows], y[rows], key, state
        )
        updates, moments = optimizer.update(gradient, moments)
        return (optax.apply_updates(params, updates), moments, state), value

    def epoch(loop, key):
        (carry, best), keys = loop, jax.random.split(key, whole + 2)
        order = jax.random.permutation(keys[-1], len(y))
        carry, _ = jax.lax.scan(step, carry, (order[: whole * 64].reshape(-1, 64), keys[:-2]))
        carry, _ = step(carry, (order[whole * 64 :], keys[-2]))
        value, metrics = e.evaluate(carry[0], *e.HELD_OUT, carry[2])
        now = -metrics["accuracy"].mean(), carry[0], carry[2]
        return (carry, optax.tree.where(now[0] < best[0], now, best)), (value, now[0])

    loop = (e.START, optimizer.init(e.START), e.STATE), (jnp.inf, e.START, e.STATE)
    (_, best), _ = jax.lax.scan(epoch, loop, jax.random.split(jax.random.key(0), epochs))
    return e.evaluate(best[1], x, y, best[2])[0]


def lasso(e):
    """Proximal descent at the exact rate for each block; the columns are centred."""
    rate = len(e.DATA[1]) / np.linalg.norm(e.DATA[0], 2) ** 2

    def step(loop):
        p, gradient = loop[0], jax.grad(e.loss)(loop[0], *e.DATA)
        w = p["w"] - rate * gradient["w"]
        w = jnp.sign(w) * jnp.maximum(jnp.abs(w) - rate * e.STRENGTH, 0)
        return {"w": w, "b": p["b"] - gradient["b"]}, jnp.abs(w - p["w"]).max()

    p, _ = jax.lax.while_loop(lambda loop: loop[1] > 1e-3, step, (e.START, 1.0))
    return e.loss(p, *e.DATA) + e.STRENGTH * jnp.abs(p["w"]).sum()


def multi_start(e):
    return jax.vmap(lambda start: e.himmelblau(_lbfgs(e.himmelblau, start, 100, 1e-3)))(
        e.STARTS
    ).min()


def tune_penalty(e):
    def outer(log_penalty):
        ridge = lambda w: e.error(w, *e.TRAINING) + jnp.exp(log_penalty) * (w @ w)
        linear = lambda apply, y: jnp.linalg.solve(jax.jacobian(apply)(y), y)
        w = jax.lax.custom_root(
            jax.grad(ridge), jnp.zeros(30), lambda _, w: _lbfgs(ridge, w, 100, 1e-3), linear
        )
        return e.error(w, *e.HELD_OUT)

    return rivals.expert_program(outer, optax.sgd(2.0), None, 40)(0.0, ())[0]


def examples(scale):
    jobs = (
        max_likelihood,
        physics_informed,
        variational,
        matrix_factorisation,
        flax_digits,
        lasso,
        multi_start,
        tune_penalty,
    )
    for by_hand in jobs:
        example = importlib.import_module(f"examples.research.{by_hand.__name__}")
        more = (example.fit().epochs,) if by_hand is flax_digits else ()
        rival = jax.jit(lambda job=by_hand, e=example, more=more: job(e, *more))
        ours = lambda e=example: e.fit().loss.min()
        for row in race(by_hand.__name__, ours, {"a hand-written jitted loop": rival}, rtol=0.1):
            yield {
                name: value
                for name, value in row.items()
                if "first" not in name and name != "rival"
            }

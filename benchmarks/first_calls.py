"""The first call in a fresh process, imports apart, with no cache on disk.

Each job sets up its data and returns jaxgd's call and the rival's. A call returns its final loss.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize

import jaxgd
from benchmarks import rivals
from benchmarks.rivals import L_BFGS_B
from benchmarks.speed import linear_task, network_task, ours, rosenbrock
from benchmarks.timing import timed


def _curve(rows):
    t = np.linspace(0, 10, rows)
    model = lambda xp, p, t: p[0] * xp.exp(-p[1] * t) * xp.cos(p[2] * t + p[3]) + p[4]
    y = model(np, [2, 0.3, 1.5, 0.4, 1], t) + np.random.default_rng(0).normal(0, 0.05, rows)
    loss = lambda p, t, y: jnp.mean((model(jnp, p, t) - y) ** 2)
    return loss, np.array([1.5, 0.2, 1.4, 0, 0.5]), (t, y)


def _negative_binomial(rows):
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(rows), rng.normal(size=(rows, 5))]
    y = 1.0 * rng.negative_binomial(3, 3 / (3 + np.exp(x @ [1, 0.5, -0.3, 0.2, 0, 0.1])))

    def loss(p, x, y):
        size, log_mean, gammaln = jnp.exp(p["size"]), x @ p["w"], jax.scipy.special.gammaln
        total = jnp.logaddexp(p["size"], log_mean)
        kernel = size * (p["size"] - total) + y * (log_mean - total)
        return -jnp.mean(gammaln(y + size) - gammaln(size) + kernel)

    return loss, {"w": np.zeros(6), "size": np.zeros(())}, (x, y)


def _predator_and_prey():
    import diffrax

    def field(t, y, p):
        return jnp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])

    times, true, first = np.linspace(0, 8, 40), np.array([1.1, 0.4, 0.1, 0.4]), np.array([10.0, 5])
    slope = lambda t, y: y * np.array([true[0] - true[1] * y[1], true[2] * y[0] - true[3]])
    path = scipy.integrate.solve_ivp(slope, (0, 8), first, t_eval=times, rtol=1e-8).y.T
    seen = path + np.random.default_rng(0).normal(0, 0.1, path.shape)

    def loss(p, times, seen):
        term, save = diffrax.ODETerm(field), diffrax.SaveAt(ts=times)
        solution = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 8, 0.05, first, p, saveat=save)
        return jnp.mean((solution.ys - seen) ** 2)

    return loss, true * [1.1, 0.9, 1.1, 0.9], (times, seen)


def gaussian_process(points):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(points, 8))

    def covariance(xp, p, x):
        z = x * xp.exp(-p[:-2])
        squares = (z * z).sum(1)
        signal = xp.exp(2 * p[-2] + z @ z.T - (squares[:, None] + squares[None]) / 2)
        return signal + xp.exp(2 * p[-1]) * xp.eye(points)

    def loss(p, x, y):
        root = jnp.linalg.cholesky(covariance(jnp, p, x))
        white = jax.scipy.linalg.solve_triangular(root, y, lower=True)
        return white @ white / 2 + jnp.log(jnp.diag(root)).sum()

    true = np.log([*rng.uniform(1.5, 4, 8), 1, 0.1])
    y = np.linalg.cholesky(covariance(np, true, x)) @ rng.normal(size=points)
    return loss, np.zeros(10), (x, y)


def _in_logarithms(make):
    """L-BFGS-B's first step has a length of one, which must not make a rate negative."""
    loss, start, data = make()
    return lambda p, *data: loss(jnp.exp(p), *data), np.log(start), data


def against_l_bfgs_b(make):
    loss, start, data = make()
    rival = rivals.l_bfgs_b(loss, start, jax.device_put(data))
    return lambda: converged_loss(jaxgd.minimize(loss, start, data)), rival


def _in_float64(calls, make):
    jax.config.update("jax_enable_x64", True)
    return calls(make)


def against_optimistix(make):
    import optimistix

    jax.config.update("jax_enable_x64", True)
    loss, start, data = make()

    def rival():
        function = lambda p, data: loss(p, *data)
        solver, first = optimistix.BFGS(1e-6, 1e-6), jax.device_put(start)
        found = optimistix.minimise(function, solver, first, data, max_steps=2000, throw=False)
        return found.state.f_info.f

    return lambda: converged_loss(jaxgd.minimize(loss, start, data)), rival


def converged_loss(result):
    assert result.converged, result.message
    return result.loss


def five_row_counts():
    jax.config.update("jax_enable_x64", True)
    fits = [_curve(rows) for rows in (120, 150, 200, 333, 500)]

    def by_scipy(loss, start, data):
        return scipy.optimize.minimize(jax.jit(jax.value_and_grad(loss)), start, data, jac=True).fun

    return (
        lambda: sum(float(converged_loss(jaxgd.minimize(*fit))) for fit in fits),
        lambda: sum(by_scipy(*fit) for fit in fits),
    )


def plain_descent():
    """The rival is told how many steps are enough."""
    task = linear_task("logistic", 1000, 10, None, 2000)
    run = lambda: converged_loss(task.fit(learning_rate=0.5))
    return run, rivals.expert(task, optax.sgd(0.5))


def mini_batches(task, optimizer):
    return ours(task(), optimizer=optimizer), rivals.expert(task(), optimizer)


def classifier(rows, features):
    from sklearn.linear_model import LogisticRegression

    from jaxgd.estimators import GDClassifier

    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, features)) + rng.standard_normal((rows, 1))
    y = x @ rng.normal(0, 0.1, features) + rng.logistic(size=rows) > 0

    def fitted(model):
        z = x[:10_000] @ model.fit(x, y).coef_[0] + model.intercept_
        return np.mean(np.logaddexp(0, z) - y[:10_000] * z)

    rival = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-8)
    return partial(fitted, GDClassifier()), partial(fitted, rival)


def small_leaves(count, tuned):
    """Adam takes 200 steps on both sides, by when it is within 2% of the least loss."""
    rng = np.random.default_rng(0)
    x, start = rng.normal(size=(64, 3)).astype("f4"), list(rng.normal(size=(count, 3)).astype("f4"))
    loss = lambda p, x: sum(jnp.mean((jnp.sinh(leaf) - x) ** 2) for leaf in p) / count
    optimizer = optax.adam(0.05)

    def rival():
        step = jax.jit(rivals.optax_step(loss, optimizer))
        carry = start, optimizer.init(start)
        for _ in range(200):
            carry, value = step(carry, (x,))
        return value

    options = {"optimizer": optimizer, "max_steps": 200, "stop": None} if tuned else {}
    return lambda: jaxgd.minimize(loss, start, x, **options).loss, rival


class Job(NamedTuple):
    calls: Callable
    rival: str
    target: float | None
    rtol: float = 1e-6  # between the two final losses
    rounds: int = 3


BFGS, SCAN, STEP = "Optimistix BFGS", "one jit of nested scans", "a jitted optax step"
NEWTON = "scikit-learn newton-cholesky"
DEAR_TARGET = 0.67
DEAR = {
    "Gaussian process, 10 parameters, 520 points": partial(gaussian_process, 520),
    "4 log rates through diffrax": partial(_in_logarithms, _predator_and_prey),
}
JOBS = {
    "5-parameter curve, 200 rows": Job(partial(against_optimistix, partial(_curve, 200)), BFGS, 1),
    "negative binomial, 2,000 × 6": Job(
        partial(against_optimistix, partial(_negative_binomial, 2000)), BFGS, 1
    ),
    "5-variable Rosenbrock": Job(
        partial(against_optimistix, lambda: (rosenbrock, np.zeros(5), ())), BFGS, 1
    ),
    "the curve on five row counts": Job(five_row_counts, "SciPy BFGS, jitted gradient", 0.4, 1e-5),
    "4 ODE parameters through diffrax": Job(
        partial(against_optimistix, _predator_and_prey), BFGS, 1
    ),
    "logistic, 1k × 10, plain descent to convergence": Job(
        plain_descent, "a bare scan", 0.35, 1e-4
    ),
    "logistic, 1k × 10, batch 32": Job(
        partial(mini_batches, partial(linear_task, "logistic", 1000, 10, 32, 10), optax.sgd(0.1)),
        SCAN,
        None,
        0.02,
    ),
    "16-64-64-10 network, 2,000 rows, batch 32, Adam": Job(
        partial(
            mini_batches, partial(network_task, (16, 64, 64, 10), 2000, 32, 10), optax.adam(1e-3)
        ),
        SCAN,
        1,
        0.05,
    ),
    "GDClassifier, 400k × 60": Job(partial(classifier, 400_000, 60), NEWTON, 0.67),
    "GDClassifier, 1M × 100": Job(partial(classifier, 1_000_000, 100), NEWTON, 1),
    **{
        f"{count:,} leaves, {'Adam' if tuned else 'nothing tuned'}": Job(
            partial(small_leaves, count, tuned), STEP, 0.67, 0.02, 3 if count < 1000 else 1
        )
        for count in (300, 1000)
        for tuned in (True, False)
    },
}
JOBS |= {
    work: Job(partial(_in_float64, against_l_bfgs_b, make), L_BFGS_B, DEAR_TARGET)
    for work, make in DEAR.items()
}


def _launch(work, side):
    command = [sys.executable, "-m", "benchmarks.first_calls", work, str(side)]
    no_cache = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    process = subprocess.run(command, capture_output=True, text=True, env=no_cache)
    if "ModuleNotFoundError" in process.stderr:
        return None
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def compared(work, rounds):
    job = JOBS[work]
    pairs = [[_launch(work, side) for side in (0, 1)] for _ in range(rounds)]
    if None in pairs[0]:
        return {"work": work, "rival": job.rival, "note": "skipped: not installed"}
    mine, theirs = (np.median(runs, 0) for runs in zip(*pairs))
    same = np.isclose(mine[1], theirs[1], rtol=job.rtol, atol=1e-10)
    return {
        "work": work,
        "rival": job.rival,
        "jaxgd (s)": float(mine[0]),
        "rival (s)": float(theirs[0]),
        "ratio": statistics.median(b[0] / a[0] for a, b in pairs),
        "target": job.target,
        "jaxgd's peak (GB)": float(mine[2]),
        "note": None if same else f"other loss: {theirs[1]:.7g} against {mine[1]:.7g}",
    }


def first_calls(scale):
    for work in [work for work in JOBS if work not in DEAR][::scale]:
        yield compared(work, JOBS[work].rounds if scale == 1 else 1)


if __name__ == "__main__":
    call = JOBS[sys.argv[1]].calls()[int(sys.argv[2])]
    jax.jit(lambda x: x + 1)(1.0).block_until_ready()  # starts the compiler for both sides alike
    print(json.dumps([*timed(call), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6]))

"""What a call costs when the work is tiny."""

import itertools
import statistics
import subprocess
import sys

import jax
import numpy as np
import optax

import jaxgd
from benchmarks import rivals
from benchmarks.speed import EXPERT, linear_task, network_task, ours, rosenbrock
from benchmarks.timing import race, timed


def _optimistix():
    import optimistix

    solve = lambda: optimistix.minimise(
        lambda x, _: rosenbrock(x), optimistix.BFGS(1e-6, 1e-6), jax.numpy.array([-1.2, 1])
    )
    return lambda: rosenbrock(np.asarray(solve().value))


def _pair(size, epochs):
    task = lambda: linear_task("logistic", 1000, 10, size, epochs)
    return lambda: ours(task(), learning_rate=0.5), lambda: rivals.expert(task(), optax.sgd(0.5))


FIRST_CALLS = {
    "logistic, 1k × 10, batch 32": (*_pair(32, 10), EXPERT, 1 / 1.5),
    "the same, full batch, ends on its budget": (*_pair(None, 20), EXPERT, 1 / 1.5),
    "the same, full batch, converges": (*_pair(None, 2000), EXPERT, 1 / 1.5),
    "Rosenbrock, nothing tuned": (
        lambda: lambda: jaxgd.minimize(rosenbrock, np.array([-1.2, 1])).loss,
        _optimistix,
        "Optimistix",
        1 / 2,
    ),
}


def first_calls(scale):
    """Each in a process of its own, after the imports."""
    for work, (*_, rival, target) in FIRST_CALLS.items():
        launch = lambda side, work=work: subprocess.run(
            [sys.executable, "-m", __name__, work, side], capture_output=True, text=True
        )
        runs = [[launch(side) for side in "01"] for _ in range(3 if scale == 1 else 1)]
        if "ModuleNotFoundError" in runs[0][1].stderr:
            yield {"work": work, "rival": rival, "note": "skipped: not installed"}
            continue
        mine, theirs = (statistics.median(float(run.stdout) for run in side) for side in zip(*runs))
        yield {
            "work": work,
            "rival": rival,
            "jaxgd (s)": mine,
            "rival (s)": theirs,
            "ratio": theirs / mine,
            "target": target,
        }


def repeat_calls(scale):
    """One epoch, with a fresh lambda and a fresh rate each time."""
    rates = itertools.cycle([1e-3, 1.001e-3])
    for work, task in (
        ("logistic", linear_task("logistic", 100, 10, 32, 1)),
        ("16-64-64-10 network", network_task((16, 64, 64, 10), 100, 32, 1)),
    ):
        fit = lambda rate, task=task: (
            task._replace(loss=lambda *args: task.loss(*args)).fit(optimizer=optax.adam(rate)).loss
        )
        jitted = jax.jit(fit)
        against = {
            "the same call under jit": lambda jitted=jitted: jitted(1e-3),
            EXPERT: rivals.expert(task, optax.adam(1e-3)),
        }
        yield from race(
            f"{work}, 100 rows, Adam", lambda fit=fit: fit(next(rates)), against, rounds=21
        )


if __name__ == "__main__":
    call = FIRST_CALLS[sys.argv[1]][int(sys.argv[2])]()
    jax.jit(lambda x: x + 1)(1.0).block_until_ready()  # starts the compiler for both sides alike
    print(timed(call)[0])

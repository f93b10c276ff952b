"""What a call costs when the work is tiny."""

import itertools

import jax
import optax

from benchmarks import rivals
from benchmarks.speed import EXPERT, linear_task, network_task
from benchmarks.timing import race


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

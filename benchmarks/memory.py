"""How far a run raises the peak memory of a fresh process that already holds its inputs."""

import itertools
import sys

import jax
import numpy as np
import optax

import jaxgd
from benchmarks import rivals
from benchmarks.problems import training
from benchmarks.processes import in_fresh_process, peak
from benchmarks.timing import timed

MB = 2**20
SMALL = 40_000  # parameters of a first run, which loads the compiler and all that the method uses


def _normal(shape, scale=1.0):
    """With no temporary array, which would raise the peak before the run does."""
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    values *= scale
    return values


def _network(count):
    """Four square layers, and a fifth for ten classes."""
    width = round((count / 4) ** 0.5)
    shapes = itertools.pairwise([width] * 5 + [10])
    start = [(_normal(shape, width**-0.5), np.zeros(shape[1], np.float32)) for shape in shapes]
    return training.Task(
        training.network, start, (_normal((128, width)), np.arange(128) % 10), 32, 3
    )


def adam(count):
    task = _network(count)
    return lambda: task.fit(optimizer=optax.adam(1e-4), progress=False).loss


def adam_from_jax(count):
    """jaxgd keeps the start, and need not copy JAX's arrays to do so."""
    task = _network(count)
    start = jax.block_until_ready(jax.tree.map(jax.numpy.array, task.params))
    return lambda: task._replace(params=start).fit(optimizer=optax.adam(1e-4), progress=False).loss


def expert_adam(count):
    task, optimizer = _network(count), optax.adam(1e-4)
    return rivals.jitted_epochs(task, optimizer.init, rivals.optax_step(task.loss, optimizer))


def untuned(count):
    start, centres = _normal(count, 0), _normal(count)
    curvatures = np.random.default_rng(1).random(count, np.float32)
    loss = lambda p, t, c: ((1 + 9 * c) * (p - t) ** 2 + 0.1 * (p - t) ** 4).mean() + 1
    data = centres[None], curvatures[None]
    return lambda: jaxgd.minimize(loss, start, data, progress=False).loss


def descent(count, path=False):
    """A callback makes each epoch a segment of its own."""
    start, loss = _normal(count), lambda p: ((p - 1) ** 2).sum()
    options = {"learning_rate": 0.01, "epochs": 49, "stop": None, "callbacks": [lambda _: None]}
    return lambda: jaxgd.minimize(loss, start, path=path, progress=False, **options).loss


def descent_with_path(count):
    return descent(count, path=True)


def _further(work, count):
    return in_fresh_process(__name__, work.__name__, count)[0]


def _repeat_seconds(call):
    return min(timed(call)[0] for _ in range(2))


def memory(scale):
    for name, work, count, most in (
        ("mini-batch Adam", adam_from_jax, 25_000_000 // scale, 5),
        ("the same from NumPy", adam, 25_000_000 // scale, 5),
        ("the same by expert JAX", expert_adam, 25_000_000 // scale, None),
        ("full batch, nothing tuned", untuned, 10_000_000 // scale, 40),
    ):
        further = _further(work, count)
        yield {
            "work": f"{name}, {count:,} parameters",
            "further MB": further // MB,
            "copies": further / (4 * count),
            "at most": most,
        }
    for count in (4000, 1_000_000 // scale):
        works = descent, descent_with_path
        further = [_further(work, count) for work in works]
        seconds = [_repeat_seconds(work(count)) for work in works]
        yield {
            "work": f"path=True against False, 50 points of {count:,} parameters",
            "further MB": round((further[1] - further[0]) / MB),
            "recorded MB": 50 * 4 * count / MB,
            "further seconds": seconds[1] - seconds[0],
        }


def _measure(work, count):
    # A path's own buffer must not be in the peak before the run.
    timed((descent if work is descent_with_path else work)(min(SMALL, count)))
    run = work(count)
    before = peak()
    timed(run)
    print(peak() - before)


if __name__ == "__main__":
    _measure(globals()[sys.argv[1]], int(sys.argv[2]))

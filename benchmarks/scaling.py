"""Data on disk, sparse data, checkpoints, and growth with size."""

import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax
from scipy import sparse
from sklearn.preprocessing import normalize

import jaxgd
from benchmarks import rivals
from benchmarks.problems import training
from benchmarks.processes import in_fresh_process, peak
from benchmarks.speed import linear_task, ours, shape
from benchmarks.timing import race

CAP = 500 * 2**20  # bytes for the whole process; the file is four times this


def _task_on_disk(directory, size):
    data = tuple(np.load(Path(directory) / name, mmap_mode="r") for name in ("x.npy", "y.npy"))
    return training.Task(training.logistic, training.linear_start(100), data, size, 2)


def from_disk(scale):
    rows, rng = 4 * CAP // 400 // scale, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        x = np.lib.format.open_memmap(f"{directory}/x.npy", "w+", np.float32, (rows, 100))
        rng.standard_normal(out=x, dtype=np.float32)
        np.save(f"{directory}/y.npy", (x[:, 0] + rng.logistic(size=rows) > 0).astype(np.float32))
        x.flush()
        for size in (32, 256, None):
            task, rate = _task_on_disk(directory, size), 1e-5 * (size or 1e5)
            resident = task._replace(data=tuple(map(jax.numpy.array, task.data)))
            against = {"jaxgd in memory": ours(resident, learning_rate=rate)}
            if size:  # reading the file in order spares the loop the cost of a shuffle
                in_order = lambda _, t=task: (
                    [np.asarray(leaf[at : at + t.batch_size]) for leaf in t.data]
                    for at in range(0, rows, t.batch_size)
                )
                against["a Python loop"] = rivals.usual(resident, optax.sgd(rate), in_order)
            work = f"logistic, {shape(rows, 100)}, batch {size or 'full'}"
            megabytes = in_fresh_process(__name__, "disk", directory, size or 0)[1] // 2**20
            for row in race(
                work,
                ours(task, learning_rate=rate),
                against,
                {"jaxgd in memory": 0.7, "a Python loop": 5},
                rounds=3,
            ):
                yield row | {"peak MB": megabytes}


def from_a_loader(scale):
    task = linear_task("logistic", 500_000 // scale, 100, 32, 5)
    x, y = map(np.asarray, task.data)

    class Batches:
        def __iter__(self):
            return ((x[at : at + 32], y[at : at + 32]) for at in range(0, len(y), 32))

    yield from race(
        f"logistic, {shape(*x.shape)}, batch 32, 5 epochs",
        ours(task._replace(data=Batches(), batch_size=None), learning_rate=0.01),
        {"a Python loop": rivals.usual(task, optax.sgd(0.01), lambda _: Batches())},
        rounds=3,
    )


def _documents(rows, features):
    """Like text: log-normal lengths, Zipf columns, and rows of unit norm."""
    rng = np.random.default_rng(0)
    lengths = np.ceil(rng.lognormal(3.5, 0.8, rows)).astype(int)
    columns = training.zipf(rng, features, lengths.sum(), 1.0)
    counts = np.ones(len(columns), np.float32)
    x = sparse.csr_array((counts, (np.arange(rows).repeat(lengths), columns)), (rows, features))
    x.indices, x.indptr = x.indices.astype(np.int32), x.indptr.astype(np.int32)
    x = normalize(x)
    z = x @ rng.normal(0, 3, features)
    return x, (z - z.mean() + rng.logistic(size=rows) > 0).astype(np.float32)


def sparse_features(scale):
    rows, features, rate, epochs = 200_000 // scale, 200_000 // scale, 0.02, 5
    x, y = _documents(rows, features)

    def by_sgd():
        model = rivals.fitted_sgd(x, y, rate, epochs, classify=True)
        z = model.decision_function(x)
        return np.mean(np.logaddexp(0, z) - y * z)

    task = training.Task(training.logistic, training.linear_start(features), (x, y), 32, epochs)
    lengths = np.diff(x.indptr)
    yield from race(
        f"logistic, {rows:,} × {features:,}, {lengths.mean():.0f} entries a row"
        f" and up to {lengths.max():,}, batch 32",
        ours(task, learning_rate=32 * rate),
        {"scikit-learn, batch 1": by_sgd},
        {"scikit-learn, batch 1": 1},
        rounds=3,
    )


def checkpoints(scale):
    task = linear_task("logistic", 1_000_000 // scale, 20, 32, 200)

    def saving():
        with tempfile.TemporaryDirectory() as directory:
            return task.fit(learning_rate=0.01, stop=None, checkpoint=directory).loss

    yield from race(
        "a run with checkpoints",
        saving,
        {"without": ours(task, False, learning_rate=0.01, stop=None)},
        {"without": 0.95},
        rounds=1,
    )


def growth(scale):
    for size in (32, None):
        for rows in (2_000_000 // scale, 20_000_000 // scale):
            before, after, microseconds = in_fresh_process(__name__, "memory", rows, size or 0)
            yield {
                "work": f"logistic, {shape(rows, 20)}, batch {size or 'full'}",
                "ns a row and epoch": 1e3 * microseconds / rows / 3,
                "data MB": rows * 84 // 2**20,
                "further MB": (after - before) // 2**20,
            }


def _measure(kind, where, size):
    if kind == "disk":
        task = _task_on_disk(where, int(size) or None)
    else:
        x = np.random.default_rng(0).random((int(where), 20), np.float32)
        task = training.Task(
            training.logistic, training.linear_start(20), (x, x[:, 0].round()), int(size) or None, 3
        )
        jaxgd.minimize(lambda x: x**2, 1.0)  # loads the compiler
    before, run = peak(), ours(task, learning_rate=0.01)
    float(run())
    after, began = peak(), time.perf_counter()
    float(run())
    print(before, after, int(1e6 * (time.perf_counter() - began)))


if __name__ == "__main__":
    _measure(*sys.argv[1:])

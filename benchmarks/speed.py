"""Throughput of the three modes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import by_hand, rivals
from benchmarks.problems import training
from benchmarks.problems.training import Task
from benchmarks.timing import race

EXPERT = "expert JAX"
NETWORK_CHUNK = 256  # rows of a rival's final loss at a time


@functools.lru_cache(1)
def table(rows, features, dtype="float32"):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, features), np.float32)
    z = x @ rng.normal(0, features**-0.5, features).astype(np.float32)
    noise = rng.logistic(size=rows).astype(np.float32)
    targets = {"squared": z + noise, "logistic": 3 * z + noise > 0}
    classes = x[:, :10].argmax(1)
    return jnp.asarray(x, dtype), {k: jnp.asarray(y, dtype) for k, y in targets.items()} | {
        "network": jnp.asarray(classes)
    }


def linear_task(kind, rows, features, size, epochs, dtype="float32"):
    x, targets = table(rows, features, dtype)
    start = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), training.linear_start(features))
    return Task(getattr(training, kind), start, (x, targets[kind]), size, epochs)


def network_task(widths, rows, size, epochs):
    x, targets = table(rows, widths[0])
    return Task(
        training.network,
        jax.device_put(training.network_start(*widths)),
        (x, targets["network"]),
        size,
        epochs,
    )


def ours(task, by_rows=True, **options):
    task = task._replace(loss=jaxgd.per_example(task.loss)) if by_rows else task
    return lambda: task.fit(progress=False, **options).loss


def shape(rows, features):
    return f"{rows / 1e6:.2g}M × {features}" if rows >= 10**6 else f"{rows / 1e3:g}k × {features}"


def mini_batches(scale):
    for rows, features, epochs, kinds in (
        (5_000_000 // scale, 20, 2, ("squared", "logistic")),
        (500_000 // scale, 100, 4, ("squared", "logistic")),
        (1_000_000 // scale, 20, 4, ("logistic",)),
    ):
        for kind in kinds:
            for size in (1, 32, 256):
                task, rate = linear_task(kind, rows, features, size, epochs), 1e-4 * size
                against = {EXPERT: rivals.experts(task, optax.sgd(rate))}
                if size == 1:
                    against["scikit-learn"] = rivals.scikit_learn(task, rate, kind == "logistic")
                work = f"{kind}, {shape(rows, features)}, batch {size}"
                yield from race(
                    work,
                    ours(task, learning_rate=rate),
                    against,
                    dict.fromkeys(against, 2 if size == 1 else 2.5),
                    rounds=3,
                )
                if size == 1 and kind == "logistic" and features == 100:
                    on_host = task._replace(data=tuple(map(np.array, task.data)))
                    del against[EXPERT]
                    yield from race(
                        f"{work}, from NumPy",
                        ours(on_host, learning_rate=rate),
                        against,
                        {"scikit-learn": 2},
                        rounds=3,
                    )


def python_loops(scale):
    for size, rows in ((1, 20_000 // scale), (32, 500_000 // scale)):
        task, rate = linear_task("logistic", rows, 100, size, 1), 1e-3 * size**0.5
        against = {
            "usual JAX": rivals.usual(task, optax.sgd(rate)),
            "PyTorch": rivals.pytorch(task, rate, "logistic"),
        }
        work = f"logistic, {shape(rows, 100)}, batch {size}"
        yield from race(
            work, ours(task, learning_rate=rate), against, dict.fromkeys(against, 20), rounds=3
        )


def full_batches(scale):
    for rows, features, target in (
        (1_000_000 // scale, 128, 1.5),
        (700_000 // scale, 150, 1),
        (5_000_000 // scale, 20, 1),
    ):
        for kind in ("squared", "logistic"):
            task = linear_task(kind, rows, features, None, 15)
            yield from _against_hand_derived(
                f"{kind}, {shape(rows, features)}, full batch",
                task,
                getattr(by_hand, kind),
                {"NumPy by hand": 2, "JAX by hand": target},
            )
    task = network_task((64, 64, 10), 100_000 // scale, None, 20)
    yield from _against_hand_derived(
        f"64-64-10 network, {len(task.data[1]):,} rows, full batch", task, by_hand.network, {}
    )


def _against_hand_derived(work, task, derived, targets):
    in_jax = functools.partial(derived, jnp)
    grad = lambda *args: in_jax(*args)[1]
    against = {
        "NumPy by hand": rivals.numpy_descent(task, derived, 0.1),
        "JAX by hand": rivals.expert(task, optax.sgd(0.1), value_and_grad=in_jax),
        "jaxgd with grad=": ours(task, learning_rate=0.1, grad=grad),
    }
    error = max(
        jaxgd.diagnostics.check_gradient(task.loss, grad, task.params, task.data).errors.values()
    )
    for row in race(work, ours(task, learning_rate=0.1), against, targets, rounds=3, rtol=1e-3):
        yield row | {"gradient error": error}


def networks(scale):
    epochs, adam = 2, optax.adam(1e-3)

    def compared(name, task, target=1, heavy=True, pytorch=False):
        against = {EXPERT: rivals.experts(task, adam, NETWORK_CHUNK, heavy)}
        if pytorch:
            against["PyTorch"] = rivals.pytorch(task, 1e-3, "network")
        targets = {EXPERT: target, "PyTorch": 1}
        work, run = f"{name}, batch {task.batch_size}, Adam", ours(task, False, optimizer=adam)
        return race(work, run, against, targets, rounds=3, rtol=0.3)

    def dense(widths, rows, size):
        return network_task(widths, rows // scale, size, epochs)

    small = dense((16, 64, 64, 10), 200_000, 32)
    yield from compared("16-64-64-10 network", small, 1.1, heavy=False, pytorch=True)
    yield from compared("784-256-10 network", dense((784, 256, 10), 38_400, 128), pytorch=True)
    yield from compared("network of 5M parameters", dense((1024, 2048, 1536, 10), 1920, 64))
    yield from compared("network of 200 leaves", dense((10,) * 101, 25_600, 32))

    from benchmarks.problems import flax_models

    yield from compared("convolutional network", flax_models.images(1920 // scale, 64, epochs))
    yield from compared("transformer", flax_models.sequences(1280 // scale, 32, epochs))


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def tiny_steps(scale):
    start, adam = np.zeros(100, np.float32), optax.adam(2e-3)
    against = {
        name: rivals.expert_while(rosenbrock, start, adam, 0.1, unroll)
        for name, unroll in (("plain", 1), ("unrolled", 16))
    }
    run = lambda: (
        jaxgd.minimize(
            rosenbrock, start, optimizer=adam, stop=jaxgd.stop.gradient_norm(0.1), max_steps=10**6
        ).loss
    )
    yield from race(
        "Rosenbrock, 100 variables, Adam to a tolerance",
        run,
        against,
        rtol=10,
    )


def shapes(scale):
    """Awkward sizes, to find cliffs."""
    for rows, features, size, epochs, dtype in (
        (97, 2, None, 16_000, "float32"),
        (97, 2, 1, 8000, "float32"),
        (1009, 13, 37, 2000, "float32"),
        (1009, 13, None, 16_000, "float32"),
        (100_003, 2, 4099, 30, "float32"),
        (100_003, 33, None, 100, "float32"),
        (1_500_007, 2, None, 20, "float32"),
        (700_001, 50, None, 20, "float32"),
        (100_003, 257, 7, 3, "float32"),
        (100_003, 257, 30_001, 5, "float32"),
        (10_007, 5000, 1, 3, "float32"),
        (10_007, 5000, 100, 3, "float32"),
        (10_007, 5000, None, 20, "float32"),
        (200_003, 64, 32, 5, "float64"),
        (300_007, 64, None, 20, "float64"),
        (200_003, 64, 32, 5, "bfloat16"),
    ):
        with jax.enable_x64(dtype == "float64"):
            task, rate = (
                linear_task("logistic", rows, features, size, max(1, epochs // scale), dtype),
                0.1 / features**0.5 * min(size or 99, 99) / 99,
            )
            work = f"logistic, {rows:,} × {features}, batch {size or 'full'}, {dtype}"
            yield from race(
                work,
                ours(task, learning_rate=rate, stop=None),
                {EXPERT: rivals.experts(task, optax.sgd(rate))},
                {EXPERT: 0.9},
            )
    for layers, rows, size, epochs in (
        (10, 256, 32, 2000),
        (10, 25_600, 32, 20),
        (100, 256, 32, 200),
        (100, 25_600, 32, 10),
        (100, 256, None, 100),
    ):
        task = network_task((10,) * (layers + 1), rows, size, max(1, epochs // scale))
        against = {EXPERT: rivals.expert(task, optax.adam(1e-4))}
        work = f"network of {2 * layers} leaves, {rows:,} rows, batch {size or 'full'}"
        yield from race(
            work,
            ours(task, False, optimizer=optax.adam(1e-4), stop=None),
            against,
            {EXPERT: 0.9},
            rounds=3,
            rtol=0.2,
        )


def sweeps(scale):
    task, rates = linear_task("logistic", 200_000 // scale, 50, 64, 5), np.geomspace(1e-3, 1, 64)
    run = lambda: jaxgd.sweep(*task[:3], learning_rate=rates, batch_size=64, epochs=5).loss.min()
    program = jax.jit(
        jax.vmap(
            lambda rate, *args: rivals.expert_program(task.loss, optax.sgd(rate), 64, 5)(*args),
            (0, None, None),
        )
    )
    against = {
        "64 calls of minimize": lambda: min(task.fit(learning_rate=rate).loss for rate in rates),
        "vmap of expert JAX": lambda: program(rates, task.params, task.data)[0].min(),
    }
    yield from race(
        f"64 rates, logistic, {shape(*task.data[0].shape)}, batch 64",
        run,
        against,
        dict(zip(against, (8, 1))),
        rounds=3,
    )

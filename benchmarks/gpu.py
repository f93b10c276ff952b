"""The suites for a machine with a GPU, sized to take about five minutes together."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import by_hand, first_calls, rivals, tables
from benchmarks.problems import curves
from benchmarks.speed import EXPERT, linear_task, network_task, ours, shape
from benchmarks.timing import race

GRAPHS, UNROLLED = "PyTorch with CUDA graphs", 16


def _experts(task, optimizer, unrolls):
    """One jit that shuffles on the device, with and without a shuffled copy of the data."""
    return [
        rivals.expert(task, optimizer, unroll=unroll, copy=copy)
        for unroll in unrolls
        for copy in (False, True)
    ]


def gpu_mini_batches(scale):
    for rows, size, epochs in ((100_000, 1, 1), (500_000, 256, 40), (4_000_000, 8192, 40)):
        task, rate = linear_task("logistic", rows // scale, 100, size, epochs), 1e-4 * size**0.9
        against = {EXPERT: _experts(task, optax.sgd(rate), [UNROLLED])}
        work = f"logistic, {shape(rows // scale, 100)}, batch {size}"
        if size == 1:  # NumPy's data lets jaxgd choose the host
            on_host = task._replace(data=tuple(map(np.array, task.data)))
            yield from race(
                f"{work}, from NumPy", ours(on_host, learning_rate=rate), against, None, 3
            )
        else:
            against[GRAPHS] = rivals.pytorch(task, rate, "logistic", graphs=True)
        yield from race(work, ours(task, learning_rate=rate), against, rounds=3)

    task = tables.table_task(tables.factorisation, 1_000_000 // scale, 32, 1024, 4_096_000 // scale)
    adagrad = optax.adagrad(**tables.ADAGRAD)
    by_rows = rivals.jitted_epochs(task, *tables.row_wise(tables.factorisation, adagrad))
    work = f"factorisation, {shape(*task.params[0].shape)}, batch 1024, Adagrad"
    yield from race(work, ours(task, False, optimizer=adagrad), {tables.BY_ROWS: by_rows}, rounds=3)


def gpu_networks(scale):
    from benchmarks.problems import flax_models

    adam, dense = (
        optax.adam(1e-3),
        lambda widths, rows, *rest: network_task(widths, rows // scale, *rest),
    )
    for name, task, unrolls, in_pytorch in (
        ("16-64-64-10 network", dense((16, 64, 64, 10), 64_000, 32, 10), [1], True),
        ("784-256-10 network", dense((784, 256, 10), 38_400, 128, 60), [1], True),
        ("network of 5M parameters", dense((1024, 2048, 1536, 10), 51_200, 512, 20), [], True),
        ("convolutional network", flax_models.images(12_800 // scale, 128, 20), [], False),
        ("transformer", flax_models.sequences(6400 // scale, 64, 20), [], False),
    ):
        against = {EXPERT: _experts(task, adam, unrolls) or rivals.expert(task, adam)}
        if in_pytorch:
            against[GRAPHS] = rivals.pytorch(task, 1e-3, "network", graphs=True)
        work = f"{name}, batch {task.batch_size}, Adam"
        yield from race(work, ours(task, False, optimizer=adam), against, rounds=3, rtol=0.3)


def gpu_full_batches(scale):
    for rows, features in ((4_000_000 // scale, 128), (5_000_000 // scale, 20)):
        task, descent = linear_task("logistic", rows, features, None, 400), optax.sgd(0.01)
        derived = functools.partial(by_hand.logistic, jnp)
        variants = [rivals.expert(task, descent, value_and_grad=f) for f in (None, derived)]
        work = f"logistic, {shape(rows, features)}, full batch"
        yield from race(work, ours(task, learning_rate=0.01), {EXPERT: variants}, None, 3, 1e-4)


def gpu_fits(scale):
    """With nothing tuned, in float64, to a confirmed minimum."""
    with jax.enable_x64(True):
        task = linear_task("logistic", 2_000_000 // scale, 100, None, None, "float64")
        loss, data = lambda p, x, y: task.loss({"w": p[1:], "b": p[0]}, x, y), task.data
        data = (data[0] + data[0][:, :1]) * np.geomspace(0.2, 5, 100), data[1]
        work = f"logistic, {shape(*data[0].shape)}, correlated columns"
        yield from _against_l_bfgs_b(work, jaxgd.per_example(loss), np.zeros(101), data)

        points = 3000 // scale
        work = f"Gaussian process, 10 parameters, {points:,} points"
        yield from _against_l_bfgs_b(work, *first_calls.gaussian_process(points))

        rows = 10_000_000 // scale
        model, true, data = curves.simulated("two peaks", rows, np.random.default_rng(0))
        residuals = jax.jit(lambda p, t, y: model(jnp, p, t) - y)
        start, data = true * np.resize([1.2, 0.9], len(true)), jax.device_put(data)
        fit = lambda: jaxgd.minimize(jaxgd.least_squares(residuals), start, data)
        rival = {
            "Optimistix Levenberg-Marquardt": rivals.levenberg_marquardt(residuals, start, data)
        }
        work = f"two peaks, {rows:,} rows"
        yield from race(work, lambda: first_calls.converged_loss(fit()), rival, None, 3, 1e-6)


def _against_l_bfgs_b(work, loss, start, data):
    data = jax.device_put(data)
    rival = rivals.l_bfgs_b(lambda *args: loss(*args).mean(), start, data)
    fit = lambda: first_calls.converged_loss(jaxgd.minimize(loss, start, data))
    return race(work, fit, {rivals.L_BFGS_B: rival}, rounds=3, rtol=1e-5)

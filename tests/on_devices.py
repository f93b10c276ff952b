"""Checks that need several devices, which only a fresh process can have."""

import re
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose


def four_devices():
    jax.config.update("jax_num_cpu_devices", 4)
    import jaxgd
    from jaxgd._api.call import Call
    from jaxgd._api.prepare import prepare
    from jaxgd._loop.advance import advance
    from jaxgd._run.begin import begin
    from tests.common import START, fit, regression, row_squared

    devices = jax.devices()
    for rows, size in ((1000, None), (1001, None), (1001, 64), (1001, 30), (1024, 64)):
        options = {"data": regression(rows), "batch_size": size, "learning_rate": 0.05, "epochs": 5}
        spread, alone = fit(device=devices, **options), fit(**options)
        assert_allclose(spread.params, alone.params, rtol=1e-5)
        assert_allclose(spread.history.loss, alone.history.loss, rtol=1e-4)

        problem, start, *_ = prepare(Call(row_squared, START, device=devices, **options))
        steps = jax.jit(lambda problem, state: advance(problem, state, 9, 9, donate=False))
        program = steps.lower(problem, problem.apply(begin, start)).compile().as_text()
        exchanged = re.findall(
            r"= (.*?) (?:all-\w+|collective-permute|reduce-scatter)[\w-]*\(", program
        )
        shapes = re.findall(r"f32\[([\d,]*)\]", " ".join(exchanged))
        assert "3" in shapes and set(shapes) <= {"", "3"}, exchanged  # the gradient and the loss
    assert fit(device=devices).converged

    data, options = (
        regression(200, 8),
        {"optimizer": optax.adam(0.1), "batch_size": 16, "epochs": 3},
    )
    sharding = NamedSharding(jax.make_mesh((4,), ("model",)), PartitionSpec("model"))
    result = jaxgd.minimize(row_squared, jax.device_put(np.zeros(8), sharding), data, **options)
    assert result.params.sharding == sharding
    assert_allclose(
        result.params, jaxgd.minimize(row_squared, np.zeros(8), data, **options).params, rtol=1e-4
    )

    placed = jaxgd.minimize(row_squared, jax.device_put(np.zeros(8), devices[2]), data, **options)
    assert placed.params.devices() == {devices[2]}
    assert fit(device=devices[3], learning_rate=0.1, epochs=2).params.devices() == {devices[3]}

    options = {"learning_rate": np.linspace(0.01, 0.1, 6), "batch_size": 16, "epochs": 3}
    runs = [
        jaxgd.sweep(row_squared, np.zeros(8), data, device=d, **options) for d in (devices, None)
    ]
    assert len(runs[0].params.devices()) == 4
    assert_allclose(runs[0].params, runs[1].params, rtol=1e-5)


def explicit_meshes():
    jax.config.update("jax_num_cpu_devices", 2)
    import jaxgd
    from tests.common import DATA, START, fit, least_squares, squared

    mesh, whole, rows = jax.make_mesh((2,), ("d",)), PartitionSpec(), PartitionSpec("d")
    data, shift = jax.device_put(DATA, NamedSharding(mesh, rows)), np.full(3, 1e-9)
    mean = lambda *args: jax.lax.pmean(squared(*args).mean(), "d")
    mapped = jax.shard_map(mean, mesh=mesh, in_specs=(whole, rows, rows), out_specs=whole)

    def typed(w, x, y):
        return (jax.numpy.einsum("ij,j->i", x, w + shift, out_sharding=rows) - y) ** 2 * 1.5 / 3

    steps = {"learning_rate": 0.1, "epochs": 2}
    close = lambda found, expected: assert_allclose(found, expected, rtol=1e-4)
    for options in ({}, steps, steps | {"batch_size": 10}):
        expected = np.asarray(fit(**options).params)
        close(fit(mapped, data, **options).params, expected)
        close(fit(squared, data, device="cpu", **options).params, expected)
        with jax.set_mesh(mesh):
            for loss, given in ((squared, DATA), (squared, data), (mapped, data), (typed, data)):
                close(1 * fit(loss, given, **options).params, expected)  # usable on this mesh

    with jax.set_mesh(mesh):
        close(jax.jit(lambda data: fit(squared, data, **options).params)(data), expected)
        close(jaxgd.sweep(squared, START, data, seed=[0, 1], **options)[0].params, expected)
        captured = lambda w: squared(w, *data).mean()
        close(jaxgd.minimize(captured, jax.numpy.zeros(3)).params, least_squares(*DATA))

    alone = jax.device_put(START, NamedSharding(jax.make_mesh((1,), ("d",)), whole))
    from_loader = jaxgd.minimize(squared, alone, [DATA, DATA], **steps)
    close(from_loader.params, fit(**steps | {"epochs": 4}).params)


def one_of_two_processes(port, number, directory):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)
    import jaxgd
    from tests.common import assert_same_run, fit, regression

    for size in (None, 16):
        options = {"data": regression(100), "batch_size": size, "optimizer": optax.adam(0.1)}
        shared = options | {"device": jax.devices()}
        checkpoint = jaxgd.Checkpoint(f"{directory}/{size}", seconds=0)
        fit(epochs=2, checkpoint=checkpoint, **shared)
        resumed = fit(epochs=5, checkpoint=checkpoint, **shared)
        assert_same_run(resumed, fit(epochs=5, **shared))
        assert_allclose(resumed.params, fit(epochs=5, **options).params, rtol=1e-5)
        assert jaxgd.load(checkpoint.directory).steps == resumed.steps

    # An error saves without waiting for the other process, whether or not it raises too.
    def fail(run):
        if run.epoch == 3:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(epochs=5, checkpoint=f"{directory}/failed", callbacks=fail, **shared)
    seen = []
    note = lambda run: seen.append(run.epoch)
    assert_same_run(
        fit(epochs=5, checkpoint=f"{directory}/failed", callbacks=note, **shared), resumed
    )
    assert seen == [4, 5]

    def leave(run):  # the second process is busy for as long as the first takes to save
        if number == "0":
            raise ZeroDivisionError
        while not Path(directory, "saved").exists():
            time.sleep(0.01)
        sys.exit()

    with pytest.raises((ZeroDivisionError, SystemExit)):
        fit(epochs=5, checkpoint=f"{directory}/alone", callbacks=leave, **shared)
    Path(directory, "saved").touch()
    assert jaxgd.load(f"{directory}/alone").epochs == 1


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("passed")

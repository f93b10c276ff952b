"""Checks of data that is shared among devices and processes, which only a fresh process can be."""

import re
import sys
from pathlib import Path

import h5py
import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._api.call import Call
from jaxgd._api.prepare import prepare
from jaxgd._backend import to_host
from jaxgd._checkpoint.data_identity import is_another_stream, stream_identity
from jaxgd._data import dataset, disk, placement, plan
from jaxgd._data.source import Source
from jaxgd._data.streamed import Feed, Streamed
from tests.common import assert_same_run, regression, row_squared, squared

X, Y = regression(1003, 4)
START, FLAWED = np.zeros(4), np.where(np.arange(1003) == 700, np.nan, Y)


class Stored:
    """Reads like an array on disk. It can be made to fail."""

    def __init__(self, array):
        self._array, self.shape, self.dtype = array, array.shape, array.dtype
        self.is_gone = False

    def __getitem__(self, index):
        if self.is_gone:
            raise OSError("the disk is gone")
        return self._array[index]


def batches(size):
    return [(X[at : at + size], Y[at : at + size]) for at in range(0, len(X), size)]


def count_small_data_as_large():
    dataset.LOADED_UP_TO = placement.SHARDED_FROM = 0
    plan.MB, disk._BLOCK_BYTES = 2**9, 2**12


def join(port, number):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)
    return int(number)


def spread(data, start=START, loss=row_squared, **options):
    return jaxgd.minimize(loss, start, data, device=jax.devices(), **options)


def whole_mesh():
    return Mesh(np.array(jax.devices()), ("model",))


def sharded_start():
    return jax.device_put(START, NamedSharding(whole_mesh(), PartitionSpec("model")))


def assert_like_one_device(data, start=START, loss=row_squared, **options):
    """Also that a run which is resumed in mid-epoch equals an unbroken one."""
    found = spread(data, start, loss, max_steps=80, **options)
    alone = jaxgd.minimize(loss, START, data, max_steps=80, **options)
    assert found.params.sharding.device_set == set(jax.devices())
    assert found.params.sharding == getattr(start, "sharding", found.params.sharding)
    views = [(r.params, r.loss, r.history.loss, r.history.validation_loss) for r in (found, alone)]
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4), *to_host(views))
    begun = spread(data, start, loss, max_steps=45, **options)
    resumed = spread(data, start, loss, max_steps=35, resume=begun, **options)
    views = [(r.params, r.loss, r.history.loss) for r in (found, resumed)]
    jax.tree.map(assert_array_equal, *to_host(views))


def assert_exact_full_batch(data):
    result = spread(data, learning_rate=1.0, epochs=1)
    assert_allclose(result.params, X.T @ Y / len(Y), rtol=1e-5)
    assert_allclose(result.loss, squared(X.T @ Y / len(Y), X, Y).mean(), rtol=1e-4)


def assert_survives_a_failed_read(fails_here):
    data, options = (Stored(X), Y), {"batch_size": 16, "learning_rate": 0.01}

    def unplug(run):
        data[0].is_gone = fails_here

    with pytest.raises(OSError, match="disk is gone" if fails_here else "Process 1") as raised:
        spread(data, epochs=3, callbacks=unplug, **options)
    data[0].is_gone, so_far = False, raised.value.result
    assert 63 <= so_far.steps < 3 * 63
    assert_same_run(so_far, spread(data, max_steps=so_far.steps, **options))


def disk_on_four_devices(directory):
    jax.config.update("jax_num_cpu_devices", 4)
    count_small_data_as_large()
    np.save(f"{directory}/x.npy", X)
    mapped = np.load(f"{directory}/x.npy", mmap_mode="r")
    with h5py.File(f"{directory}/held_out.h5", "w") as file:
        validation = jaxgd.Validation((file.create_dataset("x", data=X[:501]), Y[:501]))
        options = {"batch_size": 30, "learning_rate": 0.01, "validation": validation}
        assert_like_one_device((mapped, Y), loss=squared, **options)
    with jax.set_mesh(whole_mesh()):
        assert_exact_full_batch((mapped, Y))
    assert_survives_a_failed_read(True)
    with pytest.warns(jaxgd.ConvergenceWarning, match="Row 700 of data.1"):
        spread((mapped, FLAWED), learning_rate=1.0, epochs=1)

    # By way of a copy, as a GPU receives them.
    feed = Feed(disk.ArrayReader(dataset.read_data(mapped)), 1003, whole_mesh())
    rows = Streamed(np.int32(feed.handle), 1003, (jax.typeof(X[0]),), False, whole_mesh())
    assert_array_equal(jax.jit(lambda rows: rows.slice(2, 5))(rows)[0], np.float32(X[2:7]))


def memory_and_loaders_on_four_devices(_):
    jax.config.update("jax_num_cpu_devices", 4)
    count_small_data_as_large()
    validation = jaxgd.Validation(batches(501))
    assert_like_one_device(batches(30), optimizer=optax.adam(0.01), validation=validation)
    assert_exact_full_batch([(X, Y)])

    options = {"batch_size": 30, "learning_rate": 0.01}
    rows = prepare(Call(row_squared, START, (X, Y), device=jax.devices(), **options)).problem.rows
    assert [shard.data.shape for shard in rows.leaves[0].addressable_shards] == [(251, 4)] * 4
    assert_like_one_device((X, Y), **options)
    assert_exact_full_batch((X, Y))
    options |= {"epochs": 2, "callbacks": lambda run: run.replace(data=(X, -Y))}
    options |= {"extras": jaxgd.Extras(weights=np.arange(1003))}
    alone = jaxgd.minimize(row_squared, START, (X, Y), **options)
    assert_allclose(spread((X, Y), **options).params, alone.params, rtol=1e-4)

    values = np.arange(3 * 1003).reshape(1003, 3) % 251
    leaves = [values.astype(kind) for kind in (bool, np.uint8, jax.numpy.bfloat16, np.complex64)]
    rows = placement.Placement("cpu", mesh=rows.mesh).resident(leaves, split=False)
    for found, leaf in zip(jax.jit(lambda rows: rows.slice(240, 763))(rows), leaves):
        assert_array_equal(found, leaf[240:], strict=True)


def streams_in_two_processes(port, number, directory):
    number = join(port, number)
    count_small_data_as_large()
    assert_survives_a_failed_read(number == 1)
    look = jaxgd.Callback(lambda run: number or run.params)  # which must not wait for the other
    options = {"optimizer": optax.adam(0.01), "callbacks": look}
    assert_like_one_device(batches(33), sharded_start(), **options)

    data, options = (Stored(X), Y), {"batch_size": 16, "learning_rate": 0.01, "epochs": 2}
    spread(data, max_steps=70, checkpoint=directory, **options)
    resumed = spread(data, checkpoint=directory, **options)
    assert_same_run(resumed, spread(data, **options))
    alone = jaxgd.minimize(row_squared, START, data, **options)
    assert_allclose(resumed.params, alone.params, rtol=1e-5)
    sources, mesh = [Source(dataset.read_data((Stored(X), y))) for y in (Y, FLAWED)], whole_mesh()
    shared, by_one = (stream_identity(sources[0], each) for each in (mesh, None))
    for saved, among in ((shared, mesh), (shared, None), (by_one, mesh)):
        differs = [is_another_stream(saved, stream_identity(s, among), s) for s in sources]
        assert differs == [False, True]

    flawed = jaxgd.Validation((Stored(X), FLAWED))
    with pytest.raises(ValueError, match="nan in row 700"):
        spread((Stored(X), Y), validation=flawed)
    for data in (batches(25)[number::2], batches(17)[:: 1 - 2 * number], (Stored(X + number), Y)):
        with pytest.raises(ValueError, match="Processes 0 and 1 differ"):
            spread(data, learning_rate=0.01, epochs=1)


def large_files_in_two_processes(port, number, directory):
    number = join(port, number)
    counter = lambda file, name: int(re.search(rf"{name}:\s*(\d+)", Path(file).read_text())[1])

    def cost(megabytes):
        """The most memory ever resident, and the bytes read, in units of MB and of the file."""
        path = f"{directory}/{number}-{megabytes}"
        x = np.memmap(path, np.float32, "w+", shape=(1024 * megabytes, 256))  # of holes
        before = counter("/proc/self/io", "rchar")
        loss = jaxgd.per_example(lambda w, x: ((x - w) ** 2).mean())
        spread(x, np.ones(256), loss, batch_size=1024, learning_rate=0.1, epochs=1)
        read = counter("/proc/self/io", "rchar") - before
        return counter("/proc/self/status", "VmHWM") / 1024, read / x.nbytes

    (small, _), (large, read) = cost(80), cost(480)
    assert large - small < 100, (small, large)  # half of the difference would be 200
    assert 1 <= read < 1.1, read  # half of it for the epoch, and half for the final loss


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("passed")

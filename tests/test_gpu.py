"""Where runs happen on a machine with a GPU, real or imitated."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd._data import devices, streamed
from jaxgd._run.driver import Run
from tests.common import DATA, START, fit, least_squares, regression, row_squared, squared

pytestmark = pytest.mark.gpu

LARGE = regression(20_000)
TINY_STEPS = {"batch_size": 10, "learning_rate": 0.1, "epochs": 2}


@pytest.fixture
def gpu():
    return devices.default()


@pytest.fixture
def host():
    return devices.host()


@pytest.fixture
def used(monkeypatch):
    """The devices on which the compiled loop has left its parameters."""
    seen, advance = set(), Run.advance

    def watched(run, until):
        advance(run, until)
        seen.update(run.state.params[0].devices())

    monkeypatch.setattr(Run, "advance", watched)
    return seen


@pytest.mark.parametrize("size", [None, 256])
def test_a_gpu_agrees_with_the_cpu(size, gpu, host):
    steps = 60_000 if size else 200  # long enough to be unrolled
    options = {"batch_size": size, "learning_rate": 0.01, "max_steps": steps}
    there, here = (fit(data=LARGE, device=device, **options) for device in (gpu, host))
    assert (there.params.devices(), here.params.devices()) == ({gpu}, {host})
    assert_allclose(there.params, here.params, rtol=1e-2 if size else 1e-5)


def test_a_solve_keeps_float32_accuracy():
    data = regression(10_000, 300)
    result = jaxgd.minimize(row_squared, np.zeros(300), data)
    assert result.converged
    assert_allclose(result.params, least_squares(*data), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("resumes", [False, True])
def test_a_tiny_run_goes_to_the_host_and_keeps_no_later_run_there(resumes, used, gpu, host):
    tiny = fit(data=LARGE, **TINY_STEPS)
    assert used == {host} and tiny.params.devices() == {gpu} and not tiny.params.committed
    used.clear()
    options = {"learning_rate": 0.1, "epochs": 3, "resume": tiny if resumes else None}
    large = jaxgd.minimize(row_squared, tiny.params, LARGE, **options)
    assert used == large.params.devices() == {gpu}


def test_a_run_on_the_gpu_is_resumed_on_the_host(used, gpu, host):
    options = TINY_STEPS | {"optimizer": optax.adam}
    first = fit(device=gpu, **options)
    used.clear()
    resumed = fit(resume=first, **options)
    assert used == {host}
    assert_allclose(resumed.params, fit(**options | {"epochs": 4}).params, rtol=1e-2)


def test_what_else_a_tiny_run_returns_mixes_with_arrays_on_the_gpu(gpu):
    ones = jax.device_put(np.ones(3), gpu)
    runs = jaxgd.sweep(row_squared, START, DATA, learning_rate=[0.1, 0.2], epochs=3)
    stateful = lambda w, x, y, state: (squared(w, x, y), state)
    keyed = fit(stateful, extras=jaxgd.Extras(state=jax.random.key(0)), **TINY_STEPS)
    errors = jaxgd.uncertainty(row_squared, fit(), DATA).standard_errors
    for array in (runs.params, runs[0].params, keyed.loss, jax.random.normal(keyed.state), errors):
        assert (array + ones).devices() == {gpu}


@pytest.mark.parametrize("transform", [jax.grad, jax.vmap, jax.jit])
def test_a_tiny_fit_follows_a_traced_value_that_is_on_the_gpu(transform, gpu):
    def total(ridge):
        loss = lambda w, x, y: squared(w, x, y).mean() + ridge * (w @ w) / 2
        return fit(loss, learning_rate=0.3).params.sum()

    (x, y), shape = DATA, (2,) if transform is jax.vmap else ()
    inverse = np.linalg.inv(x.T @ x / len(y) + 0.1 * np.eye(3))
    best = inverse @ x.T @ y / len(y)
    found = transform(total)(jax.device_put(np.full(shape, 0.1), gpu))
    assert found.devices() == {gpu}
    assert_allclose(found, (-inverse @ best if transform is jax.grad else best).sum(), rtol=1e-3)


@pytest.mark.parametrize("is_tiny", [False, True])
def test_a_callback_may_hand_in_arrays_from_the_other_device(is_tiny, used, gpu, host):
    new = jax.device_put(np.ones(3), gpu if is_tiny else host)
    options = TINY_STEPS | {"batch_size": 10 if is_tiny else 2000}
    result = fit(data=LARGE, callbacks=[lambda run: run.replace(params=new)], **options)
    assert used == {host if is_tiny else gpu}
    assert_allclose(result.params, np.ones(3))


@pytest.fixture
def on_disk(monkeypatch, tmp_path):
    monkeypatch.setattr("jaxgd._data.dataset.LOADED_UP_TO", 0)

    def stored(x, y):
        np.save(tmp_path / "x.npy", x)
        return np.load(tmp_path / "x.npy", mmap_mode="r"), y

    return stored


def test_the_bad_row_of_a_file_is_sought_where_its_run_is(on_disk, monkeypatch, host):
    seen, fill = set(), streamed._fill_buffers

    def watched(context, buffers, numbers):
        seen.add(buffers[0].__dlpack_device__()[0])
        fill(context, buffers, numbers)

    monkeypatch.setattr(streamed, "_fill_buffers", watched)
    x = DATA[0].copy()
    x[7, 1] = np.nan
    with pytest.warns(jaxgd.ConvergenceWarning, match="Row 7"):
        fit(data=on_disk(x, DATA[1]), **TINY_STEPS)
    assert seen == {1}  # DLPack's number for a CPU


def test_without_the_cpu_backend_a_loader_works_and_a_file_names_the_cause(on_disk, monkeypatch):
    monkeypatch.setattr(devices, "host", lambda: None)
    result = fit(data=[DATA, DATA], learning_rate=0.3, epochs=100)
    assert_allclose(result.params, least_squares(*DATA), rtol=1e-2)
    with pytest.raises(ValueError, match="Add cpu to JAX_PLATFORMS"):
        fit(data=on_disk(*DATA), **TINY_STEPS)


@pytest.mark.parametrize("size", [None, 2000])
def test_data_that_the_gpu_has_no_room_for_is_streamed(size, monkeypatch, gpu):
    reads, fill = [], streamed._fill
    monkeypatch.setattr(streamed, "_fill", lambda *args: reads.append(fill(*args)))
    options = {"batch_size": size, "learning_rate": 0.2, "epochs": 60}
    options["validation"] = jaxgd.Validation(LARGE)
    held = fit(data=LARGE, **options)
    assert not reads
    monkeypatch.setattr(devices, "memory_of", lambda device: 300_000)
    result = fit(data=LARGE, **options)
    assert reads and result.params.devices() == {gpu}
    assert_allclose(result.params, held.params, rtol=2e-3)
    assert_allclose(result.params, least_squares(*LARGE), rtol=2e-3)


def test_a_full_batch_that_cannot_be_cut_and_does_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "memory_of", lambda device: 300_000)
    with pytest.raises(ValueError, match="too large for the device"):
        fit(squared, LARGE)

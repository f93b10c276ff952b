import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jaxgd import Callback, minimize
from jaxgd._checkpoint import identity
from jaxgd._data import dataset as data
from jaxgd._data import plan
from jaxgd._data.streamed import Block, Feed, Streamed
from tests.common import DATA, assert_same_run, fit, least_squares, regression, row_squared, squared

X, Y = regression(5003)
STEPS = {"batch_size": 16, "learning_rate": 0.01, "epochs": 2}


@pytest.fixture
def on_disk(tmp_path, monkeypatch):
    """Makes small files count as large ones, of many blocks."""
    monkeypatch.setattr(data, "LOADED_UP_TO", 0)
    monkeypatch.setattr(plan, "MB", 2**11)
    names = (tmp_path / f"{number}.npy" for number in itertools.count())

    def store(array):
        np.save(name := next(names), array)
        return np.load(name, mmap_mode="r")

    return store


def test_a_full_batch_on_disk_is_exact(x64, on_disk, tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "data.h5", "w") as file:
        for stored in (on_disk(X), file.create_dataset("x", data=X)):
            result = fit(data=(stored, Y), learning_rate=1.0, epochs=1)
            assert_allclose(result.params, X.T @ Y / len(Y), rtol=1e-12)
            assert_allclose(result.loss, squared(result.params, X, Y).mean(), rtol=1e-12)
    solved = fit(data=(on_disk(X), Y))
    assert solved.converged
    assert_allclose(solved.params, least_squares(X, Y), rtol=1e-9)
    with pytest.raises(ValueError, match="per_example"):
        fit(squared, (on_disk(X), Y))


def test_slices_of_a_memmap_and_a_file_that_was_replaced(on_disk):
    table = on_disk(np.c_[X, Y])
    step = lambda x, y: fit(data=(x, y), learning_rate=1.0, epochs=1).params
    assert_allclose(step(table[:, :3], table[:, 3]), X.T @ Y / len(Y), rtol=1e-5)
    stored = on_disk(X)
    assert_allclose(step(stored[99:], Y[99:]), X[99:].T @ Y[99:] / len(Y[99:]), rtol=1e-5)
    os.replace(on_disk(-X).filename, stored.filename)
    assert_allclose(step(stored, Y), X.T @ Y / len(Y), rtol=1e-5)


def test_a_copy_of_a_memmap_is_data_in_memory(on_disk):
    copy, expected = on_disk(X).astype(np.float32), X.T @ Y / len(Y)
    assert_allclose(fit(squared, (copy, Y), learning_rate=1, epochs=1).params, expected, rtol=1e-5)
    beside = fit(data=(copy, on_disk(Y)), learning_rate=1, epochs=1)
    assert_allclose(beside.params, expected, rtol=1e-5)


def test_a_checkpoint_notices_one_edited_row_on_disk(on_disk, tmp_path):
    rows = np.load(on_disk(np.zeros(100_000)).filename, mmap_mode="r+")
    options = {"batch_size": 1000, "learning_rate": 0.1, "checkpoint": tmp_path / "run"}
    run = lambda epochs: minimize(lambda w, y: (w - y) ** 2, 1.0, rows, epochs=epochs, **options)
    run(1)
    assert run(2).epochs == 2
    rows[100] = 1e-9
    with pytest.raises(ValueError, match="differs in its data"):
        run(3)


@pytest.mark.parametrize(("kept", "noise"), [(5003, 0), (4992, 0), (5003, 0.1)])
def test_a_checkpoint_knows_the_labels_of_a_loader_that_shuffles(kept, noise, tmp_path):
    rng = np.random.default_rng(0)

    class Shuffling:
        def __init__(self, labels):
            self.labels = labels

        def __iter__(self):
            for rows in np.split(rng.permutation(5003)[:kept], range(64, kept, 64)):
                yield X[rows] + noise * rng.normal(size=3), self.labels[rows]

    run = lambda labels, epochs: fit(
        squared, Shuffling(labels), learning_rate=0.01, epochs=epochs, checkpoint=tmp_path
    )
    run(Y, 1)
    with pytest.raises(ValueError, match="differs in its data"):
        run(-Y, 2)
    assert run(Y, 2).epochs == 2


def test_a_save_without_the_newer_digests_is_recognised(on_disk, tmp_path, monkeypatch):
    def as_it_was(source, mesh, identify=identity.stream_identity):
        return source.loader and {key: identify(source, mesh)[key] for key in ("rows", "opening")}

    for name, rows in (("disk", (on_disk(X), Y)), ("loader", Batches())):
        options = STEPS | {"data": rows, "checkpoint": tmp_path / name}
        with monkeypatch.context() as patch:
            patch.setattr(identity, "stream_identity", as_it_was)
            fit(**options)
        assert fit(**options | {"epochs": 3}).epochs == 3


def test_each_epoch_visits_every_row_once(on_disk):
    rows = np.arange(4999)
    count = lambda visits, row: -visits[row].sum()
    result = minimize(count, np.zeros(4999), on_disk(rows), batch_size=9, learning_rate=1, epochs=3)
    assert (result.params == 3).all()


def test_pauses_and_storage_do_not_change_the_steps(on_disk):
    stored = on_disk(X), on_disk(Y)
    assert_same_run(
        fit(data=stored, **STEPS), fit(data=stored, callbacks=[Callback(id, steps=37)], **STEPS)
    )
    unshuffled = [fit(data=where, shuffle=False, **STEPS).params for where in (stored, (X, Y))]
    assert_allclose(*unshuffled, rtol=1e-6)


def test_rows_sorted_by_label_train_well(on_disk):
    labels = np.repeat([0.0, 1.0], 20_000)
    result = minimize(
        lambda p, y: (p - y) ** 2 / 2,
        0.0,
        on_disk(labels),
        batch_size=32,
        learning_rate=0.01,
        epochs=1,
    )
    assert abs(result.params - 0.5) < 0.03


class Batches:
    def __init__(self, fail_on_pass=None):
        self.passes, self.fail_on_pass = 0, fail_on_pass

    def __iter__(self):
        self.passes += 1
        if self.passes == self.fail_on_pass:
            raise ConnectionError("the share went away")
        return ([X[at : at + 16], Y[at : at + 16]] for at in range(0, len(Y), 16))


def test_a_loader_equals_the_same_batches_in_memory(on_disk):
    for loader, epochs in ((Batches(), 2), (list(map(tuple, Batches())), 2), (iter(Batches()), 1)):
        expected = fit(data=(X, Y), shuffle=False, **STEPS | {"epochs": epochs})
        result = fit(squared, loader, learning_rate=0.01, epochs=epochs)
        assert result.steps == expected.steps
        assert_allclose([*result.params, result.loss], [*expected.params, expected.loss], rtol=1e-5)
    endless = fit(squared, itertools.cycle([DATA]), learning_rate=0.5, max_steps=99)
    assert (endless.steps, endless.converged) == (99, False)


@pytest.mark.slow
@pytest.mark.parametrize("first", [100, 313, 400])  # the loader has 313 batches
def test_a_loader_goes_on_where_max_steps_left_it(first, tmp_path):
    run = lambda steps, **more: fit(squared, Batches(), learning_rate=0.01, max_steps=steps, **more)
    expected = fit(data=(X, Y), shuffle=False, **STEPS | {"max_steps": first + 250, "epochs": 9})
    part = run(first, checkpoint=tmp_path)
    for result in (run(250, resume=part), run(first + 250, checkpoint=tmp_path)):
        assert result.steps == expected.steps
        assert_allclose(result.params, expected.params, rtol=1e-6)
        assert_allclose(result.history.loss, expected.history.loss, rtol=1e-5)


def test_a_checkpoint_knows_its_loader(tmp_path):
    class Shuffling:
        def __init__(self, seed):
            self.rng = np.random.default_rng(seed)

        def __iter__(self):
            return ((X[rows], Y[rows]) for rows in self.rng.permutation(4992).reshape(-1, 16))

    run = lambda data, name, epochs=2: fit(
        squared, data, learning_rate=0.01, epochs=epochs, checkpoint=tmp_path / name
    )
    batches = list(map(tuple, Batches()))
    run(batches, "fixed", 1)
    for other in ([(x, -y) for x, y in batches], batches[:-1] + batches[:2]):
        with pytest.raises(ValueError, match="differs in its data"):
            run(other, "fixed")
    run(Shuffling(0), "shuffling", 1)
    assert run(Shuffling(1), "shuffling").epochs == 2


@pytest.mark.parametrize(
    ("late", "complaint"),
    [
        ((X[:16, :2], Y[:16]), "Rows of batch 2"),
        ((X[:16], Y[:15]), "16 rows but"),
        ((None, None), "no arrays in batch 2"),
        ((X[:16], np.ma.masked_greater(Y[:16], 0)), "masked"),
        ((X[:16], np.where(Y[:16] > 0, 1e300, 0)), "float32 cannot hold"),
    ],
)
def test_a_bad_later_batch_is_named(late, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit(squared, [(X[:16], Y[:16])] * 2 + [late], learning_rate=0.01, epochs=1)


def test_the_reader_shares_the_callers_64_bit_mode(on_disk):
    stamps = 2**40 + np.arange(5000)
    with jax.enable_x64(True):
        result = minimize(
            lambda p, t: p * (t - 2**40),
            0.0,
            on_disk(stamps),
            batch_size=1000,
            learning_rate=1,
            epochs=1,
        )
    assert_allclose(result.params, -5 * 2499.5, rtol=1e-12)


def grain_loader(tmp_path):
    return pytest.importorskip("grain").MapDataset.source(list(zip(X, Y))).batch(16)


def torch_loader(tmp_path):
    torch = pytest.importorskip("torch")
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return torch.utils.data.DataLoader(rows, 16)


def zarr_arrays(tmp_path):
    store = pytest.importorskip("zarr").create_array
    return store(tmp_path / "x", data=X, chunks=(999, 3)), store(tmp_path / "y", data=Y)


@pytest.mark.parametrize("source", [grain_loader, torch_loader, zarr_arrays])
def test_other_libraries_data_equals_the_same_rows_in_memory(source, on_disk, tmp_path):
    expected, result = (fit(data=d, shuffle=False, **STEPS) for d in ((X, Y), source(tmp_path)))
    assert_allclose([*result.params, result.loss], [*expected.params, expected.loss], rtol=1e-5)


@pytest.mark.parametrize("on_host", [True, False])  # False is how a GPU receives them
@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.uint8, bool, jnp.bfloat16, complex])
def test_every_dtype_reaches_the_program_intact(x64, on_host, dtype):
    values = (np.arange(12).reshape(6, 2) * 2**33 + np.arange(2)).astype(dtype)
    feed = Feed(lambda request: Block([values], np.arange(6)[::-1]), 6)
    rows = Streamed(np.int32(feed.handle), 6, (jax.ShapeDtypeStruct((2,), dtype),), on_host)
    assert_array_equal(jax.jit(lambda rows: rows.slice(0, 6))(rows)[0], values[::-1], strict=True)


@pytest.mark.parametrize("rate", [0.05, optax.linear_schedule(0.05, 0, 313)])
def test_a_loader_is_not_read_over_and_over_for_a_verdict(rate):
    loader = Batches()
    fit(data=loader, learning_rate=rate, epochs=10)
    # Two verdicts for the run that comes to rest; none for the one that only circles.
    assert loader.passes <= (90 if callable(rate) else 14)


def test_a_loader_that_runs_dry_or_fails_is_an_error():
    class Spent:
        def __iter__(self, batches=iter(Batches())):  # noqa: B008
            return batches

    for budget in ({"epochs": 2}, {"max_steps": 400}):
        with pytest.raises(ValueError, match="only once"):
            fit(squared, iter(Batches()), learning_rate=0.01, **budget)
    with pytest.raises(ValueError, match="fewer on a later one"):
        fit(squared, Spent(), learning_rate=0.01, epochs=2)
    with pytest.raises(ConnectionError, match="went away"):
        fit(squared, Batches(fail_on_pass=3), learning_rate=0.01, epochs=3)


@pytest.mark.slow
@pytest.mark.parametrize("options", [STEPS, {}])
def test_a_sparse_matrix_equals_the_dense_one(options):
    dense = X * (np.abs(X) > 0.7)
    expected = fit(data=(dense, Y), **options).params
    assert_allclose(fit(data=(sparse.coo_array(dense), Y), **options).params, expected, rtol=1e-4)
    densified = lambda w, x, y: squared(w, x.todense(), y)
    assert_allclose(
        fit(densified, (sparse.csr_matrix(dense), Y), **options).params, expected, rtol=1e-4
    )


def test_a_sparse_matrix_too_large_to_densify():
    rng = np.random.default_rng(0)
    x = sparse.random_array((100_000, 100_000), density=2e-4, rng=rng, format="csr")
    y = x @ rng.normal(size=100_000)
    result = minimize(row_squared, jnp.zeros(100_000), (x, y), learning_rate=100.0, epochs=1)
    assert_allclose(result.params, x.T @ y / 1000, atol=1e-6)

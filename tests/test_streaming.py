import itertools
import os

import h5py
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from jaxgd import Callback, minimize
from jaxgd._inputs import data, plan
from tests.common import *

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
    with h5py.File(tmp_path / "data.h5", "w") as file:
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
    assert abs(result.params - 0.5) < 0.05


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
    with pytest.raises(ValueError, match="Row 0 of data"):
        minimize(row_squared, jnp.zeros(100_000), (sparse.vstack([np.ones(100_000), x[1:]]), y))

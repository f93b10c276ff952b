"""The benchmark's rivals do the work that they are timed for."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from benchmarks import rivals, tables
from benchmarks.problems import training


def test_each_expert_descends_as_numpy_does():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(50, 3)), rng.normal(size=50)
    task = training.Task(training.squared, training.linear_start(3), jax.device_put((x, y)), 8, 2)
    with_ones, weights, rng = np.c_[x, np.ones(50)], np.zeros(4), np.random.default_rng(0)
    for _ in range(2):
        for rows in np.split(rng.permutation(50), range(8, 50, 8)):
            weights -= 0.3 * (with_ones[rows] @ weights - y[rows]) @ with_ones[rows] / len(rows)
    parts = task, optax.sgd(0.3).init, rivals.optax_step(task.loss, optax.sgd(0.3))
    calls = (
        rivals.jitted_epochs(*parts, unroll=4),
        rivals.jitted_epochs(*parts, chunk=16, copy=True),
        rivals.jitted_steps(*parts, chunk=25),
    )
    expected = np.mean((with_ones @ weights - y) ** 2) / 2
    assert_allclose([call() for call in calls], expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "optimizer"),
    [(tables.factorisation, optax.sgd(1.0)), (tables.word_vectors, optax.adagrad(0.5, 1e-4))],
)
def test_the_row_wise_scan_equals_the_dense_one_when_ids_repeat(model, optimizer):
    task = tables.table_task(model, count=20, width=3, size=16, rows=70)
    by_rows = rivals.jitted_epochs(task, *tables.row_wise(model, optimizer))
    dense = rivals.jitted_epochs(task, optimizer.init, rivals.optax_step(task.loss, optimizer))
    assert_allclose(by_rows(), dense(), rtol=1e-5)

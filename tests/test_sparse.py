"""Sparse rows of very unequal length, against dense arrays and NumPy."""

import dataclasses
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxgd
from jaxgd import Extras, Validation, minimize, per_example
from jaxgd._data import matrices
from jaxgd._data.dataset import read_data
from jaxgd._data.ragged import RaggedRows
from jaxgd._staging import sparse_kernels as kernels
from jaxgd._staging.sparse_product import add_transposed

ROWS, WIDTH = 400, 300
STEPS = {"batch_size": 32, "learning_rate": 0.05, "epochs": 3}


def text_like(seed, rows=ROWS, width=WIDTH):
    """With empty rows, and a last row that is full."""
    rng = np.random.default_rng(seed)
    shares = np.r_[0, rng.lognormal(-4, 1, rows - 2), 1]
    table = rng.normal(size=(rows, width)) * (rng.random((rows, width)) < shares[:, None]) / 4
    return table.astype(np.float32), rng.normal(size=rows).astype(np.float32)


X, Y = text_like(0)
CSR, START = sparse.csr_array(X), np.zeros(WIDTH, np.float32)


def squared(w, x, y):
    return (x @ w - y) ** 2 + 0.01 * w @ w


def close(found, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=2e-4, atol=2e-5), found, expected)


def rows_of(matrix, chosen):
    (rows,) = read_data(matrix).arguments
    assert isinstance(rows, RaggedRows)
    return jax.tree.map(lambda leaf: leaf[chosen], rows)


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pieces", "entries"])
@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("chosen", [[5, 0, 399, 399, 7, 0], [0, 0], list(range(400))])
def test_each_kernel_equals_numpy(kind, outputs, chosen):
    rows, table = rows_of(CSR, np.array(chosen)).operands, normal(WIDTH, outputs)
    times = jax.jit(getattr(kernels, f"product_by_{kind}"), static_argnums=2)
    add = jax.jit(getattr(kernels, f"add_transposed_by_{kind}"))
    factors = normal(len(chosen), outputs)
    close(times(rows, table, np.float32), X[chosen] @ table)
    close(add(rows, table, factors), table + X[chosen].T @ factors)


@pytest.mark.parametrize(("platform", "scatters"), [("cpu", False), ("cuda", True)])
def test_only_a_cpu_loops_over_single_entries(platform, scatters):
    traced = jax.jit(jax.grad(curved)).trace(START, rows_of(CSR, np.array([8, 9])))
    assert ("scatter" in traced.lower(lowering_platforms=(platform,)).as_text()) == scatters


def test_entries_are_padded_with_zeros_in_columns_that_the_rows_use():
    chosen = np.array([3, 0, 9, 4, 0])
    rows = rows_of(CSR, chosen).operands
    needed = int(kernels.entry_count(rows))
    assert needed < np.count_nonzero(X[chosen]) + 3 * kernels.PIECE
    for capacity in (needed, needed + 21):
        columns, values, row = map(np.asarray, kernels.entries(rows, capacity))
        assert columns.shape == values.shape == row.shape == (capacity,)
        assert_array_equal(
            sparse.coo_array((values, (row, columns)), (5, WIDTH)).toarray(), X[chosen]
        )
        assert X[chosen][row, columns].all()


def curved(w, x):
    return jnp.sin(x @ w).sum()


TRANSFORMED = {
    "gradient": jax.grad(curved),
    "forward over reverse": lambda w, x: jax.jvp(lambda w: jax.grad(curved)(w, x), (w,), (w,)),
    "reverse over reverse": jax.grad(lambda w, x: (jax.grad(curved)(w, x) ** 2).sum()),
    "hessian": lambda w, x: jax.hessian(curved)(w, x).sum(0),
    "each row's gradient": jax.vmap(jax.grad(curved), (None, 0)),
    "many tables": lambda w, x: jax.vmap(jax.grad(curved), (-1, None))(jnp.stack([w, -w], -1), x),
    "a table for each row": lambda w, x: jax.vmap(jax.grad(curved))(jnp.stack([w, -w, 2 * w]), x),
    "rematerialised": jax.grad(jax.checkpoint(curved)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMED)
@pytest.mark.parametrize("shape", [(WIDTH,), (WIDTH, 2)])
def test_transformations_equal_those_of_a_dense_product(name, shape):
    chosen, function = np.array([8, 399, 0]), jax.jit(TRANSFORMED[name])
    w = normal(*shape) / 4
    close(function(w, rows_of(CSR, chosen)), function(w, X[chosen]))


def test_adding_to_many_tables_each_with_its_own_rows():
    chosen, tables, factors = np.array([[8, 399], [2, 3]]), normal(2, WIDTH), normal(2, 2)
    add = lambda table, x, factors: add_transposed(table, x.operands, factors)
    expected = tables + np.einsum("trc,tr->tc", X[chosen], factors)
    close(jax.vmap(add)(tables, rows_of(CSR, chosen), factors), expected)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [bool, np.int64, np.float64])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32, jnp.complex64])
def test_types_follow_the_dense_product(stored, dtype):
    chosen, dense = np.array([8, 9]), (8 * X).astype(stored)
    function = jax.jit(jax.value_and_grad(lambda w, x: (x @ w).real.sum()))
    w = jnp.asarray(np.arange(WIDTH) % 4, dtype)
    found, expected = (
        function(w, x) for x in (rows_of(sparse.csr_array(dense), chosen), dense[chosen])
    )
    for a, b in zip(found, expected):
        assert a.dtype == b.dtype
        assert_allclose(a, b, rtol=2e-3, atol=1e-5)


def test_the_attributes_are_those_of_padded_rows():
    chosen = np.array([8, 399, 0])
    x, (padded,) = rows_of(CSR, chosen), read_data(CSR, always_pad=True).arguments
    assert isinstance(x, jaxgd.SparseRows) and (x.shape, x.width) == ((3, WIDTH), WIDTH)
    assert_array_equal(x.values, padded.values[chosen])
    assert_array_equal(x.columns, padded.columns[chosen])
    assert_array_equal(jax.vmap(lambda row: row.todense())(x), X[chosen])
    assert_array_equal(dataclasses.replace(x, values=2 * x.values).todense(), 2 * X[chosen])
    with pytest.raises(TypeError, match="Cannot multiply"):
        x @ np.ones(WIDTH + 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (squared, STEPS),
        (per_example(squared), STEPS | {"extras": Extras(weights=np.arange(ROWS) % 3)}),
        (jax.jit(squared), {"learning_rate": 0.5, "epochs": 3, "extras": Extras(chunk_size=96)}),
    ],
)
def test_a_run_equals_the_dense_one(loss, options):
    held_x, held_y = text_like(1)

    def run(kind):
        validation = Validation((kind(held_x), held_y))
        result = minimize(loss, START, (kind(X), Y), validation=validation, **options)
        return result.params, result.loss, result.history.validation_loss

    close(run(sparse.csr_array), run(np.asarray))


def test_the_default_method_reaches_the_closed_form():
    result = minimize(per_example(squared), START, (CSR, Y))
    expected = np.linalg.solve(X.T @ X / ROWS + 0.01 * np.eye(WIDTH), X.T @ Y / ROWS)
    assert result.converged
    assert_allclose(result.params, expected, atol=2e-3)


@pytest.mark.slow
def test_a_sweep_equals_the_dense_one():
    options = STEPS | {"learning_rate": [0.05, 0.1], "seed": [0, 1], "stop": None}
    swept = lambda x: jaxgd.sweep(per_example(squared), START, (x, Y), **options).params
    close(swept(CSR), swept(X))


@pytest.mark.slow
def test_the_derivative_of_a_fit():
    total = lambda y: minimize(squared, START, (CSR, y)).params.sum()
    expected = X @ np.linalg.solve(X.T @ X + 0.01 * ROWS * np.eye(WIDTH), np.ones(WIDTH))
    assert_allclose(jax.grad(total)(Y), expected, atol=1e-4)


def test_one_full_row_in_a_matrix_too_large_to_pad():
    rng, size = np.random.default_rng(0), 100_000
    x = sparse.random_array((size - 1, size), density=5e-5, rng=rng)
    x, y = sparse.vstack([np.ones(size), x], "csr"), rng.normal(size=size)
    loss = per_example(lambda w, x, y: (x @ w - y) ** 2 / 2)
    result = minimize(loss, np.zeros(size), (x, y), learning_rate=1.0, epochs=1)
    assert_allclose(result.params, x.T @ y / size, atol=1e-9, rtol=1e-4)
    chosen = np.array([9, 0, size - 1])  # so few rows of so large a matrix are prefetched
    assert_allclose(rows_of(x, chosen) @ y, x[chosen] @ y, rtol=1e-4)
    x.data[x.indptr[7]] = np.nan
    with pytest.raises(ValueError, match=r"Row 7 of data\[0\] holds NaN"):
        minimize(loss, np.zeros(size), (x, y))


def test_a_missing_value_is_traced_to_its_row():
    flawed = sparse.csr_array(np.where((np.arange(ROWS) == 7)[:, None], np.nan, X))
    with pytest.warns(jaxgd.ConvergenceWarning, match=r"Row 7 of data\[0\]"):
        minimize(squared, START, (flawed, Y), **STEPS)


def test_another_matrix_is_an_argument_of_the_same_program(caplog):
    minimize(squared, START, (CSR, Y), **STEPS)
    other = -X[::-1] * (np.arange(WIDTH) > 0)
    with jax.log_compiles():
        result = minimize(squared, START, (sparse.csr_array(other), Y), **STEPS)
    assert "Compiling" not in caplog.text
    close(result.params, minimize(squared, START, (other, Y), **STEPS).params)


def test_a_jitted_loss_keeps_no_matrix_alive():
    loss, size = jax.jit(squared), len(rows_of(CSR, 0).storage.values)

    def alive_after_a_run():
        minimize(loss, START, (CSR, Y), **STEPS)
        gc.collect()
        return sum(array.shape == (size,) for array in jax.live_arrays())

    assert alive_after_a_run() >= alive_after_a_run()


def replacing(*tables):
    """One after each epoch."""

    def swap(run):
        if 0 < run.epoch <= len(tables):
            run.replace(data=(tables[run.epoch - 1], Y))

    return jaxgd.Callback(swap, epochs=1)


def test_replacing_ragged_and_padded_rows_with_each_other():
    tables = text_like(1)[0], np.eye(ROWS, WIDTH, dtype=np.float32), text_like(2)[0]

    def run(kind):
        callback = replacing(*map(kind, tables))
        return minimize(squared, START, (kind(X), Y), callbacks=callback, **STEPS | {"epochs": 4})

    close(run(sparse.csr_array).params, run(np.asarray).params)
    with pytest.raises(ValueError, match="The new data has shapes"):
        minimize(squared, START, (CSR, Y), callbacks=replacing(CSR[:, :-1]), **STEPS)


def saved_run(directory, epochs, x=CSR, **options):
    options = STEPS | {"epochs": epochs, "checkpoint": directory} | options
    return minimize(squared, START, (x, Y), **options)


def test_a_checkpoint_knows_the_entries_and_keeps_those_that_replaced_them(tmp_path):
    swap = replacing(sparse.csr_array(text_like(1)[0]))
    saved_run(tmp_path, 2, callbacks=swap)
    with pytest.raises(ValueError, match="differs in its data"):
        saved_run(tmp_path, 3, -CSR)
    assert_array_equal(saved_run(tmp_path, 3).params, saved_run(None, 3, callbacks=swap).params)


def test_a_checkpoint_made_with_padded_rows_is_recognised(tmp_path, monkeypatch):
    swap = replacing(-CSR)
    with monkeypatch.context() as older:
        older.setattr(matrices, "_LITTLE_PADDING", matrices._BEARABLE_PADDING)
        older.setattr("jaxgd._checkpoint.identity._own_source", lambda: "older")
        saved_run(tmp_path, 2, callbacks=swap)
    close(saved_run(tmp_path, 3).params, saved_run(None, 3, callbacks=swap).params)


@pytest.mark.slow
def test_a_long_row_in_a_loader_pads_only_its_own_batch():
    lengths = set()

    def loss(w, x, y):
        lengths.add(x.values.shape)
        return squared(w, x, y)

    cuts = [slice(0, 50), slice(350, 400), slice(0, 20)]
    options = {"learning_rate": 0.05, "epochs": 1, "stop": None}
    result = minimize(loss, START, [(CSR[cut], Y[cut]) for cut in cuts], **options)
    dense = minimize(squared, START, [(X[cut], Y[cut]) for cut in cuts], **options)
    close(result.params, dense.params)
    assert max(length for rows, length in lengths if rows == 20) < WIDTH / 2


@pytest.mark.slow
def test_an_estimator_equals_the_dense_one():
    estimators = pytest.importorskip("jaxgd.estimators")
    fit = lambda x: estimators.GDRegressor(l2=0.1).fit(x.astype(float), Y).coef_
    close(fit(CSR), fit(X))

"""A loader's batches reach the loss as it made them."""

import itertools
import multiprocessing
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxgd
from jaxgd import Callback, Extras, Validation, minimize
from jaxgd._data import plan
from tests.common import DATA, assert_same_run, fit, least_squares, regression, squared

X, Y = regression(400)


class Again:
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def buckets():
    """Batches that differ in rows and in length, with runs of one shape."""
    rng = np.random.default_rng(0)
    shapes = [(3, 2), (8, 4), (8, 4), (8, 4), (8, 2), (5, 4), (8, 4)]
    xs = [rng.normal(size=shape) + rng.normal() for shape in shapes]
    return [(x, 2 * x + rng.normal(size=x.shape)) for x in xs]


def within(w, x, y):
    return (((x - x.mean()) * w - (y - y.mean())) ** 2).mean()


def mean_within(w, batches):
    losses = [within(float(w), *batch) for batch in batches]
    return np.average(losses, weights=[len(x) for x, _ in batches])


def by_hand(batches, epochs, rate=0.05):
    w, history = 0.0, []
    for _ in range(epochs):
        losses = []
        for x, y in batches:
            losses.append(within(w, x, y))
            w -= rate * 2 * (w * x.var() - ((x - x.mean()) * y).mean())
        history.append(np.average(losses, weights=[len(x) for x, _ in batches]))
    return w, history


@pytest.mark.parametrize(
    ("make", "epochs"), [(lambda: Again(buckets), 3), (lambda: iter(buckets()), 1)]
)
def test_batches_of_several_shapes_are_neither_cut_nor_mixed(make, epochs):
    result = minimize(within, 0.0, make(), learning_rate=0.05, epochs=epochs)
    w, history = by_hand(buckets(), epochs)
    assert result.steps == 7 * epochs
    assert_allclose([result.params, *result.history.loss], [w, *history], rtol=1e-5)
    assert_allclose(result.loss, mean_within(w, buckets()), rtol=1e-5)


def test_pauses_and_saves_do_not_change_a_run_on_uneven_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "loader_block", lambda *_: 3)
    run = lambda **more: minimize(within, 0.0, Again(buckets), optimizer=optax.adam(0.1), **more)
    whole = run(epochs=3)
    assert_same_run(run(epochs=3, callbacks=[Callback(lambda run: run.loss, steps=2)]), whole)
    part = run(max_steps=9, checkpoint=tmp_path)
    assert_same_run(run(max_steps=12, resume=part), whole)
    assert_same_run(run(max_steps=21, checkpoint=tmp_path), whole)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 8, "loader"])
@pytest.mark.parametrize("options", [{"learning_rate": 0.01}, {}])
def test_a_validation_loader_keeps_its_batches(batch_size, options):
    data = Again(buckets) if batch_size == "loader" else (X[:20], 2 * X[:20])
    size = None if batch_size == "loader" else batch_size
    held_out = buckets()[::-1]
    validation = Validation(Again(lambda: held_out))
    result = minimize(
        within, 0.0, data, batch_size=size, epochs=2, validation=validation, **options
    )
    lowest = np.nanmin(result.history.validation_loss)
    assert_allclose(lowest, mean_within(result.params, held_out), rtol=1e-5)


def test_a_shape_that_first_comes_in_a_later_epoch():
    lengths = itertools.count(1)
    growing = Again(lambda: [np.ones((2, next(lengths)))] * 2)
    result = minimize(lambda w, x: -w * x.sum(), 0.0, growing, learning_rate=1, epochs=3)
    assert result.params == 4 * (2 + 3 + 4)  # the first pass only counts


def test_too_many_shapes_are_refused_at_once():
    endless = Again(lambda: (np.ones(rows) for rows in itertools.count(1)))
    with pytest.raises(ValueError, match="batch 32 of data, the batches have more than 32 shapes"):
        minimize(lambda w, x: w * x, 0.0, endless, learning_rate=1)


def test_max_steps_counts_the_loaders_own_batches():
    batches = np.split(np.arange(410), range(10, 410, 2))
    count = lambda visits, rows: -visits[rows].sum()
    result = minimize(count, np.zeros(410), Again(lambda: batches), learning_rate=1, max_steps=40)
    assert_array_equal(result.params, np.arange(410) < 10 + 39 * 2)


def test_a_loader_that_grows_is_refused():
    rows = iter([100, 400])
    growing = Again(lambda: [(X[at : at + 50], Y[at : at + 50]) for at in range(0, next(rows), 50)])
    with pytest.raises(ValueError, match="2 batches on its first pass and more on a later one"):
        fit(squared, growing, learning_rate=0.01, epochs=3)


def test_measuring_in_mid_epoch_neither_skips_nor_repeats_rows():
    rng, order = np.random.default_rng(0), np.arange(60)

    def reshuffled_in_place():
        rng.shuffle(order)
        return (order[at : at + 5] for at in range(0, 60, 5))

    count = lambda visits, rows: -visits[rows].sum()
    look = [Callback(lambda run: run.loss, steps=5)]
    data = Again(reshuffled_in_place)
    assert (
        minimize(count, np.zeros(60), data, learning_rate=1, epochs=2, callbacks=look).params == 2
    ).all()


def test_a_loader_runs_between_programs_on_the_callers_thread():
    threads = set()

    def with_jax():
        for rows in jnp.arange(400).reshape(-1, 50):
            threads.add(threading.current_thread())
            yield jnp.asarray(X)[rows], jnp.asarray(Y)[rows]

    rules = [jaxgd.stop.gradient_norm(1e-9), jaxgd.stop.target_loss(0.5)]
    held_out = Validation(Again(with_jax))
    result = fit(squared, Again(with_jax), learning_rate=0.1, stop=rules, validation=held_out)
    assert threads == {threading.current_thread()}
    assert result.status == jaxgd.Status.STOPPED and result.loss <= 0.5


@pytest.mark.filterwarnings("ignore")  # about forking, and about the number of cores
@pytest.mark.parametrize("persistent", [False, True])
def test_a_torch_loader_with_workers(persistent):
    torch = pytest.importorskip("torch")
    # Forking is the way to start workers that is at risk beside JAX's threads.
    workers = {"persistent_workers": persistent, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(torch.arange(60), 5, True, num_workers=2, **workers)
    look = [Callback(lambda run: run.loss, steps=7), lambda run: next(iter(loader))]
    count = lambda visits, rows: -visits[rows].sum()
    result = minimize(count, np.zeros(60), loader, learning_rate=1, epochs=2, callbacks=look)
    assert (result.params == 2).all()


@pytest.mark.filterwarnings("ignore")  # about forking
def test_a_loader_can_end_its_workers_while_a_checkpoint_holds_signals_back(tmp_path):
    context, codes = multiprocessing.get_context("fork"), []

    def with_worker():
        ready = context.Event()
        worker = context.Process(target=lambda: (ready.set(), time.sleep(5)))
        worker.start()
        ready.wait()
        worker.terminate()
        worker.join()
        codes.append(worker.exitcode)
        return [DATA] * 2

    fit(squared, Again(with_worker), learning_rate=0.1, epochs=1, checkpoint=tmp_path)
    assert set(codes) == {-signal.SIGTERM}


@pytest.mark.slow
def test_sparse_batches_whose_longest_rows_differ():
    dense = np.random.default_rng(0).normal(size=(80, 50)) * np.tri(80, 50)
    batches = lambda x: [(x[at : at + 2], Y[at : at + 2]) for at in range(0, 80, 2)]
    run = lambda x: minimize(squared, np.zeros(50), batches(x), learning_rate=0.01, epochs=2)
    assert_allclose(run(sparse.csr_array(dense)).params, run(dense).params, atol=1e-6)


def test_an_optimizer_that_evaluates_the_loss_meets_each_shape():
    search = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(15))
    exact = Again(lambda: [(x, 2 * x) for x, _ in buckets()])
    assert_allclose(minimize(within, 0.0, exact, optimizer=search, epochs=9).params, 2, rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"learning_rate": 0.5}])
def test_a_loader_of_one_batch_is_a_full_batch(options):
    result = fit(squared, Again(lambda: [DATA]), **options)
    assert result.converged
    assert_allclose(result.params, least_squares(*DATA), rtol=1e-4)


@pytest.mark.slow
def test_keys_state_and_aux_equal_those_of_the_same_batches_in_memory():
    def loss(w, x, y, key, state):
        noise = jax.random.normal(key)
        return squared(w, x, y + noise).mean(), state + len(y), {"noise": noise}

    options = {"extras": Extras(key=True, state=0, aux=True), "learning_rate": 0.01, "epochs": 2}
    batches = Again(lambda: [(X[at : at + 48], Y[at : at + 48]) for at in range(0, 400, 48)])
    result, expected = (
        fit(loss, d, batch_size=48, shuffle=False, **options) for d in (batches, (X, Y))
    )
    assert result.state == 800
    views = [(r.params, r.loss, r.history.aux) for r in (result, expected)]
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), *views)


def test_a_divergence_on_a_loader_is_explained():
    batches = lambda y: [(X[at : at + 50], y[at : at + 50]) for at in range(0, 400, 50)]
    with pytest.warns(jaxgd.ConvergenceWarning, match=r"Row 123 of data\[1\]"):
        fit(squared, batches(np.where(np.arange(400) == 123, np.nan, Y)), learning_rate=0.1)
    with pytest.warns(jaxgd.ConvergenceWarning, match="would be stable"):
        fit(squared, batches(Y), learning_rate=9.0)


def test_frames_from_a_loader_are_aligned_by_name():
    import pandas as pd

    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(40, 2)), columns=["a", "b"])
    y = frame.to_numpy() @ [1, -2]
    batches = lambda *orders: [
        (frame[list(order)][20 * at : 20 * at + 20], y[20 * at : 20 * at + 20])
        for at, order in enumerate(orders)
    ]
    result = jaxgd.minimize(
        lambda w, x, y: (x @ w - y) ** 2,
        np.zeros(2),
        batches("ab", "ba"),
        learning_rate=0.2,
        epochs=40,
        validation=jaxgd.Validation(batches("ba", "ab")),
    )
    assert_allclose(result.params, [1, -2], rtol=1e-4)
    assert result.history.validation_loss[-1] < 1e-6

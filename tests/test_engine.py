"""What runs on the host, what is compiled and shared, and what the loop may overwrite."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.problems import nist
from jaxgd import minimize, stop
from jaxgd._api.call import Call
from jaxgd._api.prepare import prepare
from jaxgd._data import plan
from jaxgd._methods.lbfgs import LBFGSState, inverse_hessian_times
from jaxgd._objective.conjugate_gradients import conjugate_gradients
from jaxgd._objective.preconditioner import Preconditioner
from jaxgd._objective.spectrum import extreme_curvatures
from tests.common import (
    DATA,
    fit,
    output_of,
    q,
    regression,
    rosenbrock,
    row_squared,
    start_python,
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
@pytest.mark.parametrize("name", list(nist.MODELS)[::3])  # each takes seconds to compile
def test_the_host_and_a_compiled_run_agree_on_nist(x64, reference, name):
    problem = nist.nonlinear(name)
    traced = jax.jit(lambda start: minimize(problem.loss, start))
    for start in problem.starts:
        on_host, compiled = minimize(problem.loss, start), traced(start)
        solved = [r.converged and problem.is_solved(r.params) for r in (on_host, compiled)]
        assert solved[0] == solved[1]
        if solved[0]:
            assert_allclose(on_host.params, compiled.params, rtol=1e-6)


@pytest.mark.slow
def test_lbfgs_agrees_on_the_host_and_compiled(x64, monkeypatch):
    run = lambda: minimize(rosenbrock, np.full(300, 0.5))
    on_host = run()
    monkeypatch.setattr(plan, "does_algebra_on_host", lambda *_: False)
    compiled = run()
    assert on_host.converged and compiled.converged
    assert_allclose(on_host.history.loss[:8], compiled.history.loss[:8], rtol=1e-9)
    assert_allclose([on_host.params, compiled.params], 1, rtol=1e-7)


def test_an_untuned_fit_compiles_only_the_derivatives_and_all_methods_share_them(compiles):
    data = regression(61, 4, noise=0)
    run = lambda **options: minimize(row_squared, np.zeros(4), data, **options)
    assert run().converged
    assert sorted(compiles) == ["jit(gradient)", "jit(hessian_products)"]
    compiles.clear()
    assert run(stop=stop.converged(1e-3) | stop.plateau(9)).converged and not compiles
    assert run(learning_rate=0.3).converged
    assert run(optimizer=optax.sgd(0.1, momentum=0.5), batch_size=8, epochs=3000).converged
    assert set(compiles) <= {"jit(_advance)", "jit(value)"}


@pytest.mark.parametrize("convert", [np.float32, jnp.array])
@pytest.mark.parametrize("options", [{}, {"learning_rate": 0.1}, {"batch_size": 7}])
def test_nothing_that_the_caller_holds_is_overwritten(convert, options):
    start, seen = convert([0.0, 0.0, 0.0]), []
    keep = lambda run: seen.append((run.params, np.array(run.params), run.optimizer_state))
    first = minimize(row_squared, start, DATA, max_steps=2, **options)
    params, losses = np.array(first.params), np.array(first.history.loss)
    resumed = [
        minimize(row_squared, start, DATA, epochs=3, resume=first, callbacks=[keep], **options)
        for _ in range(2)
    ]
    assert_array_equal(start, 0)
    assert_array_equal(first.params, params)
    assert_array_equal(first.history.loss, losses)
    assert_array_equal(resumed[0].history.loss, resumed[1].history.loss)
    for lent, copy, state in seen:
        assert_array_equal(lent, copy)
        jax.tree.map(np.asarray, state)  # raises if it was donated


def test_the_loop_overwrites_its_own_state():
    states = []
    fit(optimizer=optax.adam(0.1), epochs=3, callbacks=[lambda run: states.append(run._run.state)])
    assert states[0].params[0].is_deleted() and states[1].method[0].mu.is_deleted()


def test_a_path_takes_room_for_its_budget():
    run = lambda epochs, **more: minimize(
        q, np.zeros(100_000), learning_rate=0.01, epochs=epochs, path=True, **more
    )
    first = run(5)
    assert len(first._record.history["params"][0]) <= 10
    both = run(20, resume=first)
    assert_allclose(both.history.params[:, 0], 3 - 3 * 0.98 ** np.arange(25), rtol=1e-5)


@pytest.mark.slow
def test_a_second_process_compiles_nothing_with_the_persistent_cache(tmp_path):
    code = """
import sys, jax
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
from tests.common import fit
assert fit().converged and fit(learning_rate=0.3).converged and fit(batch_size=7, epochs=2).steps
print(events.count("compile_requests_use_cache"), events.count("cache_hits"))
"""
    first, second = (output_of(start_python("-c", code, tmp_path)).split() for _ in range(2))
    assert int(first[0]) > 0 and first[1] == "0"
    assert second == [first[0]] * 2


@pytest.mark.parametrize("pairs", [1, 4, 13])
def test_the_two_loop_recursion_is_the_bfgs_update(pairs):
    rng = np.random.default_rng(0)
    steps, vector = rng.normal(size=(pairs, 6)), rng.normal(size=6)
    changes = steps * np.arange(1, 7)
    inverse = np.eye(6) * (steps[-1] @ changes[-1]) / (changes[-1] @ changes[-1])
    ring = np.zeros((2, 10, 6))
    for number in range(max(pairs - 10, 0), pairs):
        s, y = ring[:, number % 10] = steps[number], changes[number]
        keep = np.eye(6) - np.outer(s, y) / (s @ y)
        inverse = keep @ inverse @ keep.T + np.outer(s, s) / (s @ y)
    state = LBFGSState(0, np.int32(pairs), 0, *ring, Preconditioner(np.ones(6), None))
    assert_allclose(inverse_hessian_times(state, vector, None), inverse @ vector)


def test_conjugate_gradients_find_the_gain_and_stop_at_negative_curvature():
    vector, curvatures = np.arange(1.0, 6), np.array([0.1, 1, 2, 5, 30])
    done = lambda solve: solve.residual @ solve.residual < 1e-20
    solve = lambda diagonal: conjugate_gradients(diagonal.__mul__, np.copy, vector, done)
    assert_allclose(solve(curvatures).gain, np.sum(vector**2 / curvatures) / 2)
    saddle = solve(curvatures - 0.5)
    assert saddle.softest @ ((curvatures - 0.5) * saddle.softest) < 0


@pytest.mark.parametrize("size", [5, 300])
def test_lanczos_finds_the_extreme_curvatures(x64, size):
    curvatures = np.r_[-3, np.linspace(1, 2, size - 2), 9]
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
    start = np.ones(size)
    landscape = prepare(Call(lambda x: curvatures @ (basis @ x) ** 2 / 2, start)).landscape()
    assert_allclose(extreme_curvatures(landscape, start, 12), [-3, 9], rtol=1e-8)

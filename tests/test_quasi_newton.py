"""BFGS and L-BFGS: their updates against plain NumPy, and their runs against SciPy's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from benchmarks.problems import dear, large, mgh, pinns
from benchmarks.quasi_newton import against_scipy, by_jaxgd, by_scipy
from jaxgd import Constraints, minimize
from jaxgd._backend import like_xla
from jaxgd._methods.bfgs import _refitted
from jaxgd._methods.broyden import broyden_update
from jaxgd._methods.delayed_matrix import DelayedMatrix
from tests.common import assert_same_run, rosenbrock

pytestmark = pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def positive_definite(rng, size):
    root = rng.normal(size=(size, size))
    return root @ root.T + 0.1 * np.eye(size)


def pair(seed, size, decades):
    rng = np.random.default_rng(seed)
    inverse, step = positive_definite(rng, size) * 10**decades, rng.normal(size=size)
    return inverse, step, positive_definite(rng, size) @ step / size**2


def updated(inverse, step, change, bold):
    expected = bold * step @ np.linalg.solve(inverse, step)
    with like_xla():
        factor, rows, weights = broyden_update(step, change, inverse @ change, expected)
    return factor * inverse + rows.T * weights @ rows


def written(matrix):
    return np.array([matrix.row(index) for index in range(len(matrix.matrix))])


PAIRS = st.builds(pair, st.integers(0, 1000), st.integers(2, 30), st.floats(-3, 3))


@seeded
@given(PAIRS, st.booleans())
def test_an_update_meets_the_secant_condition_and_stays_positive_definite(pair, bold):
    _, step, change = pair
    new = updated(*pair, bold)
    assert_allclose(new @ change, step, atol=1e-8)
    assert np.linalg.eigvalsh(new).min() > 0


@seeded
@given(PAIRS)
def test_a_cautious_update_is_bfgs_of_an_estimate_that_is_not_too_small(pair):
    inverse, s, y = pair
    enlarged, project = inverse * max(1, s @ y / (y @ inverse @ y)), np.outer(y, s) / (s @ y)
    project = np.eye(len(s)) - project
    textbook = project.T @ enlarged @ project + np.outer(s, s) / (s @ y)
    assert_allclose(updated(*pair, bold=False), textbook, atol=1e-10 * abs(textbook).max())


@seeded
@given(PAIRS)
def test_a_bold_update_inverts_al_baalis_update_of_the_hessian(pair):
    inverse, s, y = pair
    hessian = np.linalg.inv(inverse)
    image = hessian @ s
    b, h = s @ image / (s @ y), y @ inverse @ y / (s @ y)
    a = b * h - 1
    least = min(1, h * (1 - np.sqrt(a / (1 + a))))
    theta = max((least - 1) / a, min(1 / least, (1 - b) / b))
    sigma, rho = 1 + a * theta, min(1, 1 / b)
    power = sigma ** (1 / (1 - len(s)))
    tau = min(rho * power, sigma) if theta <= 0 else rho * min(power, 1 / theta)
    w = y / (s @ y) - image / (s @ image)
    rest = hessian - np.outer(image, image) / (s @ image) + theta * (s @ image) * np.outer(w, w)
    new = tau * rest + np.outer(y, y) / (s @ y)
    assert_allclose(updated(*pair, bold=True) @ new, np.eye(len(s)), atol=1e-5)


@pytest.mark.parametrize("sign", [0, -1])
def test_a_pair_without_curvature_changes_nothing(sign):
    inverse, step, change = pair(0, 5, 0)
    assert_array_equal(updated(inverse, step, sign * change, bold=True), inverse)


@pytest.mark.parametrize("size", [3, 150])
def test_a_delayed_matrix_is_the_matrix_and_leaves_its_past_alone(size):
    rng = np.random.default_rng(0)
    plain = positive_definite(rng, size)
    delayed, past = DelayedMatrix.of(plain.copy()), []
    for count in rng.integers(1, 4, 30):
        past.append((delayed, written(delayed)))
        factor, rows, weights = rng.uniform(1, 2), rng.normal(size=(count, size)), rng.random(count)
        plain = factor * plain + rows.T * weights @ rows
        delayed = delayed.updated(factor, rows, weights)
        assert_allclose(delayed.times(rows[0]), plain @ rows[0], rtol=1e-9)
    assert_allclose(written(delayed), plain, rtol=1e-9)
    for earlier, as_it_was in past:
        assert_array_equal(written(earlier), as_it_was)


def test_pinning_leaves_the_inverse_of_the_free_block_and_freeing_adds_a_diagonal():
    hessian, every = positive_definite(np.random.default_rng(0), 40), np.ones(40, bool)
    free, scale = np.arange(40) % 3 > 0, np.arange(1.0, 41)
    wanted = np.zeros((40, 40))
    wanted[np.ix_(free, free)] = np.linalg.inv(hessian[np.ix_(free, free)])
    with like_xla():
        pinned = _refitted(DelayedMatrix.of(np.linalg.inv(hessian)), every, free, scale)
        freed = _refitted(pinned, free, every, scale)
    assert_allclose(written(pinned), wanted, atol=1e-10)
    assert_allclose(written(freed), wanted + np.diag(~free * scale**2), atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("make", [dear.gaussian_process, dear.negative_binomial])
def test_a_small_fit_reaches_rounding_in_no_more_gradients_than_scipy(x64, make):
    loss, start = make(5)
    result, ours = by_jaxgd(loss, start, "bfgs")
    peer, theirs = by_scipy(jax.jit(jax.value_and_grad(loss)), start, ftol=0, gtol=0)
    assert result.converged and np.isclose(result.loss, peer.fun, rtol=1e-12, atol=0)
    assert len(ours) <= len(theirs) and np.isfinite(ours).all()  # no product with the Hessian


@pytest.mark.parametrize("name", ["Brown badly scaled", "Wood", "Helical valley"])
def test_bfgs_solves_classic_functions_in_any_units(x64, name):
    function = mgh.FUNCTIONS[name]
    for factor in (1e6, 1e-6):
        units = np.float64(factor) ** ((-1.0) ** np.arange(len(function.start)))
        loss = lambda x, units=units: units[0] * function.loss(x / units)
        result = minimize(loss, function.start * units, optimizer="bfgs")
        assert result.converged and function.is_solved(result.params / units)


def test_bfgs_keeps_to_bounds_and_a_penalty_in_float32():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(90, 60)) + 1, rng.normal(size=90)
    loss = lambda w: jnp.mean((x @ w - y) ** 2)
    fit = lambda **limits: minimize(
        loss, np.zeros(60), optimizer="bfgs", constraints=Constraints(**limits)
    )
    boxed, wanted = fit(lower=-0.1, upper=0.2), scipy.optimize.lsq_linear(x, y, (-0.1, 0.2), "bvls")
    assert boxed.converged
    assert_allclose(boxed.params, wanted.x, atol=1e-3)

    lasso = fit(l1=0.05)
    w = np.asarray(lasso.params, float)
    slope = 2 * x.T @ (x @ w - y) / 90
    assert lasso.converged and 5 < (w == 0).sum() < 55 and abs(slope[w == 0]).max() < 0.05
    assert_allclose(slope[w != 0], -0.05 * np.sign(w[w != 0]), atol=1e-3)


def test_bfgs_goes_on_exactly_after_a_budget_a_rule_or_a_save(x64, tmp_path):
    def run(steps, stop=None, **options):
        start = np.zeros(80)
        return minimize(rosenbrock, start, optimizer="bfgs", max_steps=steps, stop=stop, **options)

    whole = run(90)
    assert_same_run(run(29, resume=run(61)), whole)
    run(61, checkpoint=tmp_path)
    assert_same_run(run(90, checkpoint=tmp_path), whole)
    for step in (60, 61, 62):  # one of these folds the updates in
        stopped = run(90, jaxgd.stop.target_loss(whole.history.loss[step]))
        assert stopped.steps == step
        assert_array_equal(run(90 - step, resume=stopped).params, whole.params)


@pytest.mark.slow
@pytest.mark.parametrize("constraints", [None, Constraints(upper=0.9)])
def test_bfgs_takes_the_same_steps_on_the_host_and_under_vmap(x64, constraints):
    run = lambda start: (
        minimize(
            rosenbrock, start, optimizer="bfgs", max_steps=12, stop=None, constraints=constraints
        ).params
    )
    starts = np.random.default_rng(0).uniform(0.5, 0.9, (2, 50))
    with jax.numpy_rank_promotion("raise"):
        together = jax.vmap(run)(starts)
    assert_allclose(together, [run(start) for start in starts], rtol=1e-7)


@pytest.mark.slow
def test_an_untuned_physics_informed_network_beats_scipy_thirtyfold(x64):
    network = pinns.TUNED["Poisson, one dimension"]
    loss, start = network.make_loss(), network.start()
    ours = minimize(loss, start, max_steps=700, stop=None).params
    both = jax.jit(jax.value_and_grad(loss))
    peer, _ = by_scipy(both, start, ftol=0, gtol=0, maxiter=700)
    assert 30 * network.error(ours) < network.error(peer.x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Zakharov", "variably dimensioned", "ARWHEAD", "TORSION"])
def test_lbfgs_takes_at_most_twice_scipys_evaluations(x64, name):
    row = against_scipy(large.TUNED[name], most=200)
    assert np.isclose(row["jaxgd's loss"], row["SciPy's loss"], rtol=1e-10, atol=1e-11)
    assert row["jaxgd"] <= 2 * row["SciPy"]


def test_lbfgs_sees_past_a_dominant_direction_in_any_units(x64):
    units = np.geomspace(1e-3, 1e3, 300)
    loss = lambda x: large.zakharov(x / units)
    assert minimize(loss, 10 * units, optimizer="lbfgs", max_steps=500).loss < 1e-15


def test_bfgs_goes_on_from_an_exhausted_run_when_the_data_change(x64):
    loss = lambda x, centre: jnp.sum(jnp.cosh(x - centre))
    first = minimize(loss, np.zeros(3), np.ones(3), optimizer="bfgs", max_steps=40, stop=None)
    assert_allclose(
        minimize(loss, np.zeros(3), np.arange(3.0), optimizer="bfgs", resume=first).params,
        [0, 1, 2],
        atol=1e-7,
    )


@pytest.mark.parametrize("name", ["bfgs", "lbfgs"])
def test_a_run_that_a_rule_stopped_goes_on_as_if_it_had_not(name):
    fit = lambda **options: jaxgd.minimize(rosenbrock, np.zeros(30), optimizer=name, **options)
    stopped = fit(stop=jaxgd.stop.target_loss(20))
    assert stopped.steps > 12
    whole = fit(max_steps=stopped.steps + 5)
    np.testing.assert_array_equal(fit(resume=stopped, max_steps=5).params, whole.params)

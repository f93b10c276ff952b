"""Equalities, inequalities and simplices, and projections with nothing tuned."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from benchmarks import constrained
from benchmarks.problems import hock_schittkowski as hs
from jaxgd import Constraints, ConvergenceWarning, Extras, Status, minimize
from tests.common import assert_same_run, q, regression, rosenbrock, row_squared, squared

SIMPLEX = Constraints(simplex=True)
SPHERE = Constraints(equality=lambda x: x @ x - 1)
DISC = Constraints(inequality=lambda x: 1 - x @ x)
BALL = Constraints(project=optax.projections.projection_l2_ball)
AS_PROJECTION = Constraints(project=optax.projections.projection_simplex)


def on_simplex_by_nnls(factor):
    """The least `|factor @ w|`: it is homogeneous, so a soft sum gives the right direction."""
    rows, columns = factor.shape
    found = scipy.optimize.nnls(np.vstack([factor, np.ones(columns)]), np.eye(rows + 1)[-1])[0]
    return found / found.sum()


@pytest.mark.parametrize(
    "number",
    [
        n if n in (6, 33, 71, 74, 112) else pytest.param(n, marks=pytest.mark.slow)
        for n in hs.PROBLEMS
    ],
)
def test_classic_problems(x64, number):
    problem = hs.PROBLEMS[number]
    point, claimed = constrained.jaxgd_solver(problem)(np.array(problem.start, float))
    # From its start, SLSQP too ends at the other end of this one's feasible segment.
    is_right = constrained.is_local_minimum if number == 55 else constrained.is_solved
    assert claimed and is_right(problem, point)


@pytest.mark.parametrize("factor", [1, 3.3, 0.07])
@pytest.mark.parametrize("start", [(1, 1, 1), (1.5, -3, 2), (5, 0.4, 0.1)])
def test_a_constraint_that_touches_a_bound_makes_no_saddle(x64, factor, start):
    """The loss is level along the constraint, so its curvature there is only rounding."""
    constraints = Constraints(inequality=lambda x: x[:2] @ x[:2] - 1, lower=np.array([1, -9, -9]))
    result = minimize(lambda x: factor * (x @ x), np.array(start, float), constraints=constraints)
    assert result.converged
    np.testing.assert_allclose(result.params, [1, 0, 0], atol=1e-5)


def test_terms_that_vanish_on_the_way_are_no_minimum():
    point, claimed = constrained.jaxgd_solver(hs.PROBLEMS[6])(np.array([-1.2, 1]))
    assert claimed
    assert_allclose(point, [1, 1], atol=1e-4)


@pytest.mark.slow
@given(st.integers(0, 10**6))
def test_the_answer_does_not_depend_on_units(seed):
    rng, problem = np.random.default_rng(seed), hs.PROBLEMS[71]
    units, (first, second, third) = 10 ** rng.uniform(-4, 4, 4), 10 ** rng.uniform(-4, 4, 3)
    constraints = Constraints(
        equality=lambda x: first * problem.equality(*x / units),
        inequality=lambda x: second * problem.inequality(*x / units),
        lower=units,
        upper=5 * units,
    )
    loss = lambda x: third * problem.loss(*x / units)
    result = minimize(loss, units * problem.start, constraints=constraints)
    assert result.converged
    assert_allclose(result.params / units, [1, 4.7429996, 3.8211500, 1.3794083], rtol=1e-3)


@given(st.integers(0, 10**6))
def test_degenerate_linear_programmes(seed):
    rng = np.random.default_rng(seed)
    rows, vertex = rng.integers(-3, 4, (9, 5)).astype(float), rng.integers(0, 3, 5)
    rows[-1] = rows[0] + rows[1]
    least, cost = rows @ vertex - rng.integers(0, 2, 9), rng.normal(size=5)
    constraints = Constraints(inequality=lambda x: rows @ x - least, lower=0, upper=9)
    result = minimize(lambda x: cost @ x, np.zeros(5), constraints=constraints)
    assert result.converged
    expected = scipy.optimize.linprog(cost, -rows, -least, bounds=(0, 9)).fun
    assert_allclose(result.loss, expected, rtol=1e-4, atol=1e-4)


def garch(p, returns):
    def step(variance, value):
        return p["omega"] + p["a"] * value**2 + p["b"] * variance, variance

    variances = jax.lax.scan(step, returns.var(), returns)[1]
    return -jnp.mean(jnp.log(variances) + returns**2 / variances) / 2


@pytest.mark.parametrize("growth", [0, 3])
def test_garch_from_an_infeasible_start(x64, growth):
    variance, returns = 1e-4, np.random.default_rng(0).normal(size=1000)
    for at in range(len(returns)):
        returns[at] *= variance**0.5
        variance = 5e-6 + 0.1 * returns[at] ** 2 + 0.85 * variance
    returns *= np.exp(np.linspace(0, growth, len(returns)))
    limits = Constraints(
        positive="omega", lower={"a": 0, "b": 0}, inequality=lambda p: 0.999 - p["a"] - p["b"]
    )
    result = jaxgd.maximize(garch, {"omega": 1e-5, "a": 0.5, "b": 0.9}, returns, constraints=limits)

    loss = lambda x: -garch({"omega": 1e-5 * x[0], "a": x[1], "b": x[2]}, returns)
    expected = scipy.optimize.minimize(
        jax.jit(jax.value_and_grad(loss)),
        [1, 0.1, 0.8],
        jac=True,
        method="SLSQP",
        bounds=[(1e-6, None)] * 3,
        constraints={"type": "ineq", "fun": lambda x: 0.999 - x[1] - x[2]},
        tol=1e-14,
    )
    assert result.converged and (expected.x[1:].sum() > 0.9989) == (growth > 0)
    assert_allclose([result.params["a"], result.params["b"]], expected.x[1:], rtol=1e-4)
    assert_allclose([result.loss, result.history.loss[-1]], -expected.fun, rtol=1e-9)
    assert (np.diff(result.history.loss) > -1e-12).all()


@pytest.mark.slow
@pytest.mark.parametrize("assets", [20, 400])
@pytest.mark.parametrize(
    "constraints", [SIMPLEX, Constraints(lower=0, equality=lambda w: w.sum() - 1), AS_PROJECTION]
)
def test_long_only_weights_have_exact_zeros(x64, assets, constraints):
    rng = np.random.default_rng(0)
    market = rng.normal(size=(500, 1)) * rng.uniform(0.5, 1.5, assets)
    returns = 0.01 * (market + rng.normal(size=(500, assets)))
    result = minimize(lambda w, r: (r @ w) ** 2, np.ones(assets), returns, constraints=constraints)
    expected = on_simplex_by_nnls(returns)
    assert result.converged and (expected == 0).any()
    assert_array_equal(result.params == 0, expected == 0)
    assert_allclose(result.params, expected, atol=1e-6)


def test_thousands_of_parameters():
    rng = np.random.default_rng(0)
    target, rows = rng.normal(size=3000), rng.normal(size=(3, 3000))
    limits = Constraints(equality=lambda x: rows @ x, inequality=lambda x: 1 - x @ x)
    result = minimize(lambda x: -target @ x, np.zeros(3000), constraints=limits)
    expected = target - rows.T @ np.linalg.lstsq(rows.T, target)[0]
    assert result.converged
    assert_allclose(result.params, expected / np.linalg.norm(expected), atol=1e-5)


def test_many_simplices_with_caps():
    target = np.random.default_rng(0).normal(size=(300, 5))
    limits = Constraints(simplex=True, upper=0.5)
    result = minimize(lambda w: q(w - target), np.zeros((300, 5)), constraints=limits)
    shifted = lambda row, shift: np.clip(row - shift, 0, 0.5)
    root = lambda row: scipy.optimize.brentq(lambda shift: shifted(row, shift).sum() - 1, -9, 9)
    assert result.converged
    assert_allclose(result.params, [shifted(row, root(row)) for row in target], atol=1e-5)


def test_least_squares_on_a_simplex():
    data, expected = mixture()
    loss = jaxgd.least_squares(lambda w, x, y: x @ w - y)
    result = minimize(loss, np.zeros(5), data, constraints=SIMPLEX)
    assert result.converged
    assert_allclose(result.params, expected, atol=1e-5)


def test_chunks_frozen_leaves_and_a_repeated_constraint():
    x, y = regression(200, 3)
    limits = Constraints(
        frozen="sum", equality=lambda p: [factor * (p["w"].sum() - p["sum"]) for factor in (1, 1e6)]
    )
    result = minimize(
        lambda p, x, y: squared(p["w"], x, y),
        {"w": np.zeros(3), "sum": np.array(2.0)},
        (x, y),
        constraints=limits,
        extras=Extras(chunk_size=64),
    )
    system = np.block([[x.T @ x, np.ones((3, 1))], [np.ones(3), 0]])
    assert result.converged
    assert_allclose(result.params["w"], np.linalg.solve(system, [*x.T @ y, 2])[:3], atol=1e-5)


@pytest.mark.parametrize("constraints", [SIMPLEX, Constraints(equality=lambda p: p.sum() - 1)])
def test_a_loss_that_is_nan_outside_its_domain(constraints):
    energies = np.array([0, 2, 4, 8.0])
    loss = lambda p: p @ (jnp.log(p) + energies)
    result = minimize(loss, np.array([0.01, 3, 0.2, 5]), constraints=constraints)
    assert result.converged
    assert_allclose(result.params, jax.nn.softmax(-energies), rtol=1e-3)


@pytest.mark.parametrize("start", [[1, 0, 0], [0, 1, 0], [0, 0, 0]])
def test_a_constrained_maximum_or_saddle_is_left(start):
    result = minimize(lambda x: x**2 @ np.array([3, 2, 1.0]), np.array(start), constraints=SPHERE)
    assert result.converged
    assert_allclose(abs(result.params), [0, 0, 1], atol=1e-3)


def test_a_saddle_is_not_claimed_where_curvatures_nearly_cancel():
    rng = np.random.default_rng(0)
    axes, values = np.linalg.qr(rng.normal(size=(300, 300)))[0], 100 + np.sort(rng.normal(size=300))
    values[0] -= 0.1
    matrix = (axes * values) @ axes.T
    with warnings.catch_warnings(action="ignore"):
        result = minimize(lambda x: x @ matrix @ x, axes[:, 1], constraints=SPHERE)
    assert not result.converged or result.loss < values[0] + 0.01


def test_a_constraint_touched_without_force_hides_no_way_down():
    limits = Constraints(inequality=lambda x: [x[0] - x[1], 1 - x[0] + x[1]])
    result = minimize(lambda x: x.sum() ** 2 - (x[0] - x[1]) ** 2, np.zeros(2), constraints=limits)
    assert result.converged
    assert_allclose(result.params, [0.5, -0.5], atol=1e-4)


def test_an_inflection_along_a_constraint_is_no_minimum():
    limits = Constraints(equality=lambda x: x[1] - x[0] ** 2, lower=-1)
    result = minimize(lambda x: x[0] * x[1], np.zeros(2), constraints=limits)
    assert result.converged
    assert_allclose(result.params, [-1, 1], atol=1e-4)


def test_a_norm_has_no_slope_at_the_start():
    limits = Constraints(inequality=lambda x: 1 - jnp.linalg.norm(x))
    result = minimize(q, np.zeros(4), constraints=limits)
    assert result.converged
    assert_allclose(result.params, 0.5, rtol=1e-5)


def test_a_constraint_with_a_custom_vjp():
    square = jax.custom_vjp(lambda x: x @ x)
    square.defvjp(lambda x: (square(x), x), lambda x, slope: (2 * slope * x,))
    result = minimize(q, np.arange(4.0), constraints=Constraints(equality=lambda x: square(x) - 1))
    assert result.converged
    assert_allclose(result.params, 0.5, rtol=1e-4)


def test_a_loss_that_is_nan_on_the_constraints_says_so():
    with pytest.warns(ConvergenceWarning, match="once that is moved onto the constraints"):
        minimize(lambda x: jnp.log(x - 5).sum(), np.full(2, 6.0), constraints=DISC)


def test_plain_descent_projects_its_whole_step():
    target, x = np.array([1, -2, 5.0]), np.array([0.6, 0.8, 0])
    result = minimize(lambda x: q(x - target), x, learning_rate=0.1, epochs=3, constraints=BALL)
    for _ in range(3):
        x = x - 0.2 * (x - target - 3)
        x /= np.linalg.norm(x)
    assert_allclose(result.params, x, rtol=1e-5)


def test_a_linear_programme_in_units_far_apart():
    rng = np.random.default_rng(3)
    units, rows, cost = np.logspace(-4, 4, 6), rng.normal(size=(4, 6)), rng.normal(size=6)
    sums = rows @ rng.uniform(0, 2, 6)
    limits = Constraints(equality=lambda x: rows @ (x / units) - sums, lower=0, upper=9 * units)
    result = minimize(lambda x: cost @ (x / units), np.zeros(6), constraints=limits)
    expected = scipy.optimize.linprog(cost, A_eq=rows, b_eq=sums, bounds=(0, 9))
    assert result.converged
    assert_allclose(result.params / units, expected.x, atol=1e-3)


def test_what_cannot_be_met_is_named(tmp_path):
    limits = Constraints(upper=1, inequality=lambda x: {"easy": x, "hard": x - np.array([0, 2])})
    named = r"violates inequality\(params\)\['hard'\]\[1\]"
    with pytest.warns(ConvergenceWarning, match=f"Stalled.*{named}"):
        result = minimize(q, np.zeros(2), constraints=limits, checkpoint=tmp_path)
    assert result.status == Status.STALLED and result.steps < 20
    assert jaxgd.load(tmp_path).message == result.message
    short = minimize(q, np.zeros(2), constraints=limits, max_steps=1)
    assert short.status == Status.BUDGET and "violates" in short.message


@pytest.mark.parametrize(
    "equality", [lambda x: x @ x + 1, lambda x: [x.sum() - 1, x.sum() - 1.001], lambda x: 1.0]
)
def test_inconsistent_equalities_stall(equality):
    with pytest.warns(ConvergenceWarning, match=r"Stalled.*violates equality\(params\)"):
        assert minimize(q, np.ones(2), constraints=Constraints(equality=equality)).steps < 20


def test_a_loss_without_a_floor_is_not_claimed():
    limits = Constraints(equality=lambda x: x[0] - x[1])
    with pytest.warns(ConvergenceWarning, match="without limit"):
        assert not minimize(lambda x: x.sum(), np.ones(2), constraints=limits).converged


def mixture():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 5)) * [1, 2, 4, 1, 3]
    y = x @ [0.9, 0.4, 0.2, -0.5, -0.1] + 0.5 * rng.normal(size=2000)
    return (x, y), on_simplex_by_nnls(x - y[:, None])


@pytest.mark.slow
@pytest.mark.parametrize("constraints", [SIMPLEX, AS_PROJECTION])
@pytest.mark.parametrize(
    "method",
    [
        {},
        {"optimizer": optax.adam(optax.cosine_decay_schedule(0.01, 4000))},
        {"optimizer": optax.sgd(optax.cosine_decay_schedule(0.001, 4000), momentum=0.9)},
    ],
)
def test_mini_batches_reach_a_face_of_the_simplex(constraints, method):
    data, expected = mixture()
    options = {"batch_size": 50, "epochs": 100, "constraints": constraints}
    result = minimize(row_squared, np.zeros(5), data, **options, **method)
    assert (expected == 0).any() and result.params.min() >= 0
    assert_allclose(result.params.sum(), 1, rtol=1e-5)
    assert_allclose(result.params, expected, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("constraints", "optimizer"),
    [
        (SIMPLEX, optax.adam(0.01)),
        (SIMPLEX, optax.sgd(0.05)),
        (SIMPLEX, optax.lbfgs()),
        (AS_PROJECTION, optax.adam(0.01)),
        (AS_PROJECTION, optax.lbfgs()),
        (AS_PROJECTION, None),
    ],
)
def test_any_optimizer_converges_on_a_simplex(constraints, optimizer):
    loss = lambda w: np.array([1, 2, 4.0]) @ w[:3] ** 2 + 3 * w[3]
    result = minimize(loss, np.ones(4) / 4, optimizer=optimizer, constraints=constraints)
    assert result.converged and result.params[3] == 0
    assert_allclose(result.params, np.array([4, 2, 1, 0]) / 7, atol=1e-3)


@pytest.mark.parametrize("constraints", [DISC, BALL])
def test_a_resumed_run_equals_a_whole_one(constraints, tmp_path):
    run = lambda **more: minimize(rosenbrock, np.array([-2.0, 1]), constraints=constraints, **more)
    whole = run()
    assert whole.converged
    assert_allclose(whole.params, [0.7864, 0.6177], atol=1e-3)
    assert_same_run(run(resume=run(max_steps=3)), whole)
    run(max_steps=3, checkpoint=tmp_path)
    assert_same_run(run(resume=jaxgd.load(tmp_path)), whole)


@pytest.mark.parametrize("constraints", [pytest.param(DISC, marks=pytest.mark.slow), BALL])
def test_a_sweep_over_starts(constraints):
    starts = [np.array([-2.0, 1]), np.zeros(2)]
    with jax.numpy_rank_promotion("raise"):
        runs = jaxgd.sweep(rosenbrock, np.zeros(2), starts=starts, constraints=constraints)
    assert runs.converged.all()
    assert_allclose(runs.params, [[0.7864, 0.6177]] * 2, atol=1e-3)


@pytest.mark.slow
def test_derivatives_through_the_active_constraints():
    def fitted(target, radius, cap):
        limits = Constraints(
            simplex="w", upper={"w": cap}, inequality=lambda p: radius**2 - p["x"] @ p["x"]
        )
        loss = lambda p: q(p["w"] - target) - target[:2] @ p["x"]
        result = minimize(loss, {"w": np.ones(4), "x": np.ones(2)}, constraints=limits)
        return jnp.concat([result.params["w"], result.params["x"]])

    def closed_form(target, radius, cap):
        shared = target[1:3] - target[1:3].mean() + (1 - cap) / 2
        direction = target[:2] / jnp.linalg.norm(target[:2])
        return jnp.concat([cap[None], shared, jnp.zeros(1), radius * direction])

    inputs = jnp.array([2, 0.4, 0.3, -1]), jnp.array(0.7), jnp.array(0.5)
    with jax.numpy_rank_promotion("raise"):
        found = jax.jacrev(fitted, (0, 1, 2))(*inputs)
    for ours, expected in zip(found, jax.jacrev(closed_form, (0, 1, 2))(*inputs)):
        assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("start", "constraints", "options", "message"),
    [
        (1.0, SIMPLEX, {}, "needs an axis"),
        (np.ones(3), Constraints(simplex=True, upper=0.3), {}, "cannot sum to one"),
        (np.ones(3), Constraints(simplex=True, positive=True), {}, "both positive and simplex"),
        (np.ones(3), Constraints(simplex=True, l1=1), {}, "l1 cannot be combined with simplex"),
        (np.ones(3), Constraints(inequality=lambda x: x > 0), {}, "return a - b"),
        (np.ones(3), Constraints(equality=0), {}, "equality must be a function"),
        (np.ones(3, complex), SPHERE, {}, "equality needs real parameters"),
        (np.ones(1001), Constraints(inequality=lambda x: x), {}, "1,001 equalities .* too many"),
        (np.ones(3), SPHERE, {"optimizer": "newton"}, "leave out optimizer"),
        (np.ones(3), SPHERE, {"extras": Extras(key=True)}, "of a fixed loss"),
        (np.ones(3), BALL, {"optimizer": "lbfgs"}, "'lbfgs' cannot follow"),
    ],
)
def test_refusals(start, constraints, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        minimize(q, start, constraints=constraints, **options)

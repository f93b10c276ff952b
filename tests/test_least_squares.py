"""Losses made of residuals, and the Gauss-Newton methods that fit them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import jaxgd
from benchmarks.problems import mgh, nist, pixels
from jaxgd._api.call import Call
from jaxgd._api.prepare import prepare
from jaxgd._methods.trust_region import trust_region_step
from jaxgd._objective.gauss_newton import GaussNewtonLandscape
from tests.common import assert_same_run, method_of, regression

pytestmark = pytest.mark.usefixtures("x64")

T = np.linspace(0, 4, 40)
Y = 2 * np.exp(-0.7 * T) + 0.3 + np.random.default_rng(0).normal(0, 0.05, 40)
START, TIGHT = np.array([1.0, 2.0, 0.0]), {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


def decay(p, t, y):
    return p[0] * jnp.exp(-p[1] * t) + p[2] - y


def decay_jacobian(p):
    return np.c_[np.exp(-p[1] * T), -p[0] * T * np.exp(-p[1] * T), np.ones(len(T))]


def by_scipy(weights=1.0, **options):
    root = np.sqrt(weights) * np.ones(len(T))
    residuals = lambda p: root * (p[0] * np.exp(-p[1] * T) + p[2] - Y)
    jacobian = lambda p: root[:, None] * decay_jacobian(p)
    return scipy.optimize.least_squares(residuals, START, jacobian, **TIGHT, **options).x


@jax.custom_vjp
def exp_in_reverse(x):
    return jnp.exp(x)


exp_in_reverse.defvjp(lambda x: (jnp.exp(x), jnp.exp(x)), lambda value, g: (g * value,))


def exp_forwards(x):
    """Its Taylor series, summed until the terms vanish."""
    add = lambda c: (c[0] + 1, c[1] * x / c[0], c[2] + c[1] * x / c[0])
    first = 1.0, jnp.ones_like(x), jnp.ones_like(x)
    return jax.lax.while_loop(lambda c: abs(c[1]).max() > 1e-20, add, first)[2]


@jax.custom_vjp
def exp_in_a_loop(x):
    return exp_forwards(x)


exp_in_a_loop.defvjp(lambda x: (exp_forwards(x), x), lambda x, g: (g * exp_forwards(x),))


def decay_by(exp):
    return lambda p, t, y: p[0] * exp(-p[1] * t) + p[2] - y


FORMS = {
    "for a batch": jaxgd.least_squares(decay),
    "per_example outside": jaxgd.per_example(jaxgd.least_squares(decay)),
    "per_example inside": jaxgd.least_squares(jaxgd.per_example(decay)),
    "jit outside": jax.jit(jaxgd.least_squares(decay)),
    "as a table": jaxgd.least_squares(lambda *args: decay(*args).reshape(5, 4, 2)),
    "as a dict": jaxgd.least_squares(lambda *a: {"a": decay(*a)[0], "b": [decay(*a)[1:]]}),
    "complex": jaxgd.least_squares(lambda *args: decay(*args) * (0.6 + 0.8j)),
    "reverse mode only": jaxgd.least_squares(decay_by(exp_in_reverse)),
    "forward mode only": jaxgd.least_squares(decay_by(exp_forwards)),
}


@pytest.mark.slow
@pytest.mark.parametrize("loss", FORMS.values(), ids=FORMS)
def test_every_form_is_half_the_mean_square_and_is_fitted_by_gauss_newton(loss):
    result, best = jaxgd.minimize(loss, START, (T, Y)), by_scipy()
    assert method_of(loss, START, (T, Y)) == "GaussNewton"
    assert result.converged and result.steps < 20
    np.testing.assert_allclose(result.params, best, rtol=1e-7)
    expected = np.mean(np.asarray(decay(best, T, Y)) ** 2) / 2
    assert result.loss == pytest.approx(expected, rel=1e-10)
    assert np.mean(loss(best, T, Y)) == pytest.approx(expected, rel=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("mark", [lambda loss: loss, jaxgd.per_example])
@pytest.mark.parametrize("exp", [jnp.exp, exp_in_reverse, exp_forwards, exp_in_a_loop])
def test_the_products_are_those_of_the_weighted_jacobian(exp, mark):
    weights, vectors = np.arange(40.0), np.random.default_rng(1).normal(size=(3, 3))
    loss, extras = mark(jaxgd.least_squares(decay_by(exp))), jaxgd.Extras(weights=weights)
    linear = GaussNewtonLandscape.of(prepare(Call(loss, START, (T, Y), extras=extras)).landscape())
    jacobian = decay_jacobian(START)
    matrix = jacobian.T * weights @ jacobian / weights.sum()
    np.testing.assert_allclose(linear.hessian_times(START, vectors), vectors @ matrix, rtol=1e-9)
    np.testing.assert_allclose(linear.hessian_times(START, vectors[0]), matrix @ vectors[0], 1e-9)


def test_a_forward_only_model_is_compiled_once_for_its_whole_fit(compiles):
    loss = jaxgd.least_squares(lambda *args: 3 * decay_by(exp_forwards)(*args))
    result = jaxgd.minimize(loss, START, (T, Y))
    assert result.converged
    np.testing.assert_allclose(result.params, by_scipy(), rtol=1e-7)
    assert compiles.count("jit(linearisation)") == 1
    assert not {"jit(gradient)", "jit(gauss_newton_products)"} & set(compiles)


@pytest.mark.parametrize("exp", [jnp.exp, exp_forwards])
def test_residuals_elsewhere_are_pulled_back_by_the_jacobian_here(exp):
    loss, there = jaxgd.least_squares(decay_by(exp)), START + 0.1
    linear = GaussNewtonLandscape.of(prepare(Call(loss, START, (T, Y))).landscape())
    expected = np.asarray(decay(there, T, Y)) @ decay_jacobian(START) / len(T)
    np.testing.assert_allclose(linear.pulled_back(START, there), expected, rtol=1e-9)


def test_a_solver_that_cannot_be_transposed_is_fitted_by_its_rows():
    loss = jaxgd.least_squares(decay_by(exp_in_a_loop))
    result = jaxgd.minimize(loss, START, (T, Y), optimizer="gauss-newton")
    assert result.converged
    np.testing.assert_allclose(result.params, by_scipy(), rtol=1e-7)


def test_a_scalar_loss_may_allow_only_forward_mode():
    result = jaxgd.minimize(lambda p: jnp.mean(decay_by(exp_forwards)(p, T, Y) ** 2), START)
    assert result.converged
    np.testing.assert_allclose(result.params, by_scipy(), rtol=1e-7)


def test_weights_bounds_and_chunks():
    weights, upper = np.arange(40.0) % 7, np.array([np.inf, np.inf, 0.2])
    result = jaxgd.minimize(
        FORMS["per_example inside"],
        START,
        (T, Y),
        extras=jaxgd.Extras(weights=weights, chunk_size=16),
        constraints=jaxgd.Constraints(upper=upper),
    )
    assert result.converged and result.params[2] == 0.2
    np.testing.assert_allclose(result.params, by_scipy(weights, bounds=(-np.inf, upper)), 1e-7)


def test_rows_on_disk(tmp_path):
    np.save(tmp_path / "t.npy", T)
    data = np.load(tmp_path / "t.npy", mmap_mode="r"), Y
    result = jaxgd.minimize(FORMS["per_example outside"], START, data)
    np.testing.assert_allclose(result.params, by_scipy(), rtol=1e-7)


def test_complex_parameters():
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(*shape, 2)) @ [1, 1j] for shape in ((20, 3), (20,)))
    loss = jaxgd.least_squares(lambda w, x, y: x @ w - y)
    result = jaxgd.minimize(loss, np.zeros(3, complex), (x, y))
    assert result.converged and result.steps < 6
    np.testing.assert_allclose(result.params, np.linalg.lstsq(x, y)[0], rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize("form", ["for a batch", "per_example inside"])
def test_mini_batches_step_as_on_the_scalar_loss(form, batch_size):
    options = {"batch_size": batch_size, "optimizer": optax.adam(0.05), "epochs": 3}
    scalar = jaxgd.minimize(lambda *args: decay(*args) ** 2 / 2, START, (T, Y), **options)
    result = jaxgd.minimize(FORMS[form], START, (T, Y), **options)
    np.testing.assert_allclose(result.params, scalar.params, rtol=1e-10)
    assert result.loss == pytest.approx(float(scalar.loss), rel=1e-10)


def test_further_outputs_follow_the_residuals():
    loss = jaxgd.least_squares(lambda p, t, y: (decay(p, t, y), {"rate": p[1]}))
    result = jaxgd.minimize(loss, START, (T, Y), extras=jaxgd.Extras(aux=True))
    assert result.history.aux["rate"][-1] == pytest.approx(by_scipy()[1])
    assert loss(START, T, Y)[1] == {"rate": 2}


def test_maximizing_is_not_taken_for_a_fit():
    result = jaxgd.maximize(jaxgd.least_squares(jnp.sin), 1.0)
    assert result.converged and result.loss == pytest.approx(0.5)


@pytest.mark.parametrize("size", [1e-14, 1e-6, 1e6])
def test_the_size_of_the_start_does_not_hold_a_linear_fit_back(size):
    x, y = regression()
    start = np.array([size, 1.0, -size])
    result = jaxgd.minimize(jaxgd.least_squares(lambda w, x, y: x @ w - y), start, (x, y))
    assert result.converged and result.steps < 40
    np.testing.assert_allclose(result.params, np.linalg.lstsq(x, y)[0], rtol=1e-7)


def test_the_steps_do_not_depend_on_units():
    units = np.array([2.0**20, 2.0**-30, 1])
    loss = jaxgd.least_squares(lambda p, t, y: 2**10 * decay(p / units, t, y))
    scaled = jaxgd.minimize(loss, START * units, (T, Y), path=True)
    plain = jaxgd.minimize(FORMS["for a batch"], START, (T, Y), path=True)
    np.testing.assert_allclose(scaled.history.params[:5] / units, plain.history.params[:5], 1e-6)


def test_float32():
    with jax.enable_x64(False):
        result = jaxgd.minimize(FORMS["for a batch"], START, (T, Y))
    assert result.converged
    np.testing.assert_allclose(result.params, by_scipy(), rtol=1e-3)


def test_a_zero_jacobian_at_a_saddle_is_left():
    result = jaxgd.minimize(jaxgd.least_squares(lambda p: p[0] * p[1] - 3), np.zeros(2))
    assert result.converged and np.prod(result.params) == pytest.approx(3)


def many_residuals(p):
    return [p**3 + p - 2, 30 * jnp.diff(p)]


def test_many_parameters_need_no_matrix():
    loss, start = jaxgd.least_squares(many_residuals), np.random.default_rng(0).normal(size=20_000)
    assert method_of(loss, start) == "TruncatedGaussNewton"
    result = jaxgd.minimize(loss, start)
    assert result.converged and result.steps < 30
    np.testing.assert_allclose(result.params, 1, rtol=1e-7)


def test_bounds_without_a_matrix():
    y = np.random.default_rng(0).normal(size=1100)
    result = jaxgd.minimize(
        jaxgd.least_squares(lambda w: [jnp.diff(w) - y[1:], w - y]),
        np.zeros(1100),
        constraints=jaxgd.Constraints(lower=0),
    )
    w = np.asarray(result.params)
    slope = w - y - np.diff(np.diff(w) - y[1:], prepend=0, append=0)
    assert result.converged and (w == 0).sum() > 100
    np.testing.assert_allclose(np.where(w > 0, slope, np.minimum(slope, 0)), 0, atol=1e-6 * w.max())


@pytest.mark.slow
@pytest.mark.parametrize("size", [5, 1100], ids=["dense", "truncated"])
def test_resuming_and_checkpoints_change_nothing(size, tmp_path):
    loss, start = jaxgd.least_squares(many_residuals), np.linspace(-3, 5, size)
    whole = jaxgd.minimize(loss, start)
    first = jaxgd.minimize(loss, start, max_steps=3, checkpoint=tmp_path)
    assert_same_run(jaxgd.minimize(loss, start, resume=first), whole)
    assert_same_run(jaxgd.minimize(loss, start, checkpoint=tmp_path), whole)


def test_another_of_the_own_methods_may_take_over(tmp_path):
    fit = lambda **options: jaxgd.minimize(FORMS["for a batch"], START, (T, Y), **options)
    first = fit(optimizer="lbfgs", max_steps=3, checkpoint=tmp_path)
    for result in (fit(resume=first), fit(resume=jaxgd.load(tmp_path))):
        assert result.converged
        np.testing.assert_array_equal(result.history.loss[:3], first.history.loss)
        np.testing.assert_allclose(result.params, by_scipy(), rtol=1e-7)


@pytest.mark.slow
def test_under_vmap_and_grad():
    rate = lambda y: jaxgd.minimize(FORMS["for a batch"], START, (T, y)).params[1]
    rates, slopes = jax.vmap(jax.value_and_grad(rate))(np.stack([Y, 2 * Y]))
    np.testing.assert_allclose(rates, by_scipy()[1], rtol=1e-7)
    move = 1e-4 * np.cos(3 * T)
    np.testing.assert_allclose(slopes[0] @ move, (rate(Y + move) - rate(Y - move)) / 2, rtol=1e-4)


@pytest.mark.slow
def test_without_a_matrix_under_jit():
    fit = lambda start: jaxgd.minimize(jaxgd.least_squares(many_residuals), start)
    result = jax.jit(fit)(np.linspace(-1, 2, 1100))
    assert result.converged
    np.testing.assert_allclose(result.params, 1, rtol=1e-7)


@pytest.mark.parametrize("name", ["newton", "gauss-newton", "bfgs", "lbfgs"])
def test_each_method_can_be_named(name):
    result = jaxgd.minimize(FORMS["for a batch"], START, (T, Y), optimizer=name)
    chosen = method_of(FORMS["for a batch"], START, (T, Y), optimizer=name)
    assert result.converged and chosen.lower() == name.replace("-", "")
    np.testing.assert_allclose(result.params, by_scipy(), rtol=1e-6)


WEIGHTED = {"extras": jaxgd.Extras(weights=np.ones(40))}
REFUSALS = {
    "none of jaxgd's own methods": (FORMS["for a batch"], {"optimizer": "adam"}),
    "takes no learning_rate": (FORMS["for a batch"], {"optimizer": "bfgs", "learning_rate": 1}),
    "the same loss at every step": (FORMS["for a batch"], {"optimizer": "bfgs", "batch_size": 4}),
    "needs residuals to minimize": (lambda *a: decay(*a) ** 2, {"optimizer": "gauss-newton"}),
    "rows on their first axis": (FORMS["as a table"], WEIGHTED),
    "every prediction with every": (
        jaxgd.least_squares(lambda p, t, y: decay(p, t, y[:, None])),
        {},
    ),
    "several residuals as a list": (jaxgd.least_squares(lambda p, t, y: (p[0], p[1])), {}),
    "must return residuals": (jaxgd.least_squares(lambda p, t, y: None), {}),
    "returns integers": (jaxgd.least_squares(lambda p, t, y: jnp.arange(3)), {}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    loss, options = REFUSALS[message]
    with pytest.raises((TypeError, ValueError), match=message):
        jaxgd.minimize(loss, START, (T, Y), **options)


@pytest.mark.parametrize("name", ["newton", "bfgs"])
def test_a_matrix_too_large_is_refused_at_once(name):
    with pytest.raises(ValueError, match="square matrix of 100,000 parameters"):
        jaxgd.minimize(lambda x: x @ x, np.ones(100_000), optimizer=name)


@given(st.integers(1, 8), st.integers(0, 1000), st.floats(-3, 3))
def test_the_trust_region_step_solves_its_subproblem(size, seed, log_radius):
    rng, radius = np.random.default_rng(seed), 10.0**log_radius
    slopes, curvatures = rng.normal(size=size), 10 ** rng.uniform(-3, 1, size)
    step, damping = trust_region_step(slopes, curvatures, np.float64(radius), 0.0)
    np.testing.assert_allclose((curvatures + damping) * step, -slopes)
    is_inside = np.linalg.norm(slopes / curvatures) <= radius
    assert damping == 0 if is_inside else np.linalg.norm(step) == pytest.approx(radius, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", nist.MODELS)
def test_nist_is_solved_and_confirmed_from_both_starts(name, reference):
    problem = nist.nonlinear(name)
    for start in problem.starts:
        result = jaxgd.minimize(jaxgd.least_squares(problem.residuals), start)
        assert result.converged and problem.is_solved(result.params)


@pytest.mark.slow
@pytest.mark.parametrize("name", mgh.FUNCTIONS)
def test_the_functions_of_more_garbow_and_hillstrom(name):
    problem = mgh.FUNCTIONS[name]
    result = jaxgd.minimize(jaxgd.least_squares(problem.residuals), problem.starts[0])
    assert result.converged and problem.is_solved(result.params)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, has_run_away",
    [
        ("saturation", lambda p: abs(p[:, 1]) > 1e3),
        ("decay", lambda p: abs(p[:, 1]) < 1e-2),
    ],
)
def test_curves_that_run_away_to_a_line_in_float32_are_not_confirmed(name, has_run_away):
    model, start, t, curves, is_noise = pixels.pixels(name, 2000)
    loss = jaxgd.least_squares(lambda p, y: model(p, t, jnp) - y)
    with jax.enable_x64(False):
        runs = jaxgd.sweep(loss, start, datasets=curves[is_noise], max_steps=128)
    is_line = has_run_away(np.asarray(runs.params))
    assert is_line.sum() >= 20 and not runs.converged[is_line].any()
    assert runs.converged.sum() >= 50 and (runs.status != jaxgd.Status.DIVERGED).all()


def test_a_peak_that_narrows_for_ever_between_two_rows_is_not_confirmed():
    t, y = np.arange(8.0), np.array([0.1, -0.2, -0.1, 1, 0.8, -0.1, 0.2, -0.1])
    loss = jaxgd.least_squares(lambda p: pixels.peak(p, t, jnp) - y)
    with jax.enable_x64(False), pytest.warns(jaxgd.ConvergenceWarning):
        result = jaxgd.minimize(loss, np.array([1.0, 3.4, 1.0]))
    assert result.status == jaxgd.Status.STALLED
    assert result.loss == pytest.approx(0.12 / 16, rel=1e-4)  # the other six rows' share


@pytest.mark.slow
@pytest.mark.parametrize("is_double", [False, True])
@pytest.mark.parametrize(
    "size", [lambda a, b: a * b, lambda a, b: a * jnp.exp(b), lambda a, b: a**2 + b**2]
)
def test_a_symmetry_whose_valley_bends_is_no_runaway(size, is_double):
    loss = jaxgd.least_squares(lambda p: decay([size(p[0], p[1]), p[2], p[3]], T, Y))
    with jax.enable_x64(is_double):
        result = jaxgd.minimize(loss, np.array([1.0, 0.5, 2.0, 0.0]))
        found = [size(*result.params[:2]), *result.params[2:]]
    assert result.converged
    np.testing.assert_allclose(found, by_scipy(), rtol=1e-3)


LONG_T = np.linspace(0, 4, 60_013)  # so that a short chunk is left over
LONG_Y = 2 * np.exp(-0.7 * LONG_T) + np.random.default_rng(2).normal(0.3, 0.05, len(LONG_T))


def chunk_of(residuals, **options):
    call = Call(jaxgd.least_squares(residuals), START, (LONG_T, LONG_Y), **options)
    return prepare(call).problem.on_all_rows.chunking.size


@pytest.mark.parametrize(
    "residuals",
    [
        decay,
        jax.jit(decay),
        lambda p, t, y: jnp.stack([t, jnp.sin(t), jnp.ones_like(t)], 1) @ p - y,
        lambda p, t, y: jnp.exp(-t[:, None] * p).sum(1) - jax.nn.softplus(y),
        lambda p, t, y: [p[(t > 2).astype(int)] - y, p[2] * t],
    ],
)
def test_many_rows_that_are_independent_go_in_chunks(residuals):
    assert 1000 < chunk_of(residuals) < len(LONG_T) / 3


@pytest.mark.parametrize(
    "coupled",
    [
        lambda r, t: r - r.mean(),
        lambda r, t: r / len(r),
        jax.jit(lambda r, t: r / len(r)),
        lambda r, t: r * np.full(1, len(r)),
        lambda r, t: r + t[0],
        lambda r, t: r.cumsum(),
        lambda r, t: r + t[::-1],
        lambda r, t: r + jnp.roll(t, 1),
        lambda r, t: r + jnp.sort(t),
        lambda r, t: r + jnp.arange(len(r)),
        lambda r, t: r + LONG_T,
        lambda r, t: r + LONG_T[: len(r)],
        lambda r, t: r + jnp.asarray(LONG_T)[: len(r)],
        lambda r, t: r[(t > 2).astype(int)],
        lambda r, t: jnp.stack([r, t]).reshape(-1, 2),
        lambda r, t: r**2 if len(r) > 30_000 else r**3,
        lambda r, t: r - t if len(r) > 30_000 else t - r,
        lambda r, t: exp_in_reverse(r),
    ],
)
def test_rows_that_may_meet_are_never_cut_apart(coupled):
    assert chunk_of(lambda p, t, y: coupled(decay(p, t, y), t)) is None


def test_a_fit_in_chunks_that_it_chose_is_scipys_with_its_errors():
    sigma, loss = 1 + LONG_T, jaxgd.least_squares(decay)
    extras = jaxgd.Extras(weights=sigma**-2)
    assert chunk_of(decay, extras=extras)
    result = jaxgd.minimize(loss, START, (LONG_T, LONG_Y), extras=extras)
    curve = lambda t, a, b, c: a * np.exp(-b * t) + c
    best, covariance = scipy.optimize.curve_fit(curve, LONG_T, LONG_Y, START, sigma, **TIGHT)
    assert result.converged
    np.testing.assert_allclose(result.params, best, rtol=1e-7)
    errors = jaxgd.uncertainty(loss, result, (LONG_T, LONG_Y), extras=extras).standard_errors
    np.testing.assert_allclose(errors, np.diag(covariance) ** 0.5, rtol=1e-4)


def test_a_fit_ends_alike_wherever_it_is_cut():
    run = lambda **options: jaxgd.minimize(jaxgd.least_squares(decay), START, (T, Y), **options)
    whole = run()
    for steps in range(1, whole.steps):
        assert_same_run(run(resume=run(max_steps=steps)), whole)

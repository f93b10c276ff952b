"""Points that look like minima and are not, and minima that do not look it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from benchmarks.problems import known_kinds
from jaxgd import Constraints, Extras, Status, minimize
from jaxgd._api.call import Call
from jaxgd._api.prepare import prepare
from jaxgd._data import plan
from jaxgd._objective.landscape import Landscape
from jaxgd._verdict import plateaus
from jaxgd._verdict.line_probes import Site
from tests.common import DATA, START, q, squared

pytestmark = pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")


@pytest.mark.slow
@pytest.mark.parametrize("kind", known_kinds.KINDS)
def test_no_false_claim_on_problems_of_known_kind(kind):
    rng = np.random.default_rng(1)
    for seed in range(8):
        size, rule = known_kinds.SIZES[seed % 5], rng.choice(known_kinds.RULES)
        with jax.enable_x64(seed % 2 == 0):
            claimed, is_minimum = known_kinds.trial(kind, size, rule, seed, seed % 4 < 2)
        assert is_minimum or not claimed, (size, rule, seed)
        assert claimed or kind not in known_kinds.MINIMA, (size, rule, seed)


def _opaque_exp():
    exp = jax.custom_vjp(jnp.exp)
    exp.defvjp(lambda x: (jnp.exp(x),) * 2, lambda e, bar: (bar * e,))
    return exp


@pytest.mark.parametrize("wide", [False, True])
def test_differences_do_not_depend_on_units(wide):
    exp = _opaque_exp()
    with jax.enable_x64(wide):
        result = minimize(lambda p: (p[0] / 1e5 - 3) ** 2 + (exp(1e4 * p[1]) - 5) ** 2, [1e5, 0.0])
    assert result.converged
    assert_allclose(result.params, [3e5, np.log(5) / 1e4], rtol=1e-5)


@pytest.mark.slow
def test_an_ode_fit_does_not_end_at_its_start(x64):
    diffrax = pytest.importorskip("diffrax")
    times = np.linspace(0, 2e4, 9)

    def loss(p):
        term, save = diffrax.ODETerm(lambda t, y, rate: -rate * y), diffrax.SaveAt(ts=times)
        path = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 2e4, 500, p[0], p[1], saveat=save).ys
        return jnp.mean((path - 3e6 * np.exp(-2e-4 * times)) ** 2)

    result = minimize(loss, np.array([1e6, 1e-4]))
    assert result.converged
    assert_allclose(result.params, [3e6, 2e-4], rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"learning_rate": 1.0}])
def test_a_loss_with_no_second_derivative(options):
    from scipy.special import gammainc

    result = minimize(lambda a: (jax.scipy.special.gammainc(a, 3.0) - 0.5) ** 2, 2.0, **options)
    assert result.converged and abs(gammainc(float(result.params), 3) - 0.5) < 1e-3


def test_a_hessian_that_autodiff_makes_infinite(x64):
    spectrum = lambda p: jnp.linalg.eigvalsh(jnp.diag(p[np.array([0, 0, 1])]))
    result = minimize(
        lambda p: jnp.sum((spectrum(p) - np.array([1, 3, 9])) ** 2), np.array([0, 5.0])
    )
    assert result.converged
    assert_allclose(result.params, [2, 9])


@pytest.mark.parametrize(("coupling", "is_minimum"), [(5, True), (-5, False)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_corner_of_the_bounds(coupling, is_minimum, sign):
    loss = lambda p: p @ p + sign * coupling * p[0] * p[1] + 2
    bounds = Constraints(lower=[0, min(sign, 0)], upper=[1, max(sign, 0)])
    result = minimize(loss, np.zeros(2), constraints=bounds, learning_rate=0.1, epochs=20)
    assert result.converged == is_minimum


@pytest.mark.slow
@pytest.mark.parametrize("on_bounds", [4, 300, 1500])
def test_a_corner_of_the_bounds_among_many_parameters(on_bounds):
    """Over positive moves, 5ab only adds to a bowl, whereas a² + b² - 5ab falls where a = b."""
    size = max(on_bounds, 300)
    centre = np.where(np.arange(size) < size - on_bounds, 1.0, 0)
    signs = np.resize([1.0, -1, -1], size)
    bounds = Constraints(lower=np.minimum(9 * signs, 0), upper=np.maximum(9 * signs, 0))

    def loss(p, couplings):
        error = signs * p - centre
        return error @ error + couplings @ (error[-4::2] * error[-3::2]) + 2

    run = lambda *couplings, **options: minimize(
        loss, signs * centre, np.array(couplings, float), constraints=bounds, **options
    )
    assert run(5, 5).converged
    assert not run(5, -5, learning_rate=0.1, epochs=20).converged


@pytest.mark.slow
def test_a_compiled_verdict_confirms_a_corner_in_which_every_pair_is_coupled(monkeypatch):
    monkeypatch.setattr(plan, "does_algebra_on_host", lambda *_: False)

    def converged(coupling):
        loss = lambda p: p @ p + coupling * (p.sum() ** 2 - p @ p) + 2
        options = {"constraints": Constraints(lower=0), "learning_rate": 0.1, "epochs": 20}
        return minimize(loss, np.zeros(300), **options).converged

    assert converged(3.0) and not converged(-0.01)


def test_a_corner_that_is_level_to_second_order_is_not_confirmed():
    loss = lambda p: q(p[2:]) + p[0] * p[1] - p[0] ** 4 + 2
    options = {"constraints": Constraints(lower=0), "learning_rate": 0.1, "epochs": 20}
    assert not minimize(loss, np.r_[0, 0, np.full(298, 3.0)], **options).converged


def test_a_zero_product_in_large_units_beside_a_large_loss():
    claimed, is_minimum = known_kinds.trial("zero product", 25, "custom_vjp", 9, True)
    assert is_minimum or not claimed


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 300])
@pytest.mark.parametrize("bounds", [None, Constraints(lower=0)])
def test_a_zero_product_is_seen_in_any_units_beside_a_flat_minimum(size, bounds):
    def loss(p, units):
        a, b, c = p[:3] / units
        return q(p[3:]) + ((a * b) ** 2 - 1) ** 2 + c**4 + 100

    start = np.r_[0, 0, 0, np.full(size - 3, 3.0)]
    for units in [1e4, 1e4, 1], [1e9, 1e3, 1e-3], [1e-6, 1e-9, 1e4], [1, 1, 1e-6]:
        options = {"constraints": bounds, "learning_rate": 0.1, "epochs": 20}
        assert not minimize(loss, start, np.array(units), **options).converged, units


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [None, Constraints(lower=0)])
@pytest.mark.parametrize(
    "factors", [jnp.positive, jnp.square, lambda z: jnp.r_[jnp.tanh(z[:2]), z[2:]]]
)
def test_a_product_of_several_zeros_is_seen_in_any_units(bounds, factors):
    loss = lambda p, units: (jnp.prod(factors(p[:4] / units)) - 1) ** 2 + q(p[4]) + 100
    options = {"constraints": bounds, "learning_rate": 0.1, "epochs": 20}
    for units in 10 ** np.random.default_rng(0).uniform(-5, 5, (20, 4)):
        assert not minimize(loss, np.r_[np.zeros(4), 3], units, **options).converged, units


def test_a_flat_point_that_falls_only_far_beyond_its_size():
    loss = lambda p, sign: q(p[0]) + sign[0] * jnp.tanh((p[1] - 1) / 1e4) ** 4 + 1
    run = lambda sign: minimize(loss, np.array([3.0, 1]), [sign], learning_rate=0.1, epochs=20)
    assert run(1.0).converged and not run(-1.0).converged


@pytest.mark.slow
@pytest.mark.parametrize("factors", [3, 4, 6])
def test_a_product_of_zeros_is_left(factors):
    loss = lambda p: (jnp.prod(p) + 2) ** 2
    assert not minimize(loss, np.zeros(factors), learning_rate=0.1, epochs=20).converged
    result = minimize(loss, np.zeros(factors))
    assert result.loss < 1e-9 or result.status == Status.STALLED


@pytest.mark.slow
@pytest.mark.parametrize("width", [4, 70])
def test_a_network_of_zeros_is_no_minimum(width):
    x, y = DATA
    loss = lambda p, x, y: (jax.nn.relu(x @ p["in"] + p["b"]) @ p["out"] + p["c"] - y) ** 2
    start = {
        "in": np.zeros((3, width)),
        "b": np.zeros(width),
        "out": np.zeros(width),
        "c": y.mean(),
    }
    assert not minimize(loss, start, (x, y), learning_rate=0.01, epochs=20).converged


@pytest.mark.slow
@pytest.mark.parametrize(("size", "curvature"), [(200, -1e-3), (300, -1e-2), (300, -1e-3)])
def test_one_faint_negative_curvature_among_hundreds(size, curvature):
    axes = np.linalg.qr(np.random.default_rng(1).normal(size=(size, size)))[0]
    matrix = (axes * np.r_[curvature, np.linspace(0.5, 2, size - 1)]) @ axes.T
    loss = lambda p, matrix: p @ matrix @ p + 1
    assert not minimize(loss, np.zeros(size), matrix, learning_rate=0.1, epochs=20).converged


def test_a_parameter_on_a_plateau_is_named():
    loss = lambda p: q(p["a"]) + q(p["b"][0]) + jax.nn.relu(p["b"][1] - 1) ** 2 + 1
    result = minimize(loss, {"a": 0.0, "b": np.array([0, -0.5])})
    assert result.status == Status.STALLED and "flat in params['b'][1]" in result.message


def test_a_coefficient_near_zero_is_not_sought_on_a_tail(monkeypatch):
    passes, evaluate = [], Landscape.outputs_and_gradient
    monkeypatch.setattr(
        Landscape, "outputs_and_gradient", lambda *a: passes.append(0) or evaluate(*a)
    )
    x = np.random.default_rng(0).normal(size=(200, 3))
    noise = np.linalg.svd(x)[0][:, 3] * 200**0.5  # which no column explains
    result = minimize(squared, np.zeros(3), (x, x @ [1, 1e-4, -2] + noise))
    assert result.converged and len(passes) < plateaus._SAMPLES
    assert_allclose(result.params, [1, 1e-4, -2], atol=2e-5)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        (lambda u: (u - 1) ** 2, True),
        (lambda u: jnp.exp(-u), False),
        (lambda u: -jnp.exp(-((u - 9) ** 2)), False),
        (lambda u: jax.nn.relu(abs(u - 1) - 4) ** 2, False),
    ],
)
def test_a_tail_or_a_dead_zone_is_no_parabola(term, expected):
    x, loss = np.ones(2, "f4"), lambda p: q(p[0]) + term(p[1])
    landscape = prepare(Call(loss, x, None)).landscape()
    site = Site(x, loss(x), np.ones(2, bool), extent=x, margin=0, noise_margin=0)
    assert plateaus.is_quadratic(landscape, site, np.array([False, True])) == expected


def test_a_peak_far_from_the_data_is_not_a_fit():
    t = np.linspace(0, 1, 60)
    peak = lambda xp, p: p[0] * xp.exp(-(((t - p[1]) / p[2]) ** 2)) + p[3]
    y, start = peak(np, [2, 0.6, 0.1, 1]), np.array([1, 5, 0.1, 0])
    loss = lambda p: jnp.mean((peak(jnp, p) - y) ** 2)
    assert not minimize(loss, start, learning_rate=0.3, epochs=300).converged
    result = minimize(loss, start)
    assert result.status == Status.STALLED and "flat in params[" in result.message


@pytest.mark.slow
@pytest.mark.parametrize("wide", [False, True])
def test_a_time_constant_that_runs_away_is_named(wide):
    t = np.linspace(1, 20, 20)
    loss = lambda p: jnp.mean((p["size"] * jnp.exp(-t / p["tau"]) + p["base"] - (7 - 0.2 * t)) ** 2)
    with jax.enable_x64(wide):
        result = minimize(loss, {"size": 10.0, "tau": 10.0, "base": 0.0})
    assert not result.converged
    assert "running away" in result.message and "params['" in result.message


def test_redundant_factors_still_converge(x64):
    for start in ([1.0, 1.0], [1e-3, 1e-3], [0.1, 40.0]):
        result = minimize(lambda p: (p[0] * p[1] - 6) ** 2 + 1, np.array(start))
        assert result.converged and abs(result.params.prod() - 6) < 1e-7


@pytest.mark.parametrize("wide", [False, True])
def test_a_loss_that_rounding_drowns_is_not_confirmed(wide):
    """The large terms cancel, and leave float32 an error of about a thousandth."""
    loss = lambda p: q(p) + 1 + jnp.sum((p + 150) ** 2 - p * (p + 300) - 22500)
    with jax.enable_x64(wide):
        result = minimize(loss, np.array([0.3, 1.7]))
    assert result.converged if wide else (not result.converged or q(result.params) < 1e-6)


def test_a_wrong_gradient_behind_softmax_is_named():
    loss = lambda x: jax.nn.logsumexp(jnp.stack([x, -x])) + jnp.sum(x**2)
    grad = lambda x: jax.grad(loss)(x - np.array([0, 0.3, 0]))
    result = minimize(loss, np.ones(3), grad=grad)
    assert result.status == Status.STALLED and "disagrees with autodiff" in result.message
    assert not minimize(loss, np.ones(3), grad=grad, learning_rate=0.1, epochs=500).converged


def test_a_blow_up_that_stays_finite_is_divergence():
    result = minimize(squared, START, DATA, batch_size=25, learning_rate=4.0, epochs=3)
    assert result.status == Status.DIVERGED
    assert result.loss <= squared(START, *DATA).mean() * 1.0001


def test_leaving_the_domain_ends_a_run_whose_gradient_stays_finite():
    loss = lambda w, y: jnp.log(w) / 1000 + y * w
    result = minimize(loss, 1.0, np.ones(8), batch_size=2, learning_rate=0.3, epochs=500)
    assert result.status == Status.DIVERGED and result.epochs <= 2 and np.isfinite(result.loss)


def test_a_stable_run_is_not_divergence_whatever_its_first_loss():
    x = np.linspace(0, 1, 40) ** 8
    options = {"batch_size": 1, "shuffle": False, "learning_rate": 0.01, "epochs": 9}
    tiny_first = minimize(lambda w, x: (w * x - x) ** 2, 0.0, x + 1e-15, **options)
    annealed = lambda w, x, y, step: squared(w, x, y + 5) * jnp.minimum(1, 1e-9 * 1.1**step)
    options = {"batch_size": 10, "learning_rate": 0.05, "epochs": 80, "extras": Extras(step=True)}
    assert tiny_first.status == minimize(annealed, START, DATA, **options).status == Status.BUDGET


@pytest.mark.slow
def test_a_sweep_prefers_any_run_to_a_stalled_one():
    loss = lambda x: jnp.where(x > 0, (x - 3) ** 2 + 1, jnp.maximum(x + 1, 0))
    runs = jaxgd.sweep(loss, None, starts=[-4.0, 5.0])
    assert list(runs.status) == [Status.STALLED, Status.CONVERGED] and runs.loss[0] < runs.loss[1]
    assert runs.best_index == 1


@pytest.mark.slow
def test_no_remedy_is_in_force_already_or_would_be_refused():
    misleading = lambda x: q(x) + 5 * (x - jax.lax.stop_gradient(x)).sum()
    assert "float64" in minimize(misleading, np.array([0.0, 1.0])).message
    with jax.enable_x64(True):
        assert "64" not in minimize(misleading, np.array([0.0, 1.0])).message.split("steps")[1]
    ball = Constraints(project=lambda x: optax.projections.projection_l2_ball(x, 1e15))
    for rate in (1e-6, 5.0):
        assert "jaxgd chooses" in minimize(q, 0.0, learning_rate=rate).message
        assert "jaxgd chooses" in minimize(q, 0.0, learning_rate=rate, constraints=ball).message
    assert minimize(q, 0.0, constraints=ball).converged
    free = Constraints(prox=lambda x, rate: x, penalty=lambda x: 0.0)
    noisy = {"data": np.ones(4), "batch_size": 2, "constraints": free}
    diverged = minimize(lambda x, y: q(x * y), 0.0, learning_rate=5.0, **noisy)
    assert diverged.status == Status.DIVERGED and "jaxgd chooses" not in diverged.message

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import lsq_linear
from sklearn.linear_model import Lasso

import jaxgd
from jaxgd import Constraints, Extras, minimize
from tests.common import DATA, ROOT, fit, q, regression, squared, squared_gradient

METHODS = [{}, {"learning_rate": 0.1}, {"optimizer": optax.adam(0.05)}]


@pytest.mark.parametrize("frozen", [{"b": True}, ["b"], {"a": False, "b": [True]}])
def test_frozen_leaves_are_untouched_even_by_weight_decay(frozen):
    params = {"a": 0.0, "b": [np.array([0.1, 0.2])]}
    loss = lambda p: q(p["a"] + p["b"][0])
    result = minimize(
        loss, params, optimizer=optax.adamw(0.1), epochs=9, constraints=Constraints(frozen=frozen)
    )
    assert_array_equal(result.params["b"][0], params["b"][0], strict=True)
    assert not np.shares_memory(result.params["b"][0], params["b"][0]) and result.params["a"] > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("method", [*METHODS, {"optimizer": optax.lbfgs()}])
def test_convergence_at_a_bound(method):
    result = minimize(q, 0.0, constraints=Constraints(upper=1), **method)
    assert result.converged and result.params == 1


@pytest.mark.parametrize("features", [8, 300])
def test_the_automatic_method_keeps_to_bounds(x64, features):
    x, y = regression(600, features)
    x, lower, upper = x + x[:, :1], np.full(features, 2.5), 0.7 * features
    result = minimize(
        squared, np.zeros(features), (x, y), constraints=Constraints(lower=lower, upper=upper)
    )
    assert result.converged
    assert_allclose(result.params, lsq_linear(x, y, (lower, upper), "bvls").x, rtol=1e-6)


@pytest.mark.parametrize("method", [{}, {"learning_rate": 0.02}])
def test_bounds_with_mini_batches(method):
    result = fit(batch_size=5, epochs=300, constraints=Constraints(upper=2.0), **method)
    assert result.params.max() <= 2
    assert_allclose(result.params, lsq_linear(*DATA, (-np.inf, 2)).x, atol=0.08)


soft_threshold = Constraints(
    prox=lambda w, rate: jnp.sign(w) * jnp.maximum(jnp.abs(w) - 2.5 * rate, 0),
    penalty=lambda w: 2.5 * jnp.abs(w).sum(),
)


@pytest.mark.parametrize(
    ("constraints", "method"),
    [*((Constraints(l1=2.5), m) for m in METHODS), *((soft_threshold, m) for m in METHODS[:2])],
)
def test_the_lasso_has_exact_zeros(constraints, method):
    x, y = regression(200, 6)
    expected = Lasso(2.5, fit_intercept=False, tol=1e-12).fit(x, y).coef_
    result = minimize(squared, -np.ones(6), (x, y), constraints=constraints, **method)
    assert result.converged and (expected == 0).any()
    assert_array_equal(result.params == 0, expected == 0)
    assert_allclose(result.params, expected, atol=2e-3)
    assert_allclose(
        result.loss, squared(expected, x, y).mean() + 2.5 * abs(expected).sum(), rtol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("project", "expected"),
    [
        (optax.projections.projection_l2_ball, np.array([0.6, 0.8, 0])),
        (optax.projections.projection_simplex, [0, 1, 0]),
    ],
)
def test_projections(project, expected):
    loss = lambda w: jnp.sum((w - np.array([6, 8, 0])) ** 2)
    run = lambda rate: minimize(
        loss,
        np.array([0.5, 0, 0.5]),
        learning_rate=rate,
        epochs=2000,
        constraints=Constraints(project=project),
    )
    assert run(0.01).converged and not run(0.0).converged
    assert_allclose(run(0.01).params, expected, atol=1e-3)


def test_positive_parameters_also_with_a_hand_derived_gradient():
    loss, grad = lambda s: jnp.log(s) + 1e-4 / s, lambda s: 1 / s - 1e-4 / s**2
    for options in ({}, {"grad": grad, "learning_rate": 0.5}):
        result = minimize(loss, 5.0, constraints=Constraints(positive=True), path=True, **options)
        assert result.converged
        assert_allclose([result.params, result.history.params[0]], [1e-4, 5], rtol=2e-3)


keep = lambda w: w
REFUSED = {  # the rows of the table in docs/combinations.md
    "`ema` with jaxgd's own full-batch methods": lambda: fit(extras=Extras(ema=0.9)),
    "`ema` with `l1` or `prox`": lambda: fit(
        extras=Extras(ema=0.9), constraints=soft_threshold, learning_rate=0.1
    ),
    "`grad` with `weights`": lambda: fit(grad=squared_gradient, extras=Extras(weights=np.ones(50))),
    "`weights` with a loss that returns a scalar": lambda: fit(
        lambda *a: squared(*a).mean(), extras=Extras(weights=np.ones(50))
    ),
    "`weights` with a loader": lambda: fit(data=iter([DATA]), extras=Extras(weights=np.ones(50))),
    "`state` with `per_example` or `chunk_size`": lambda: fit(extras=Extras(state=0.0)),
    "`equality` or `inequality` with a rate, an optimizer or a stochastic loss": lambda: fit(
        constraints=Constraints(equality=keep), learning_rate=0.1
    ),
    "`simplex`, `project` or `prox` with a method named by a string": lambda: fit(
        constraints=Constraints(simplex=True), optimizer="newton"
    ),
    "`l1` with `simplex`, `equality` or `inequality`": lambda: fit(
        constraints=Constraints(l1=1.0, inequality=keep)
    ),
    "`prox` with an optimizer, or with mini-batches and no rate": lambda: fit(
        constraints=soft_threshold, optimizer=optax.adam(0.1)
    ),
    "`project` or `prox` with any other constraint but `frozen`": lambda: fit(
        constraints=Constraints(project=keep, lower=0), learning_rate=0.1
    ),
    "`positive` with bounds or `l1` on one leaf": lambda: minimize(
        q, 1.0, constraints=Constraints(positive=True, upper=2)
    ),
    "Bounds or `l1` with complex parameters": lambda: minimize(
        jnp.abs, 1j, constraints=Constraints(lower=0)
    ),
    "`callbacks`, `checkpoint` or streamed data inside `jit`, `vmap`, `grad` or `sweep`": lambda: (
        jax.jit(lambda: fit(callbacks=[print]))()
    ),
    "`resume` with `sweep`": lambda: jaxgd.sweep(q, 0.0, seed=[1], resume=0),
    "`jax.grad` of a fit with `project` or `prox`": lambda: jax.grad(
        lambda a: (
            minimize(
                lambda x: q(x - a), 0.0, learning_rate=0.1, constraints=Constraints(project=keep)
            ).params
        )
    )(1.0),
}


@pytest.mark.parametrize("combination", REFUSED)
def test_an_unworkable_combination_is_refused(combination):
    with pytest.raises(
        (ValueError, NotImplementedError),
        match=r"weights|state|pro[jx]|positive|complex|callbacks|resume|equality|^ema",
    ):
        REFUSED[combination]()


def test_the_manual_lists_exactly_those():
    table = (ROOT / "docs/combinations.md").read_text()
    assert [line.split(" | ")[0][2:] for line in table.splitlines() if line.startswith("| ")][
        1:
    ] == list(REFUSED)

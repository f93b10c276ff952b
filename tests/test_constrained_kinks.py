"""Kinked losses under constraints that tie parameters together."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import linprog

from jaxgd import Constraints, ConvergenceWarning, minimize

RNG = np.random.default_rng(3)
X = RNG.normal(size=(120, 6))
Y = X[:, :3] @ [0.5, 0.3, 0.2] + 0.3 * RNG.normal(size=120)
FIT, TOTAL = np.c_[X, np.eye(120), -np.eye(120)], [np.r_[np.ones(6), np.zeros(240)]]
FREE = [(None, None)] * 6 + [(0, None)] * 240
ON_SIMPLEX = {"A_eq": np.r_[FIT, TOTAL], "b_eq": np.r_[Y, 1]}
PROGRAMMES = {
    "simplex": (Constraints(simplex=True), ON_SIMPLEX),
    "project": (Constraints(project=optax.projections.projection_simplex), ON_SIMPLEX),
    "equality": (Constraints(equality=lambda w: w.sum() - 1), ON_SIMPLEX | {"bounds": FREE}),
    "inequality": (
        Constraints(inequality=lambda w: 0.5 - w.sum()),
        {"A_eq": FIT, "b_eq": Y, "A_ub": TOTAL, "b_ub": [0.5], "bounds": FREE},
    ),
}
SPHERE = Constraints(equality=lambda w: w @ w - 1)


def absolute(w, x, y):
    return abs(x @ w - y)


@pytest.mark.slow
@pytest.mark.parametrize("float64", [False, True])
@pytest.mark.parametrize("name", PROGRAMMES)
def test_an_absolute_loss_reaches_the_linear_programmes(name, float64):
    constraints, programme = PROGRAMMES[name]
    best = linprog(np.r_[np.zeros(6), np.ones(240) / 120], **programme)
    with jax.enable_x64(float64):
        result = minimize(absolute, np.ones(6), (X, Y), constraints=constraints)
    assert result.converged and result.steps < 100
    assert float(result.loss) == pytest.approx(best.fun, rel=1e-10 if float64 else 1e-5)
    np.testing.assert_allclose(result.params, best.x[:6], atol=1e-4)


@pytest.mark.slow
def test_a_kink_that_is_a_maximum_along_a_curved_constraint_is_left(x64):
    result = minimize(lambda w: abs(w).max(), np.array([1.0, 0, 0]), constraints=SPHERE)
    assert result.converged
    np.testing.assert_allclose(abs(result.params), 3**-0.5, rtol=1e-8)
    result = minimize(lambda w: -abs(w).sum(), np.array([1.0, 0, 0]), constraints=SPHERE)
    assert result.converged and float(result.loss) == pytest.approx(-(3**0.5))


def test_constraints_that_cannot_be_met_are_still_named():
    constraints = Constraints(inequality=lambda w: [w[0] - 1, -w[0]])
    with pytest.warns(ConvergenceWarning, match=r"violates inequality\(params\)"):
        minimize(lambda w: jnp.abs(w).sum(), np.array([1.0, 2]), constraints=constraints)


@pytest.mark.slow
def test_under_jit(x64):
    constraints, programme = PROGRAMMES["simplex"]
    result = jax.jit(lambda w: minimize(absolute, w, (X, Y), constraints=constraints))(np.ones(6))
    least = linprog(np.r_[np.zeros(6), np.ones(240) / 120], **programme).fun
    assert result.converged and float(result.loss) == pytest.approx(least, rel=1e-10)

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import diagnostics
from tests.common import DATA, START, logistic, q, regression, rosenbrock, squared, squared_gradient


def test_the_gradient_check_names_the_wrong_leaf():
    loss, params = lambda p: q(p["a"]) + jnp.sin(p["b"]), {"a": np.ones(2), "b": 1.0}
    assert diagnostics.check_gradient(squared, squared_gradient, START, DATA)
    check = diagnostics.check_gradient(
        loss, lambda p: {"a": p["a"] - 3, "b": jnp.cos(p["b"])}, params
    )
    assert not check and check.wrong == ["params['a']"]
    assert_allclose(check.errors["params['a']"], 0.5)


@pytest.mark.parametrize("features", [3, 200])
def test_curvature_matches_the_eigenvalues(features):
    x, y = regression(500, features)
    least, *_, most = np.linalg.eigvalsh(x.T @ x / 500)
    found = diagnostics.curvature(squared, np.zeros(features), (x, y))
    assert found.kind == "minimum"
    assert_allclose(
        [found.smallest, found.condition_number, found.max_stable_rate],
        [least, most / least, 2 / most],
        rtol=1e-3,
    )


@pytest.mark.parametrize(
    ("bends", "kind"),
    [
        ([-1, -2], "maximum"),
        ([1e6, -1e-6], "saddle"),
        ([1, 0], "degenerate"),
        ([1e6, 1e-6], "minimum"),
    ],
)
def test_the_kind_of_point(bends, kind):
    assert diagnostics.curvature(lambda x: x**2 @ np.float32(bends), np.zeros(2)).kind == kind


@pytest.mark.parametrize("scale", [1, 1e4])
def test_the_suggested_rate_is_fast_and_stable(scale):
    x, y = DATA[0] * [scale, 0.1 * scale, scale], DATA[1]
    test = diagnostics.learning_rate_test(squared, START, (x, y))
    assert 0.3 < test.suggestion * np.linalg.eigvalsh(x.T @ x / 50)[-1] < 2
    assert np.isinf(test.losses[-1])


@pytest.mark.slow
def test_convexity():
    for convex in (squared, logistic, lambda w, x, y: x @ w):
        found = diagnostics.check_convexity(convex, START, DATA)
        assert found.violation is None and "not a proof" in found.message
    a, b = diagnostics.check_convexity(rosenbrock, np.zeros(2)).violation
    assert rosenbrock((a + b) / 2) > (rosenbrock(a) + rosenbrock(b)) / 2

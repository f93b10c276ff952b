import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

from jaxgd import losses

rng = np.random.default_rng(0)
Z, P, Q = rng.normal(size=(6, 3)), *rng.dirichlet(np.ones(3), (2, 6))
LABELS = np.array([0, 2, 1, 1, 0, 2])


def test_values_match_their_formulas():
    z, y, sigmoid = Z[:, 0], P[:, 0], special.expit(Z[:, 0])
    log_softmax = special.log_softmax(Z, axis=1)
    for column in (y, y[:, None], y.tolist()):
        assert_allclose(losses.mean_squared_error(z, column), np.mean((z - y) ** 2), rtol=1e-5)
        assert_allclose(
            losses.half_mean_squared_error(z[:, None], column), np.mean((z - y) ** 2) / 2, rtol=1e-5
        )
        expected = -np.mean(y * np.log(sigmoid) + (1 - y) * np.log(1 - sigmoid))
        assert_allclose(losses.binary_cross_entropy(z, column), expected, rtol=1e-5)
    for labels in (LABELS, LABELS[:, None], np.eye(3)[LABELS], 1.0 * LABELS):
        expected = -log_softmax[range(6), LABELS].mean()
        assert_allclose(losses.categorical_cross_entropy(Z, labels), expected, rtol=1e-5)
    assert_allclose(losses.kl_divergence(P, Q), special.rel_entr(P, Q).sum(1).mean(), rtol=1e-5)
    assert_allclose(losses.kl_divergence([0, 1], [0.5, 0.5]), np.log(2), rtol=1e-6)


@given(st.floats(-1e30, 1e30) | st.sampled_from([np.inf, -np.inf]), st.integers(0, 1))
def test_extreme_logits_stay_finite(logit, label):
    logits = np.float32([logit, 0])
    for loss, labels in (
        (losses.binary_cross_entropy, [label, 1]),
        (losses.categorical_cross_entropy, label),
    ):
        value, gradient = jax.value_and_grad(loss)(logits, np.array(labels))
        assert 0 <= value < np.inf and np.isfinite(gradient).all()


def test_zero_probabilities_stay_finite():
    both = jax.value_and_grad(losses.kl_divergence, (0, 1))(
        np.float32([0, 1, 0]), np.float32([0, 0, 1])
    )
    assert all(np.isfinite(part).all() for part in jax.tree.leaves(both))


def test_mismatches_are_not_broadcast():
    with pytest.raises(ValueError, match=r"\(6, 3\).*\(3,\)"):
        losses.mean_squared_error(Z, Z[0])
    assert np.isnan(losses.categorical_cross_entropy(Z, LABELS + 1))

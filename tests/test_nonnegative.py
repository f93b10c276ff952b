import jax
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

from jaxgd._objective.nonnegative import nonnegative_least_squares


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 1000))
def test_it_leaves_the_residual_that_scipy_does(rows, columns, seed):
    rng = np.random.default_rng(seed)
    matrix, target = rng.normal(size=(rows, columns)), rng.normal(size=rows)
    x = nonnegative_least_squares(matrix, target)
    least = scipy.optimize.nnls(matrix, target)[1]
    assert (x >= 0).all()
    assert np.linalg.norm(matrix @ x - target) == pytest.approx(least, abs=1e-10)


def test_it_is_the_same_compiled(x64):
    rng = np.random.default_rng(0)
    matrix, target = rng.normal(size=(9, 6)), rng.normal(size=9)
    found = jax.jit(nonnegative_least_squares)(matrix, target)
    np.testing.assert_allclose(found, scipy.optimize.nnls(matrix, target)[0], atol=1e-12)

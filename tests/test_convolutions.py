"""Convolutions are reordered for the CPU's fast kernel, and keep their values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd._staging import primitives
from jaxgd._staging.cpu_rewrites import rewritten_for_cpu

CASES = {
    "channels first": ((2, 7, 6), (4, 2, 3, 2), {"window_strides": (2, 1)}),
    "grouped": ((4, 9), (6, 2, 3), {"window_strides": (1,), "feature_group_count": 2}),
    "dilated": (
        (5, 6, 2),
        (2, 3, 2, 4),
        {
            "window_strides": (1, 1),
            "rhs_dilation": (2, 1),
            "dimension_numbers": ("NHWC", "HWIO", "NCWH"),
        },
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_step_follows_the_gradient_that_jax_gives(name, by_row):
    image, kernel, options = CASES[name]
    rng = np.random.default_rng(0)
    x, start = (
        rng.normal(size=(8, *image)),
        {"k": rng.normal(size=kernel), "s": rng.normal(size=image)},
    )

    @jax.jit
    def loss(p, x):
        y = jax.lax.conv_general_dilated(x * p["s"], p["k"], padding="SAME", **options)
        return (jnp.sin(y) * jnp.arange(y[0].size).reshape(y.shape[1:])).mean()

    given = jaxgd.per_example(lambda p, x: loss(p, x[None])) if by_row else loss
    result = jaxgd.minimize(
        given, start, x, learning_rate=1.0, batch_size=4, shuffle=False, max_steps=1
    )
    for key, slope in jax.grad(loss)(start, x[:4]).items():
        assert_allclose(result.params[key], start[key] - slope, rtol=1e-4, atol=1e-4)

    reordered = jax.make_jaxpr(lambda: rewritten_for_cpu(lambda: jax.grad(loss)(start, x)))()
    found = filter(primitives.is_convolution, primitives.equations(reordered.jaxpr))
    assert {eqn.params["dimension_numbers"].out_spec[:2] for eqn in found} == {(0, x.ndim - 1)}

"""The NumPy evaluation of many runs, against `jax.vmap` and LAPACK."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxgd._staging import blocks
from jaxgd._staging.interpreter import Interpreted
from jaxgd._staging.jacobi import eigh_of_runs
from jaxgd._staging.per_run import PerRun

RUNS = 37


def arithmetic(x, m, n):
    clipped = jnp.clip(x, -0.5, 0.5) ** 3 + jnp.sign(x) * jnp.floor(x) - jnp.fmax(x, 0) ** 1.5
    return clipped, jnp.isfinite(1 / jnp.floor(x)), jnp.linalg.norm(x), x.argmax(), m.min(0)


def integers(x, m, n):
    bits = n.astype(jnp.uint32) * np.uint32(0x9E3779B9)
    halves = jax.lax.div(n, 3), n // 3, jax.lax.rem(n, 3), n % 3, n >> 1, bits >> 7, n << 2
    return *halves, jax.lax.clz(n), jnp.bitwise_count(n), ~n ^ 5


def shapes(x, m, n):
    joined = jnp.concat([x, jnp.ones(2), m.ravel()]), jnp.stack([x, jnp.zeros(3)], 1)
    cut = m.T[::-1, 1:], m.diagonal(), *jnp.split(x, [1]), jnp.broadcast_to(x[0], (2, 4)).sum(1)
    return *joined, *cut, jnp.arange(3)[:, None] * x


def rows(x, m, n):
    changed = jax.lax.dynamic_update_index_in_dim(m, x, abs(n), 0)
    fixed = jax.lax.dynamic_update_index_in_dim(jnp.zeros((4, 3)), x, 2, 0)
    return jax.lax.dynamic_index_in_dim(m, n), changed, fixed, x[abs(n) % 3]


def products(x, m, n):
    large = jnp.outer(m.ravel(), jnp.concat([x] * 4))
    return x @ x, m @ x, x @ m, m @ m.T, jnp.ones(3) @ m, large.T @ large, large @ large.T


def control_flow(x, m, n):
    def body(carry):
        count, x = carry
        return count + 1, jax.lax.cond(x.sum() > 0, lambda: x - m[0] ** 2, lambda: x / 2 + 1)

    three_ways = jax.lax.switch(n, [lambda: x, lambda: jnp.ones(3), lambda: m[1]])
    return jax.lax.while_loop(lambda carry: carry[0] < n, body, (0, x)), three_ways


def without_a_rule(x, m, n):
    return jnp.sort(x), jnp.cumsum(jnp.tanh(m), 1), x.at[abs(n) % 3].add(1)


@pytest.mark.parametrize(
    "function", [arithmetic, integers, shapes, rows, products, control_flow, without_a_rule]
)
def test_it_agrees_with_vmap(function):
    rng = np.random.default_rng(0)
    x, m = rng.normal(size=(RUNS, 3)).astype("f"), rng.normal(size=(RUNS, 3, 3)).astype("f")
    n = rng.integers(-7, 8, RUNS, np.int32)
    expected = jax.jit(jax.vmap(function))(x, m, n)
    interpreted = Interpreted(function, frozenset(), PerRun(x), PerRun(jnp.asarray(m)), PerRun(n))
    for runs in (np.arange(RUNS), np.array([5]), np.array([9, 2])):
        for found, wanted in zip(*map(jax.tree.leaves, (interpreted(runs), expected)), strict=True):
            assert found.dtype == wanted.dtype and found.shape[1:] == wanted.shape[1:]
            wanted = np.asarray(wanted)[runs]
            assert_allclose(np.broadcast_to(found, wanted.shape), wanted, rtol=1e-4, atol=1e-5)


def test_a_compiled_call_is_made_only_for_the_runs_that_reach_it(monkeypatch):
    counts, call = [], blocks.InBlocks.__call__
    counting = lambda self, x: counts.append(x.shape[-1]) or call(self, x)
    monkeypatch.setattr(blocks.InBlocks, "__call__", counting)

    @jax.jit
    def halved(x):
        return x / 2

    shrink = lambda x: jax.lax.while_loop(lambda x: x > 1, halved, x)
    starts = np.array([0.5] * 50_000 + [1.5] * 70_000 + [7.0], "f")  # more than one call holds
    found = Interpreted(shrink, frozenset(["halved"]), PerRun(starts))(np.arange(len(starts)))
    assert counts == [70_001, 1, 1]
    assert_allclose(found, [0.5] * 50_000 + [0.75] * 70_000 + [0.875])


@seed(0)
@settings(max_examples=25, deadline=None, database=None)
@given(st.integers(1, 6), st.sampled_from("fd"), st.integers(-30, 30), st.integers(0, 99))
def test_jacobi_rotations_decompose_any_symmetric_matrix(size, dtype, decades, salt):
    rng, eps = np.random.default_rng(salt), np.finfo(dtype).eps
    halves = rng.normal(size=(700, size, size)) * (rng.random((700, size, size)) < 0.6)
    unit = (halves + halves.transpose(0, 2, 1)).astype(dtype)
    unit[0], unit[1] = 0, np.eye(size)
    matrices = (unit * 10.0**decades).astype(dtype)
    matrices[-1, -1, 0] = np.nan
    vectors, values = eigh_of_runs(matrices.transpose(1, 2, 0))
    assert np.isnan(values[:, -1]).all() and values.dtype == vectors.dtype == dtype
    vectors, values = vectors.transpose(2, 0, 1)[:-1], values.T[:-1] / 10.0**decades
    assert_allclose(values, np.linalg.eigvalsh(unit[:-1].astype(float)), atol=64 * eps)
    assert_allclose(vectors * values[:, None] @ vectors.mT, unit[:-1], atol=64 * eps)
    assert abs(vectors @ vectors.mT - np.eye(size)).max() < 32 * eps

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.stats import chisquare

import jaxgd
from jaxgd._data.shuffle import shuffled
from jaxgd._staging import gathering

shuffle = jax.jit(shuffled, static_argnums=3)


def permutations(rows, count, positions):
    one = lambda epoch: shuffled(jnp.uint32([0, 1]), epoch, positions, rows)
    return np.asarray(jax.jit(jax.vmap(one))(jnp.arange(count)))


@pytest.mark.slow
@given(st.integers(1, 300) | st.integers(1, 100_000), st.integers(0, 2**32 - 1))
@example(129, 0)
@example(4096, 0)
def test_every_size_gives_a_permutation(rows, seed):
    order = shuffle(np.uint32([0, seed]), np.int32(seed % 99), np.arange(rows), rows)
    np.testing.assert_array_equal(np.sort(order), np.arange(rows))


def test_the_largest_size_stays_in_range():
    rows = 2**31 - 1
    order = np.asarray(shuffle(np.uint32([0, 0]), np.int32(0), rows - 1 - np.arange(10**5), rows))
    assert order.min() >= 0 and len(set(order)) == 10**5
    assert chisquare(np.bincount(order >> 26)).pvalue > 1e-3


def test_every_order_of_five_rows_is_equally_likely():
    _, counts = np.unique(permutations(5, 24_000, jnp.arange(5)), axis=0, return_counts=True)
    assert len(counts) == 120 and chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("rows", [97, 129, 1000, 4099])
def test_places_and_neighbours_are_uniform(rows):
    first, second = permutations(rows, 200_000, jnp.arange(2)).T
    assert chisquare(np.bincount(first, minlength=rows)).pvalue > 1e-3
    assert chisquare(np.bincount((second - first) % rows, minlength=rows)[1:]).pvalue > 1e-3


def test_prefetched_rows_are_each_visited_once(monkeypatch):
    monkeypatch.setattr(gathering, "_PREFETCH_PAYS", True)
    x = np.random.default_rng(0).integers(0, 9, (110_003, 20)).astype(np.float32)
    assert gathering.is_prefetched(x)
    options = {"learning_rate": 1.0, "batch_size": 48, "epochs": 1}
    result = jaxgd.minimize(lambda w, x: -(x @ w).sum(), np.zeros(20), x, **options)
    np.testing.assert_array_equal(result.params, x.sum(0))

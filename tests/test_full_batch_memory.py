"""The untuned full-batch method, verdict included, holds few copies of the parameters."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import minimize
from jaxgd._data import plan
from tests.common import output_of, rosenbrock, start_python

# Of the 40 that are promised at ten million parameters, the compiler's own memory takes the rest.
MOST_COPIES = 35

MEASURE = """
import sys
from pathlib import Path
import jax.numpy as jnp, numpy as np, jaxgd
from jaxgd._data import plan

size, leaves = 2**18, int(sys.argv[1])
is_large = plan.saves_memory
plan.saves_memory = lambda parameters: is_large(parameters * 10**7 // size)
rng = np.random.default_rng(0)
data = jnp.array(rng.normal(size=size)), jnp.array(rng.uniform(1, 10, size))

def loss(params, target, weight):
    error = jnp.concatenate(params) - target
    return weight * error**2 + 0.1 * error**4 + 1

def resident(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

def copies():
    Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
    before = resident("VmRSS:")
    result = jaxgd.minimize(loss, np.split(np.ones(size, "f4"), leaves), data)
    peak = resident("VmHWM:")
    assert result.converged and abs(np.concatenate(result.params) - data[0]).max() < 1e-3
    return (peak - before) / (4 * size)

copies()  # compiles
print(min(copies(), copies()))  # XLA frees a program's memory from another thread, sometimes late
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("leaves", [1, 64])
def test_peak_memory(leaves):
    # The allocator then returns these vectors at once, as it does longer ones.
    process = start_python("-c", MEASURE, leaves, MALLOC_MMAP_THRESHOLD_="8192")
    assert 10 < float(output_of(process)) <= MOST_COPIES


def test_a_run_saved_with_more_pairs_goes_on_with_fewer(x64, monkeypatch, tmp_path):
    pytest.importorskip("orbax.checkpoint")
    run = lambda **budget: minimize(rosenbrock, np.full(300, 0.5), checkpoint=tmp_path, **budget)
    saved = run(max_steps=15)
    monkeypatch.setattr(plan, "saves_memory", lambda _: True)
    result = run()
    assert result.converged
    assert_allclose(result.history.loss[:15], saved.history.loss[:15])
    assert_allclose(result.params, 1, rtol=1e-6)

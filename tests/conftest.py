import signal

import jax
import numpy as np
import pytest
from hypothesis import settings

from benchmarks.problems.nist import REFERENCE
from jaxgd._data import devices

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--imitate-gpu", action="store_true", help="with the first of two CPU devices")


def pytest_configure(config):
    if config.getoption("--imitate-gpu"):
        jax.config.update("jax_num_cpu_devices", 2)
        gpu, host = jax.devices("cpu")
        devices.platform_of = lambda device: "gpu" if device == gpu else "cpu"
        devices.host = lambda: host


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and devices.default_platform() != "gpu":
        pytest.skip("needs a GPU, or --imitate-gpu")


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def ctrl_c():
    """SIGINT raises KeyboardInterrupt, even in a background job, which would ignore it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def reference():
    if not REFERENCE.is_dir():
        pytest.skip("the reference data is not in ../shared/data")
    return REFERENCE


@pytest.fixture
def tutorial(reference):
    def read(name):
        table = np.loadtxt(reference / "tutorial" / name, delimiter=",")
        return table[:, :-1], table[:, -1]

    return read


@pytest.fixture
def compiles():
    """The names of the programs that XLA has compiled during the test."""
    names = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True, scope="module")
def _bounded_memory_maps():
    yield
    jax.clear_caches()

import socket
import sys

import pytest

from tests.common import output_of, start_python

pytestmark = pytest.mark.slow
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("check", ["four_devices", "explicit_meshes"])
def test_several_devices(check):
    assert "passed" in output_of(start_python("-m", "tests.on_devices", check, JAX_PLATFORMS="cpu"))


@pytest.mark.parametrize("check", ["disk_on_four_devices", "memory_and_loaders_on_four_devices"])
def test_data_is_shared_among_devices(check, tmp_path):
    pytest.importorskip("h5py")
    process = start_python("-m", "tests.spread_data", check, tmp_path, JAX_PLATFORMS="cpu")
    assert "passed" in output_of(process)


@pytest.mark.parametrize(
    ("module", "check"),
    [
        ("on_devices", "one_of_two_processes"),
        ("spread_data", "streams_in_two_processes"),
        pytest.param("spread_data", "large_files_in_two_processes", marks=on_linux),
    ],
)
def test_two_processes(module, check, tmp_path):
    pytest.importorskip("h5py")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ("-m", f"tests.{module}", check, port)
    processes = [start_python(*command, number, tmp_path, JAX_PLATFORMS="cpu") for number in (0, 1)]
    try:
        assert all("passed" in output_of(process) for process in processes)
    finally:
        for process in processes:
            process.kill()

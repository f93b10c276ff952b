import socket

import pytest

from tests.common import output_of, start_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("check", ["four_devices", "explicit_meshes"])
def test_several_devices(check):
    assert "passed" in output_of(start_python("-m", "tests.on_devices", check, JAX_PLATFORMS="cpu"))


def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ("-m", "tests.on_devices", "one_of_two_processes", port)
    processes = [start_python(*command, number, tmp_path, JAX_PLATFORMS="cpu") for number in (0, 1)]
    try:
        assert all("passed" in output_of(process) for process in processes)
    finally:
        for process in processes:
            process.kill()

"""Peak memory, which only a fresh process can measure."""

import subprocess
import sys
from pathlib import Path


def in_fresh_process(module, *arguments):
    """Runs the module, and returns the integers that it prints."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return list(map(int, done.stdout.split()))


def peak():
    """The most bytes that this process has had resident."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

"""Trains on a file of five million rows in all three modes, is killed, and resumes.

python examples/from_disk.py [rows]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxgd

TRUTH = np.linspace(-1, 1, 20, dtype=np.float32)
MODES = {
    "batch": {"learning_rate": 0.5, "epochs": 15},
    "stochastic": {"batch_size": 1, "learning_rate": 1e-4, "epochs": 2},
    "mini-batch": {"batch_size": 256, "learning_rate": 0.01, "epochs": 5},
}


@jaxgd.per_example
def loss(w, x, y):
    return (x @ w - y) ** 2 / 2


def train(folder):
    data = tuple(np.load(Path(folder, name), mmap_mode="r") for name in ("x.npy", "y.npy"))
    results = {}
    for mode, options in MODES.items():
        checkpoint = jaxgd.Checkpoint(Path(folder, mode), seconds=0.5)
        results[mode] = jaxgd.minimize(loss, 0 * TRUTH, data, checkpoint=checkpoint, **options)
    return results


def main(rows=5_000_000):
    with tempfile.TemporaryDirectory() as folder:
        rng = np.random.default_rng(0)
        x = np.lib.format.open_memmap(Path(folder, "x.npy"), "w+", np.float32, (int(rows), 20))
        rng.standard_normal(out=x, dtype=np.float32)
        x.flush()
        np.save(Path(folder, "y.npy"), x @ TRUTH + rng.normal(0, 0.1, len(x)).astype(np.float32))

        with subprocess.Popen([sys.executable, __file__, "--train", folder]) as worker:
            while worker.poll() is None and not list(Path(folder).glob("stochastic/*[0-9]")):
                time.sleep(0.01)
            worker.kill()
        print(f"killed {jaxgd.load(Path(folder, 'stochastic')).steps:,} steps into the second mode")

        results = train(folder)  # the very same calls
    for mode, result in results.items():
        print(f"{mode:>10}: {result.steps:,} steps, error {abs(result.params - TRUTH).max():.1g}")
    return results


if __name__ == "__main__":
    train(sys.argv[2]) if "--train" in sys.argv else main(*sys.argv[1:])

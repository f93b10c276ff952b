"""Whole scripts, from `python script.py` to the answer, with no cache on disk.

Each script in `whole` makes its data, imports only what the chosen way needs, and prints losses.
"""

import compileall
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import jaxgd
from benchmarks.rivals import L_BFGS_B
from benchmarks.timing import OURS

FAR = 2.5  # a rival that is so many times slower is timed only once
# The work, the relative distance allowed between the answers, and the rivals.
SCRIPTS = {
    "likelihoods": (
        "Four likelihood fits with standard errors, 7,000 × 9",
        1e-5,
        {"statsmodels": "statsmodels", "scipy": "SciPy BFGS, jitted derivatives"},
    ),
    "gaussian_process": (
        "Gaussian process, 1,100 points",
        1e-7,
        {"scipy": L_BFGS_B, "sklearn": "scikit-learn"},
    ),
    "ode": (
        "Three rates of an ODE",
        1e-5,
        {"scipy": "SciPy odeint and least_squares", "optimistix": "Optimistix and diffrax"},
    ),
    # Each stops at its first step below a loss of 3e-6.
    "physics_informed": (
        "Physics-informed network, 921 parameters",
        0.05,
        {"scipy": L_BFGS_B, "bfgs": "SciPy BFGS, jitted gradient"},
    ),
    # Here and in the regression each way has its own shuffle.
    "recommender": (
        "Recommender, 3M ratings",
        0.01,
        {"jax": "row-wise JAX scan", "pytorch": "PyTorch, sparse"},
    ),
    "convolutional": (
        "Convolutional network, 1,000 steps",
        1e-3,
        {"jax": "a jitted optax step", "pytorch": "PyTorch"},
    ),
    "pixels": (
        "A curve for each of 65,536 pixels",
        1e-6,
        {
            "scipy": "a loop over SciPy's leastsq",
            "pool": "SciPy's leastsq, a process for each core",
        },
    ),
    "three_modes": (
        "Linear regression in three modes, 600k × 30",
        1e-3,
        {"jax": "JAX scans", "numpy": "NumPy by hand and scikit-learn"},
    ),
}


def run(script, way):
    """The seconds and the printed numbers."""
    command = [sys.executable, Path(__file__).parent / "whole" / f"{script}.py", way]
    no_cache = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    began = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, env=no_cache, check=True)
    return time.perf_counter() - began, np.array(done.stdout.split(), float)


def whole_scripts(scale):
    compileall.compile_dir(Path(jaxgd.__file__).parent, quiet=1)  # as installing it does
    for script, (work, rtol, rivals) in SCRIPTS.items():
        rounds = [{way: run(script, way) for way in (OURS, *rivals)}]
        close = [
            way for way, (seconds, _) in rounds[0].items() if seconds < FAR * rounds[0][OURS][0]
        ]
        rounds += [{way: run(script, way) for way in close} for _ in range(2 if scale == 1 else 0)]
        for way, name in rivals.items():
            pairs = [(one[OURS][0], one[way][0]) for one in rounds if way in one]
            distance = float(np.abs(rounds[0][way][1] / rounds[0][OURS][1] - 1).max())
            yield {
                "work": work,
                "rival": name,
                "jaxgd (s)": statistics.median(mine for mine, _ in pairs),
                "rival (s)": statistics.median(theirs for _, theirs in pairs),
                "ratio": statistics.median(theirs / mine for mine, theirs in pairs),
                "answers differ by": distance,
                "allowed": rtol,
                "note": None if distance <= rtol else "other answer",
            }

"""Runs the benchmarks, prints their tables, and writes them to a JSON file."""

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import os
import platform
from pathlib import Path

import jax

from benchmarks.report import markdown

SUITES = {
    "speed": [
        "mini_batches",
        "python_loops",
        "full_batches",
        "networks",
        "tiny_steps",
        "shapes",
        "sweeps",
    ],
    "tables": ["tables"],
    "memory": ["memory"],
    "whole_scripts": ["whole_scripts"],
    "first_calls": ["first_calls"],
    "latency": ["repeat_calls"],
    "answers": [
        "nist_peers",
        "other_problems",
        "verdicts",
        "untuned_mini_batches",
        "to_the_optimum",
        "estimators",
    ],
    "hard_fits": ["curve_fits", "least_squares_speed", "dear_hessians"],
    "quasi_newton": ["physics_informed", "large_functions", "dear_gradients", "small_functions"],
    "kinks": ["kinks"],
    "uncertainty": ["uncertainty"],
    "constrained": ["constrained"],
    "many_fits": ["many_fits"],
    "scripts": ["examples"],
    "scaling": ["from_disk", "from_a_loader", "sparse_features", "checkpoints", "growth"],
    "gpu": ["gpu_mini_batches", "gpu_networks", "gpu_full_batches", "gpu_fits"],
}


def machine():
    versions = {}
    for name in ("jax", "optax", "numpy", "scipy", "scikit-learn", "torch", "optimistix"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    info = Path("/proc/cpuinfo")
    models = (
        [line for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    return {
        "cpu": models[0].split(": ")[1] if models else platform.processor(),
        "cores": os.cpu_count(),
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        **versions,
    }


def main():
    module_of = {suite: module for module, suites in SUITES.items() for suite in suites}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"by default all for this machine: {', '.join(module_of)}"
    )
    parser.add_argument("--quick", action="store_true", help="a tenth of the size")
    parser.add_argument(
        "--json", type=Path, default=Path("benchmark.json"), help="suites already in it are kept"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(module_of):
        parser.error(f"unknown suites: {', '.join(unknown)}")

    results = {"machine": machine(), "quick": arguments.quick, "suites": {}}
    if arguments.json.exists():
        earlier = json.loads(arguments.json.read_text())
        if (earlier["machine"], earlier["quick"]) != (results["machine"], results["quick"]):
            parser.error(f"{arguments.json} is from another machine or size; name another file")
        results = earlier
    on_gpu = jax.default_backend() == "gpu"
    usual = [suite for suite, module in module_of.items() if (module == "gpu") == on_gpu]
    for suite in arguments.suites or usual:
        run = getattr(importlib.import_module(f"benchmarks.{module_of[suite]}"), suite)
        try:
            rows = list(run(10 if arguments.quick else 1))
        except (ModuleNotFoundError, FileNotFoundError) as error:
            rows = [{"note": f"skipped: {error}"}]
        print(f"\n## {suite}\n\n{markdown(rows)}", flush=True)
        results["suites"][suite] = rows
        arguments.json.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()

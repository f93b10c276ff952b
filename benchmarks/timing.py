"""Times whole calls of jaxgd and its rivals, interleaved."""

import gc
import statistics
import time

import numpy as np

OURS = "jaxgd"


def timed(call):
    """Seconds, and the loss that the call returns; reading it waits for the work to end."""
    gc.collect()
    began = time.perf_counter()
    loss = float(call())
    return time.perf_counter() - began, loss


def race(work, ours, rivals, targets=None, rounds=5, rtol=0.02):
    """One row for each rival. A rival may be a list of variants, of which the fastest counts."""
    calls, first, losses, skipped = {}, {}, {}, {}
    for name, variants in {OURS: ours, **rivals}.items():
        variants = variants if isinstance(variants, list) else [variants]
        try:
            firsts = [timed(call) for call in variants]
        except ModuleNotFoundError as error:
            skipped[name] = f"skipped: {error.name} is not installed"
            continue
        best = np.argmin([timed(call)[0] for call in variants]) if len(variants) > 1 else 0
        calls[name], (first[name], losses[name]) = variants[best], firsts[best]

    seconds = {name: [] for name in calls}
    for number in range(rounds):
        for name, call in calls.items():
            if number == 0 or seconds[name][0] < 2 or (number < 2 and seconds[name][0] < 8):
                seconds[name].append(timed(call)[0])

    for name in rivals:
        row = {"work": work, "rival": name}
        if name in skipped:
            yield row | {"note": skipped[name]}
            continue
        ratio = statistics.median(a / b for a, b in zip(seconds[name], seconds[OURS]))
        same = np.isclose(losses[name], losses[OURS], rtol=rtol, atol=1e-6)
        yield row | {
            "jaxgd (s)": statistics.median(seconds[OURS]),
            "rival (s)": statistics.median(seconds[name]),
            "ratio": ratio,
            "target": (targets or {}).get(name),
            "jaxgd first (s)": first[OURS],
            "rival first (s)": first[name],
            "note": None if same else f"other loss: {losses[name]:.4g} against {losses[OURS]:.4g}",
        }

"""The progress bar."""

import sys
import time
from typing import Any

import numpy as np

from jaxgd._result.history import latest_validation
from jaxgd._run.driver import Hook, Run

_DELAY_SECONDS = 1.0


def is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _notes(run: Run) -> dict[str, str]:
    sign = run.problem.settings.sign
    if not np.isfinite(loss := sign * float(run.state.trend.previous)):
        return {}
    validation = latest_validation(run.state.history, run.clock.epoch, sign)
    return {"loss": f"{loss:.6g}"} | {name: f"{value:.4g}" for name, value in validation.items()}


class Progress(Hook):
    def __init__(self, at_once: bool) -> None:
        self._due = time.perf_counter() + (0 if at_once else _DELAY_SECONDS)
        self._bar: Any = None

    def after_segment(self, run: Run) -> None:
        if time.perf_counter() < self._due:
            return
        step = run.clock.step
        if self._bar is None:
            from tqdm.auto import tqdm  # slow to import, and most runs end before they need it

            self._bar = tqdm(total=run.end, initial=step, unit="step", unit_scale=True)
        if notes := _notes(run):
            self._bar.set_postfix(notes, refresh=False)
        self._bar.update(step - self._bar.n)

    def __exit__(self, *error: Any) -> None:
        if self._bar is not None:
            self._bar.close()

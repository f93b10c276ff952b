"""The progress bar."""

import contextlib
import sys
import time
from typing import Any

import numpy as np

from jaxgd._run.driver import Hook, Run

_DELAY_SECONDS = 1.0


def is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class Bar(contextlib.AbstractContextManager["Bar"]):
    """It appears only after a second, unless it is wanted `at_once`."""

    def __init__(self, unit: str, at_once: bool) -> None:
        self._due = time.perf_counter() + (0 if at_once else _DELAY_SECONDS)
        self._unit = unit
        self._bar: Any = None

    @property
    def is_due(self) -> bool:
        return time.perf_counter() >= self._due

    def show(self, done: float, total: int, **notes: str) -> None:
        if not self.is_due:
            return
        if self._bar is None:
            from tqdm.auto import tqdm  # slow to import, and most runs end before they need it

            self._bar = tqdm(total=total, initial=done, unit=self._unit, unit_scale=True)
        if notes:
            self._bar.set_postfix(notes, refresh=False)
        self._bar.update(done - self._bar.n)

    def __exit__(self, *error: Any) -> None:
        if self._bar is not None:
            self._bar.close()


class Progress(Hook):
    def __init__(self, at_once: bool) -> None:
        self._bar = Bar("step", at_once)

    def after_segment(self, run: Run) -> None:
        if self._bar.is_due:
            loss = run.problem.settings.sign * float(run.state.trend.previous)
            notes = {"loss": f"{loss:.6g}"} if np.isfinite(loss) else {}
            self._bar.show(run.clock.step, run.end, **notes)

    def __exit__(self, *error: Any) -> None:
        self._bar.__exit__()

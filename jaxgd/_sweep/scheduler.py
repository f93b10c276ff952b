"""Hands groups of runs to a thread for each core, round after round, until all have ended.

The calling thread only waits, so it can always show progress and answer Ctrl-C.
"""

import concurrent.futures
import functools
import threading
from collections.abc import Callable, Sequence

import numpy as np

from jaxgd._data.placement import Placement
from jaxgd._objective.layout import Layout
from jaxgd._result.record import Record
from jaxgd._run.progress import Bar
from jaxgd._staging.threads import with_present_settings
from jaxgd._sweep.choice import choose_groups
from jaxgd._sweep.groups import Family, Groups, record_of
from jaxgd._sweep.pool import Pool

_POLL_SECONDS = 0.1


class Scheduler:
    def __init__(self, families: Sequence[Family], placement: Placement, most: int | None) -> None:
        """`most` is the user's limit on the runs in hand at once."""
        self._pool = Pool(sum(len(x.runs) for x in families), max(x.epochs for x in families))
        self._families = [choose_groups(x, self._pool, placement, most) for x in families]
        self._placement = placement
        self._stop, self._with_settings = threading.Event(), with_present_settings()
        self._tasks: list[concurrent.futures.Future[None]] = []

    def run(self, bar: Bar | None) -> None:
        def show() -> None:
            if bar is not None:
                bar.show(self._runs_done(), len(self._pool.step))

        for groups in self._families:
            runs, end = groups.family.runs, groups.family.end
            self._on_each(groups, groups.begin, groups.split(runs), show)
            while len(runs := runs[self._pool.is_unfinished(runs, end)]):
                some, share = groups.regroup(runs)
                work = functools.partial(groups.work, share_left=share, stop=self._stop)
                self._on_each(groups, work, some, show)

    def record(self, layout: Layout) -> Record:
        """Every run as it stands, however far it has got."""
        concurrent.futures.wait([task for task in self._tasks if not task.cancelled()])
        for groups in self._families:
            runs = groups.family.runs
            self._on_each(groups, groups.begin, groups.split(runs[~self._pool.has_begun[runs]]))
            self._on_each(groups, groups.finish, groups.split(runs))
        states = self._pool.states.stacked._replace(history=self._pool.history)
        outcomes = self._pool.outcomes.stacked
        params, model, loss = self._placement.for_user(outcomes[:3])
        return record_of(layout, states, outcomes._replace(params=params, model=model, loss=loss))

    def _on_each(
        self,
        groups: Groups,
        function: Callable[[np.ndarray], None],
        parts: list[np.ndarray],
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        threads = concurrent.futures.ThreadPoolExecutor(groups.threads, "jaxgd-sweep")
        self._tasks = []
        try:
            for part in parts:
                self._tasks.append(threads.submit(self._with_settings, function, part))
            pending = set(self._tasks)
            while pending:
                done, pending = concurrent.futures.wait(pending, _POLL_SECONDS)
                for task in done:
                    task.result()
                meanwhile()
        except BaseException:
            self._stop.set()
            raise
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _runs_done(self) -> float:
        """An unfinished run counts as the share of its budget that it has spent."""
        done = 0.0
        for groups in self._families:
            runs, end = groups.family.runs, groups.family.end
            going = runs[self._pool.is_unfinished(runs, end)]
            done += len(runs) - len(going) + self._pool.step[going].sum() / max(end, 1)
        return done

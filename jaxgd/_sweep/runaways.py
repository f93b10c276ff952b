"""Gives up on fits that are running away, where the user has set no budget.

A data set of pure noise often has no minimum: a parameter grows for ever while the loss all but
stands still. Such a fit would take the whole default budget, a thousand times what the others need.
So each run is looked at whenever its steps have doubled, and the last few get a budget set by the
others. Giving up claims nothing of the point: the status is `BUDGET`, and the run can be resumed.
"""

import numpy as np

from jaxgd._loop.state import State
from jaxgd._status import MOST_STEPS, RUNNING, Status
from jaxgd._sweep.pool import Pool

_FIRST_LOOK = 8  # steps; it takes three looks to give up
_GROWTH = 1.01  # of one parameter's size, over each of the last two doublings
# The last doubling's gain, times the rows, over the loss. For least squares that is the change in
# chi-squared, and one this small is a move of under a fifth of a standard error.
_NEGLIGIBLE_GAIN = 0.03
# Once all but a quarter of the runs have ended, the rest may take so many times their median, or
# so many steps if that is more. MINPACK allows 200 Jacobians.
STRAGGLERS, _TIMES_THE_MEDIAN, _STEPS_IN_ANY_CASE = 1 / 4, 8, 256
_IDLE_SHARE = 4  # a run whose gain is negligible gets that limit over this


class Runaways:
    def __init__(self, pool: Pool, rows: int, parameters: int) -> None:
        count, self._pool, self._rows = len(pool.step), pool, rows
        self._losses = np.full(count, np.inf)
        self._sizes = np.full((count, parameters), np.inf)
        self._grew = np.zeros((count, parameters), bool)
        self._is_lost = np.zeros(count, bool)
        self._most_steps = MOST_STEPS

    def between_rounds(self, runs: np.ndarray, unfinished: np.ndarray) -> None:
        """No thread is at work, so the limit does not depend on their timing."""
        if len(unfinished) <= STRAGGLERS * len(runs) and self._most_steps == MOST_STEPS:
            median = int(np.median(self._pool.step[runs]))
            self._most_steps = max(_STEPS_IN_ANY_CASE, _TIMES_THE_MEDIAN * median)

    def after_step(self, runs: np.ndarray) -> None:
        steps = self._pool.step[runs]
        if len(due := runs[(steps >= _FIRST_LOOK) & (steps & (steps - 1) == 0)]):
            self._look_at(due)
        self._is_lost[runs[steps >= self._most_steps]] = True
        self._end_lost(runs)

    def _look_at(self, runs: np.ndarray) -> None:
        states: State = self._pool.states.stacked
        sizes = np.hstack([abs(leaf[runs]).reshape(len(runs), -1) for leaf in states.params])
        loss, grew = states.trend.lowest[runs], sizes > _GROWTH * self._sizes[runs]
        # A constant added to the loss must not make every gain look small.
        scale = np.minimum(abs(loss), states.trend.first[runs] - loss)
        is_idle = (self._losses[runs] - loss) * self._rows <= _NEGLIGIBLE_GAIN * scale
        is_late = self._pool.step[runs] >= self._most_steps // _IDLE_SHARE
        self._is_lost[runs] = is_idle & ((grew & self._grew[runs]).any(1) | is_late)
        self._losses[runs], self._sizes[runs], self._grew[runs] = loss, sizes, grew

    def after_review(self, runs: np.ndarray) -> None:
        """A run that has failed one verdict gets no other before its next look."""
        runs = runs[self._pool.status[runs] == RUNNING]
        due = self._pool.states.stacked.trend.next_review
        next_look = 2 ** np.frexp(np.maximum(self._pool.step[runs], _FIRST_LOOK))[1]
        due[runs] = np.maximum(due[runs], next_look)
        self._end_lost(runs)

    def _end_lost(self, runs: np.ndarray) -> None:
        """One that awaits a verdict has that first."""
        lost = runs[self._is_lost[runs] & (self._pool.status[runs] == RUNNING)]
        self._pool.status[lost] = self._pool.states.stacked.status[lost] = Status.BUDGET

"""Everything about a run that changes. Cutting a run into segments cannot alter its numbers."""

from typing import NamedTuple, cast

import numpy as np

from jaxgd._backend import Array, Scalar, namespace
from jaxgd._trees import Leaves, Tree


class Origin(NamedTuple):
    """What the run began with. It outlives each call, and the loop never writes to it."""

    params: Leaves
    seed: Array
    batching: Array  # (rows, batch size): `clock.batch` means nothing under any other


class Clock(NamedTuple):
    step: Scalar
    epoch: Scalar
    batch: Scalar  # steps taken in this epoch


class Sums(NamedTuple):
    """Of (loss, aux) over the epoch so far, in two stages so that float32 suffices."""

    block: Tree
    epoch: Tree
    skipped: Scalar  # batches whose loss was not finite
    shortfall: Scalar  # rows by which the other batches fell short of the batch size


class Trend(NamedTuple):
    """What the epochs' losses have been doing. Counts are of consecutive epochs.

    Only the fields that a call reads are kept up, since each is a kernel to compile.
    """

    first: Scalar  # the first batch's
    previous: Scalar
    lowest: Scalar
    since_lowest: Scalar
    rising: Scalar
    level: Scalar
    last_move: Scalar  # the L1 length of the last epoch's last step
    next_review: Scalar  # the step before which no verdict is sought
    lowest_validation: Scalar  # the loss, or the score of a watched metric
    since_lowest_validation: Scalar


class Point(NamedTuple):
    params: Leaves
    model: Tree


class State(NamedTuple):
    params: Leaves
    model: Tree
    method: Tree
    clock: Clock
    status: Scalar
    sums: Sums
    trend: Trend
    best: Point  # by validation if there is any, and otherwise by the epoch's loss
    epoch_start: Leaves | None  # of the latest epoch, if the problem keeps it
    rule_memory: Tree
    recorded: Scalar  # epochs in the history
    history: dict[str, Tree]
    origin: Origin

    def without_origin(self) -> "State":
        """What a loop carries, and may overwrite."""
        return self._replace(origin=cast(Origin, None))

    def with_status(self, condition: Scalar, status: int) -> "State":
        xp = namespace(condition, self.status)
        return self._replace(status=xp.where(condition, np.int32(status), self.status))

    def with_trend(self, **changes: Scalar) -> "State":
        return self._replace(trend=self.trend._replace(**changes))

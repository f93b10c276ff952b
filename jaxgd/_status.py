"""How a run stands, and how it ended."""

import enum

MOST_STEPS = 2**31 - 1  # counts are int32

# A state's status while the run goes on. The negative ones pause the loop for a review.
RUNNING, MAYBE_CONVERGED, MAYBE_DIVERGED = 0, -1, -2


class Status(enum.IntEnum):
    """How a run ended."""

    CONVERGED = 1
    """The parameters are a minimum of the loss on all the data, within any constraints."""
    STOPPED = 2
    """A rule or callback of yours ended the run."""
    BUDGET = 3
    """The budget is spent. This is normal for mini-batch runs."""
    STALLED = 4
    """jaxgd's own method can go no further, yet cannot show that the point is a minimum."""
    DIVERGED = 5
    """The run blew up or is not finite. The result holds the best point from before."""

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)

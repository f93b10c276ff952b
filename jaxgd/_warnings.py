"""jaxgd's warning, and how to point any warning at the user's own line."""

import inspect
import os

_PACKAGE = os.path.dirname(__file__) + os.sep


class ConvergenceWarning(UserWarning):
    """A run diverged, stalled, or used up a budget that you did not set."""


def outside_level() -> int:
    """The `stacklevel` of the first caller outside jaxgd."""
    level, frame = 0, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    return level

"""Holds signals back while a run is in no state to be read or saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


@contextlib.contextmanager
def deferred(*numbers: int) -> Iterator[list[int]]:
    """Notes these signals in the list, and raises the last on leaving.

    A second Ctrl-C does not wait.
    """
    noted: list[int] = []
    handlers: dict[int, Any] = {}
    process = os.getpid()

    def note(number: int, frame: FrameType | None) -> None:
        if os.getpid() != process:  # a loader's forked worker, which would never answer
            signal.signal(number, handlers[number])
            signal.raise_signal(number)
            return
        if number == signal.SIGINT and number in noted:
            noted.clear()
            raise KeyboardInterrupt
        noted.append(number)

    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                handlers[number] = signal.signal(number, note)
    try:
        yield noted
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if noted:
            signal.raise_signal(noted[-1])

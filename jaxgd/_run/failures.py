"""Lets an exception leave a run as itself, carrying the run so far."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

from jaxgd._data.source import Source
from jaxgd._loop.problem import Problem
from jaxgd._result.messages import Notes
from jaxgd._result.record import Record
from jaxgd._result.result import Result
from jaxgd._run.driver import Hook, Run
from jaxgd._staging.analysis import profile
from jaxgd._staging.traced import Traced
from jaxgd._trees import nodes_where

_NOTE = "jaxgd: the run so far is this exception's .result (sys.last_value.result at a prompt)."


def can_fail(problem: Problem, sources: list[Source]) -> bool:
    """Whether a segment may raise after it has begun to compute."""
    traces = nodes_where(problem, lambda node: isinstance(node, Traced))
    return (
        any(source.is_streamed for source in sources)
        or any(profile(traced.program).has_callback for traced in traces)
        or bool(jax.config.jax_debug_nans or jax.config.jax_debug_infs)
    )


def check_reads(sources: list[Source]) -> None:
    """On several devices a program outlives a failed read, and what it returned is worthless."""
    for source in sources:
        if source.feed is not None:
            source.feed.check()


class CheckingReads(Hook):
    """Takes back a segment in which a read failed. It must come before the other hooks."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources

    def next_stop(self, run: Run) -> int:
        self._before = run.state
        return run.end

    def after_segment(self, run: Run) -> None:
        state, run.state = jax.block_until_ready(run.state), self._before
        check_reads(self._sources)
        run.state = self._before = state


@contextlib.contextmanager
def unwrapping(sources: list[Source]) -> Iterator[None]:
    """Raises a data source's own error, or Ctrl-C, in place of JAX's wrapping of it."""
    feeds = [source.feed for source in sources if source.feed is not None]
    try:
        yield
        check_reads(sources)
    except Exception as error:
        # Ctrl-C can land anywhere in a host callback, and JAX passes on only its traceback's text.
        if "\nKeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        for feed in feeds:
            if feed.error is not None:
                raise feed.error from None
        raise
    finally:
        for source in sources:
            source.stop_reading()


@contextlib.contextmanager
def carrying_result(run: Run, sources: list[Source], notes: Notes) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if run.is_intact:
            attach(error, Result(_LateRecord(run, sources), notes))
        raise


def attach(error: BaseException, result: Result) -> None:
    with contextlib.suppress(AttributeError):  # a frozen exception
        error.result = result  # type: ignore[attr-defined]
        error.add_note(_NOTE)


@dataclasses.dataclass
class _LateRecord:
    """Measures the loss only when asked, so that the exception is not kept waiting."""

    run: Run
    sources: list[Source]

    def __call__(self) -> Record:
        # What ended the run may well fail again.
        with contextlib.suppress(Exception), unwrapping(self.sources):
            return self.run.record()
        return self.run.unmeasured_record()

    def __reduce__(self) -> tuple[type[Record], tuple[object, ...]]:
        """A worker process sends its exceptions home by pickling them."""
        return Record, tuple(self())

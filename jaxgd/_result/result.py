"""What a run returns."""

import functools
import html
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._result.history import History, read_history
from jaxgd._result.messages import Ending, Notes, message
from jaxgd._result.record import Record
from jaxgd._status import Status
from jaxgd._trees import Tree, is_traced
from jaxgd._verdict.diagnosis import Diagnosis


@jax.tree_util.register_pytree_node_class
class Result:
    """The end of a run. It is a pytree, so it can leave `jit` and `vmap`."""

    def __init__(self, record: Record | Callable[[], Record], notes: Notes) -> None:
        self._source, self._notes = record, notes

    @functools.cached_property
    def _record(self) -> Record:
        # An interrupted run measures its loss only when asked, so that Ctrl-C answers at once.
        self._source = self._source if isinstance(self._source, Record) else self._source()
        return self._source

    def tree_flatten(self) -> tuple[tuple[Record], Notes]:
        return (self._record,), self._notes

    @classmethod
    def tree_unflatten(cls, notes: Notes, children: Any) -> "Result":
        return cls(children[0], notes)

    @functools.cached_property
    def params(self) -> Tree:
        """The parameters, in the structure that they were given in."""
        return self._record.layout.restore(self._record.outcome.params)

    @property
    def loss(self) -> Any:
        """The loss at `params` on all the data, with any penalty.

        With mini-batches it is the mean, weighted by rows, over batches of the training size in
        stored order, or over a loader's own batches. It is NaN if an exception ended the run and
        it cannot be measured.
        """
        loss = self._record.outcome.loss
        return loss if self._notes.sign > 0 else -loss

    @property
    def state(self) -> Tree:
        """The model state that goes with `params`, if the loss has one."""
        return self._record.outcome.model

    @property
    def steps(self) -> Any:
        """Steps taken, those of resumed runs included."""
        return _plain(self._record.clock.step, int)

    @property
    def epochs(self) -> Any:
        """Epochs completed."""
        return _plain(self._record.clock.epoch, int)

    @property
    def status(self) -> Any:
        """A [`Status`][jaxgd.Status]; for traced or several runs, an array that compares to one."""
        return _plain(self._record.outcome.status, Status)

    @property
    def converged(self) -> Any:
        """Whether the status is `CONVERGED`."""
        return self.status == Status.CONVERGED

    @functools.cached_property
    def history(self) -> History:
        """A [`History`][jaxgd.History] of the epochs."""
        record = self._record
        return read_history(
            record.history, record.recorded, record.layout, self._notes.sign, record.metrics
        )

    @property
    def message(self) -> str:
        """Why the run ended, and what to do about it."""
        record, status = self._record, self.status
        if is_traced(status):
            return "The run is being traced, so its outcome is not yet known."
        if not isinstance(status, Status):
            counts = zip(*np.unique(status, return_counts=True))
            return ", ".join(f"{count} {Status(code)}" for code, count in counts) + "."
        got_worse = (
            self._notes.exact and self.steps > 0 and record.outcome.loss > record.outcome.first_loss
        )
        diagnosis = Diagnosis(*(np.asarray(part).item() for part in record.diagnosis))
        names = [slot.name for slot in record.layout.trained]
        shapes = [leaf.shape for leaf in record.outcome.params]
        is_float64 = all(jnp.finfo(slot.dtype).bits == 64 for slot in record.layout.trained)
        return message(
            Ending(
                status,
                self.steps,
                bool(got_worse),
                diagnosis,
                names,
                shapes,
                is_float64,
                self._notes,
            )
        )

    def _summary(self) -> dict[str, str]:
        def brief(leaf: Any) -> Any:
            if not isinstance(leaf, jax.Array | np.ndarray):
                return leaf
            small = (
                leaf.size <= 8
                and leaf.ndim <= 1
                and not is_traced(leaf)
                and leaf.dtype.name[:3] != "key"
            )
            text = (
                np.array2string(np.asarray(leaf), precision=6, separator=", ")
                if small
                else f"{leaf.dtype}{list(leaf.shape)}"
            )
            return _Text(text)

        params = repr(jax.tree.map(brief, self.params))
        return {
            "status": str(self.status if isinstance(self.status, Status) else brief(self.status)),
            "loss": str(brief(self.loss)),
            "steps": str(brief(self.steps)),
            "params": params if len(params) <= 400 else params[:400] + " ...",
            "message": self.message,
        }

    def __repr__(self) -> str:
        lines = "".join(f"  {name}: {text}\n" for name, text in self._summary().items())
        return f"{type(self).__name__}(\n{lines})"

    def _repr_html_(self) -> str:
        row = '<tr><th>{}</th><td style="text-align:left">{}</td></tr>'
        rows = (row.format(name, html.escape(text)) for name, text in self._summary().items())
        return f"<table>{''.join(rows)}</table>"


class _Text(str):
    __repr__ = str.__str__


def _plain(array: Any, kind: Callable[[int], Any]) -> Any:
    if is_traced(array):
        return array
    return np.asarray(array) if array.ndim else kind(int(array))

"""What a sweep returns."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd._optional import require
from jaxgd._result.messages import Notes
from jaxgd._result.record import Record
from jaxgd._result.result import Result
from jaxgd._staging.settings import lenient
from jaxgd._status import Status


@jax.tree_util.register_pytree_node_class
class SweepResult(Result):
    """A [`Result`][jaxgd.Result] whose arrays have a leading run axis; `result[i]` is one run."""

    settings: dict[str, Any]
    """The value that each run had for each thing that was varied.

    Those of `"start"` and `"dataset"` are places in `starts` and `datasets`.
    """

    def __init__(
        self, record: Record | Callable[[], Record], notes: Notes, settings: dict[str, Any]
    ) -> None:
        super().__init__(record, notes)
        self.settings = settings

    def tree_flatten(self) -> Any:
        return (self._record, self.settings), self._notes

    @classmethod
    def tree_unflatten(cls, notes: Any, children: Any) -> "SweepResult":
        return cls(children[0], notes, children[1])

    def __len__(self) -> int:
        return len(self.loss)

    def __getitem__(self, runs: Any) -> Result:
        """One run; or for a slice, a mask or a list of places, a sweep of those runs."""
        is_one = not isinstance(runs, slice) and np.ndim(runs) == 0
        places = range(len(self))[runs] if is_one else np.arange(len(self))[runs]
        with lenient():
            record = jax.tree.map(lambda leaf: leaf[places], self._record)
        if is_one:
            return Result(record, self._notes)
        settings = {name: column[places] for name, column in self.settings.items()}
        return SweepResult(record, self._notes, settings)

    @property
    def best_index(self) -> int:
        """The run with the best validation loss if there is one, else the best loss."""
        scores = np.asarray(self._record.outcome.loss)
        if (validation := self.history.validation_loss) is not None:
            scores = np.fmin.reduce(self._notes.sign * validation, -1, initial=np.inf)
        failed = (self.status == Status.STALLED, self.status == Status.DIVERGED)
        return int(np.lexsort((scores, *failed))[0])

    @property
    def best(self) -> Result:
        """That run. Any other is preferred to one that stalled, and that to one that diverged."""
        return self[self.best_index]

    def to_frame(self) -> Any:
        """A pandas DataFrame of each run's settings, loss, steps and status."""
        outcomes = {
            "loss": np.asarray(self.loss),
            "steps": self.steps,
            "status": [Status(code).name for code in self.status],
        }
        return (
            require("pandas", "pandas", "pandas")
            .DataFrame(self.settings | outcomes)
            .rename_axis("run")
        )

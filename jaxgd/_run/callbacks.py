"""Runs the user's Python at exact step counts."""

from typing import Any

import numpy as np

from jaxgd import _checks as checks
from jaxgd._backend import Scalar
from jaxgd._loop.problem import Problem
from jaxgd._loop.state import State
from jaxgd._objective.params import to_trained
from jaxgd._options import Callback
from jaxgd._result.history import History, read_history
from jaxgd._run.continuing import Change, continued
from jaxgd._run.driver import Hook, Run
from jaxgd._run.replacing import DataReplacer, fitted
from jaxgd._status import RUNNING, Status
from jaxgd._trees import Tree, detached


class Snapshot:
    """A paused run, as a callback sees it. It is valid only during the call."""

    def __init__(self, run: Run, with_data: DataReplacer) -> None:
        self._run, self._with_data = run, with_data

    @property
    def step(self) -> int:
        """Steps taken."""
        return int(self._run.state.clock.step)

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return int(self._run.state.clock.epoch)

    @property
    def params(self) -> Tree:
        """The current parameters; with `ema`, their average."""
        return self._run.layout.restore(self._lent(self._run.problem.point(self._run.state).params))

    @property
    def state(self) -> Tree:
        """The model state."""
        return self._lent(self._run.state.model)

    @property
    def optimizer_state(self) -> Tree:
        """The optimizer's state."""
        return self._lent(self._run.problem.method.optimizer_state(self._run.state.method))

    def _lent(self, tree: Tree) -> Tree:
        """A copy, since the next segment overwrites the state."""
        placement = self._run.placement
        return placement.for_user(placement.copy(detached(tree)))

    @property
    def loss(self) -> float:
        """The loss at `params`, which takes a pass over the data; `history.loss[-1]` is free."""
        problem = self._run.problem
        return problem.settings.sign * float(problem.apply(_loss, self._run.state))

    @property
    def history(self) -> History:
        """The history so far."""
        run, sign = self._run, self._run.problem.settings.sign
        return read_history(
            run.state.history, run.state.recorded, run.layout, sign, run.recorded_metrics()
        )

    def record(self, **metrics: Any) -> None:
        """Add numbers to `history.metrics`."""
        for name, value in metrics.items():
            steps, values = self._run.metrics.setdefault(name, ([], []))
            value = np.array(value)
            if value.dtype.kind not in "biufc" or (values and value.shape != np.shape(values[0])):
                raise ValueError(
                    f"The metric {name!r} must be numbers of one shape, but is {value!r}."
                )
            steps.append(self.step)
            values.append(value)

    def stop(self) -> None:
        """End the run, with the status `STOPPED`."""
        if self._run.state.status == RUNNING:
            self._run.state = self._run.state._replace(status=np.int32(Status.STOPPED))

    def replace(
        self,
        *,
        params: Tree = None,
        data: Any = None,
        state: Tree = None,
        optimizer_state: Tree = None,
    ) -> None:
        """Go on with other values of the same shapes."""
        run, layout = self._run, self._run.layout
        new = run.state
        if params is not None:
            leaves = list(map(to_trained, layout.pick(params), layout.trained))
            new = new._replace(params=fitted("params", leaves, new.params))
        if state is not None:
            new = new._replace(model=fitted("state", state, new.model))
        if optimizer_state is not None:
            method = run.problem.method
            given = fitted("optimizer_state", optimizer_state, method.optimizer_state(new.method))
            new = new._replace(method=method.with_optimizer_state(new.method, given))
        if data is not None:
            run.problem = self._with_data(run, data)
        # A verdict on the old values says nothing about the new ones, but a stop stands.
        new = new._replace(
            status=np.int32(Status.STOPPED if new.status == Status.STOPPED else RUNNING)
        )
        change = Change(loss=True, data=data is not None, point=params is not None, ending=False)
        run.state = run.problem.apply(continued, run.placement.adopt(new), run.state, change)


def _loss(problem: Problem, state: State) -> Scalar:
    return problem.measure(state, problem.point(state))


def checked_callbacks(callbacks: Any) -> list[Callback]:
    checked = []
    for item in checks.as_list(callbacks):
        item = item if isinstance(item, Callback) else Callback(item)
        steps = checks.whole_number("A callback's steps", item.steps)
        epochs = checks.whole_number("A callback's epochs", item.epochs)
        if steps and epochs:
            raise ValueError("A callback runs every so many steps or epochs, but was given both.")
        function = checks.function("A callback", item.function)
        checked.append(Callback(function, steps=steps, epochs=None if steps else epochs or 1))
    return checked


class Calling(Hook):
    def __init__(self, callback: Callback, with_data: DataReplacer) -> None:
        self._callback, self._with_data, self._due = callback, with_data, 0

    def next_stop(self, run: Run) -> int:
        (step, epoch, batch), callback = map(int, run.clock), self._callback
        if callback.steps:
            self._due = step + callback.steps - step % callback.steps
        elif callback.epochs:
            epochs = callback.epochs - epoch % callback.epochs
            self._due = step - batch + epochs * run.problem.batching.steps
        return self._due

    def after_segment(self, run: Run) -> None:
        if int(run.state.clock.step) == self._due and run.state.status != Status.DIVERGED:
            self._callback.function(Snapshot(run, self._with_data))

"""What the methods that search for a lower point, on one flat vector, have in common."""

import abc
from typing import ClassVar, NamedTuple

import jax
import numpy as np

from jaxgd._backend import Array, Scalar, cond
from jaxgd._methods.contract import Method, Step, Traits
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._trees import Leaves, Tree, cast_like

MOST_FAILURES = 2  # one with what a search has learned, and one afresh


class Iterate(NamedTuple):
    x: Array
    value: Scalar
    gradient: Array


class Finish(NamedTuple):
    is_due: Scalar
    x: Array
    state: Tree  # from which it searches again, should the verdict fail


class MonotoneState(NamedTuple):
    search: Tree
    # The search ends by evaluating the point that it accepts, which spares the next step that.
    value: Scalar
    gradient: Array
    is_evaluated: Scalar


class Monotone(Method):
    traits: ClassVar[Traits] = Traits(is_monotone=True, steps_on_host=True)

    @abc.abstractmethod
    def begin(self, landscape: Landscape, x: Array) -> Tree:
        """The state of a search that knows nothing yet."""

    @abc.abstractmethod
    def search(self, state: Tree, landscape: Landscape, here: Iterate) -> tuple[Iterate, Tree]:
        """A lower point within the limits, or else `here`; and the search's next state."""

    def finish(self, state: Tree, landscape: Landscape, here: Iterate) -> Finish | None:
        """A step whose gain the loss could not show, and which is therefore taken untried."""
        return None

    def compile_ahead(self, landscape: Landscape) -> None:
        """Starts on any program of its own, so that it compiles while the gradient does."""

    def init(self, params: Leaves, loss: Loss) -> MonotoneState:
        landscape = Landscape(loss, Limits(), params)
        xp, x = landscape.xp, landscape.flatten(params)
        unevaluated = xp.zeros((), x.dtype), xp.zeros_like(x), xp.asarray(False)
        return MonotoneState(self.begin(landscape, x), *unevaluated)

    def reset(self, state: MonotoneState, moved_to: Leaves | None) -> MonotoneState:
        return state._replace(is_evaluated=state.is_evaluated & False)

    def step(self, state: MonotoneState, params: Leaves, loss: Loss, limits: Limits) -> Step:
        landscape, shapes = Landscape(loss, limits, params), loss.objective.outputs
        x = landscape.flatten(params)
        if landscape.xp is np and not state.is_evaluated:
            self.compile_ahead(landscape)
        evaluate = lambda: landscape.outputs_and_gradient(x)
        if jax.tree.leaves(shapes.aux):  # the search does not keep those
            outputs, gradient = evaluate()
        else:
            known = shapes._replace(value=state.value), state.gradient
            outputs, gradient = cond(state.is_evaluated, lambda: known, evaluate)
        here = Iterate(x, outputs.value, gradient)
        onwards = lambda: self.search(state.search, landscape, here)
        with landscape.full_precision():
            if (last := self.finish(state.search, landscape, here)) is None:
                is_last, (new, search) = np.False_, onwards()
            else:
                is_last, untried = last.is_due, lambda: (here._replace(x=last.x), last.state)
                new, search = cond(is_last, untried, onwards)
        return Step(
            landscape.unflatten(new.x),
            cast_like(MonotoneState(search, new.value, new.gradient, ~is_last), state),
            outputs._replace(value=outputs.value.astype(shapes.value.dtype)),
            landscape.unflatten(gradient),
            landscape.unflatten(new.x - x),
            is_last,
        )


class Retrying(Monotone):
    """Its search counts its `failures`: steps in a row that did not move."""

    def reset(self, state: MonotoneState, moved_to: Leaves | None) -> MonotoneState:
        search = state.search._replace(failures=0 * state.search.failures)
        return super().reset(state._replace(search=search), moved_to)

    def is_exhausted(self, state: MonotoneState) -> Scalar:
        return state.search.failures >= MOST_FAILURES

"""The front door."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

from jaxgd._api.call import Call
from jaxgd._api.execute import RunOptions, execute
from jaxgd._api.meshes import with_automatic_axes
from jaxgd._options import Callback, Checkpoint, Constraints, Extras, Validation
from jaxgd._result.result import Result
from jaxgd._trees import Tree
from jaxgd.stop import Rule, converged

_CONVERGED = converged()


def minimize(
    loss: Callable[..., Any],
    params: Tree,
    data: Any = None,
    *,
    batch_size: int | None = None,
    learning_rate: Any = None,
    optimizer: Any = None,
    epochs: int | None = None,
    max_steps: int | None = None,
    stop: Rule | Sequence[Rule] | None = _CONVERGED,
    grad: Callable[..., Any] | None = None,
    shuffle: bool = True,
    drop_last: bool = False,
    seed: Any = 0,
    extras: Extras | None = None,
    constraints: Constraints | None = None,
    validation: Validation | None = None,
    callbacks: Sequence[Callback | Callable[..., Any]] = (),
    path: bool = False,
    progress: bool | None = None,
    resume: Result | None = None,
    checkpoint: str | os.PathLike[str] | Checkpoint | None = None,
    device: Any = None,
) -> Result:
    """Minimize `loss` by batch, stochastic or mini-batch descent, in one compiled loop.

    Args:
        loss: Called as `loss(params, *batch)`. It returns a scalar, or one value for each row,
            which are averaged. See also [`per_example`][jaxgd.per_example] and
            [`least_squares`][jaxgd.least_squares].
        params: The start: any pytree. Integers become floats; functions, strings, booleans and
            PRNG keys pass through. It is never changed.
        data: A tuple is spread over the loss's arguments; anything else is one argument. Arrays,
            lists, frames, sparse matrices or arrays on disk, with rows on axis 0; or an iterable
            of batches.
        batch_size: None for all rows, 1 for stochastic descent, or any mini-batch size.
        learning_rate: A number, an optax schedule of the step, or [`by_epoch`][jaxgd.by_epoch].
            Alone, it means plain descent: `params - learning_rate * gradient`.
        optimizer: An optax transformation, or an optax factory to call with `learning_rate`. With
            neither argument, jaxgd chooses the method and the step size. `"newton"`,
            `"gauss-newton"`, `"bfgs"` or `"lbfgs"` names one of its own, for a full batch.
        epochs: The most epochs that this call may take. With all rows, an epoch is one step.
        max_steps: The most steps. With neither, the budget is 10,000 steps or 10 epochs, whichever
            is longer.
        stop: By default, stop at a confirmed minimum. None spends the whole budget. Or give rules
            from [`jaxgd.stop`][jaxgd.stop].
        grad: `grad(params, *batch)`, the gradient of the batch's mean loss, in place of autodiff.
        shuffle: Visit the rows in a fresh random order each epoch.
        drop_last: Skip each epoch's short last batch, which is otherwise a step of its own.
        seed: An integer or a PRNG key, for the shuffle and the loss's keys.
        extras: What else the loss takes and returns.
        constraints: Frozen leaves, bounds, simplices, equalities, projections and penalties.
        validation: Held-out data and early stopping.
        callbacks: Python functions to call after each epoch, or at other intervals.
        path: Keep the parameters of each epoch in `history.params`.
        progress: By default, show a bar after a second on a terminal or in a notebook.
        resume: An earlier result, whose parameters, optimizer state, schedule position and
            shuffle this call carries on from.
        checkpoint: A directory to save to. The same call made again continues from there, up to
            the same total budget.
        device: `"cpu"`, `"gpu"` or a device; or a list of devices to share each batch's rows.

    Returns:
        The parameters, their loss, the verdict and the history.

    Raises:
        KeyboardInterrupt: On Ctrl-C, with the resumable partial result as its `result` attribute.
            Any other exception after the first step carries it too.
    """
    return _optimize(1, dict(locals()))


def maximize(*args: Any, **kwargs: Any) -> Result:
    """Maximize a function. It takes the arguments of [`minimize`][jaxgd.minimize].

    Values are reported in the function's own sign, and penalties are subtracted from it.
    """
    arguments = _SIGNATURE.bind(*args, **kwargs)
    arguments.apply_defaults()
    return _optimize(-1, arguments.arguments)


_SIGNATURE = maximize.__signature__ = inspect.signature(minimize)  # type: ignore[attr-defined]


@with_automatic_axes
def _optimize(sign: int, arguments: dict[str, Any]) -> Result:
    options = RunOptions(*map(arguments.pop, RunOptions._fields))
    return execute(Call(**arguments, sign=sign), options)

"""The arguments of a call, and what follows from them without tracing anything."""

import dataclasses
import functools
import numbers
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks as checks
from jaxgd import stop
from jaxgd._data.batching import Batching
from jaxgd._data.loader_rows import LoaderBatching
from jaxgd._data.source import Source
from jaxgd._loss_forms import form_of
from jaxgd._objective.limits import Limits
from jaxgd._options import Extras
from jaxgd._status import MOST_STEPS
from jaxgd._trees import Tree, is_traced

DEFAULT_STEPS, DEFAULT_EPOCHS = 10_000, 10


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of `minimize` that define the problem."""

    loss: Any
    params: Tree
    data: Any = None
    batch_size: Any = None
    learning_rate: Any = None
    optimizer: Any = None
    epochs: Any = None
    max_steps: Any = None
    stop: Any = None
    grad: Any = None
    shuffle: Any = True
    drop_last: Any = False
    seed: Any = 0
    extras: Any = None
    constraints: Any = None
    validation: Any = None
    path: Any = False
    device: Any = None
    sign: int = 1


class Budget(NamedTuple):
    epochs: int | None
    steps: int | None
    is_default: bool

    def end(self, per_epoch: int, step: Any = 0, batch: Any = 0) -> Any:
        """The step at which it runs out, counting from `batch` steps into an epoch."""
        by_epochs = MOST_STEPS if self.epochs is None else min(self.epochs * per_epoch, MOST_STEPS)
        xp: Any = jnp if is_traced((step, batch)) else np
        allowed = xp.minimum(
            by_epochs - batch, MOST_STEPS if self.steps is None else min(self.steps, MOST_STEPS)
        )
        return (step + xp.clip(allowed, 0, MOST_STEPS - step)).astype(np.int32)


def checked_extras(call: Call) -> Extras:
    extras = checks.of_type("extras", call.extras, Extras, Extras())
    checks.function("loss", call.loss)
    for name, value in (("grad", call.grad), ("evaluate", extras.evaluate)):
        if value is not None:
            checks.function(name, value)
    if not isinstance(extras.args, tuple):
        raise TypeError(f"args must be a tuple, such as (value,), but is {extras.args!r:.80}.")
    if call.grad is not None and extras.weights is not None:
        raise ValueError("grad would not see the weights. Put them in data and use them in both.")
    by_rows = form_of(call.loss).is_per_example
    if extras.state is not None and (by_rows or extras.chunk_size):
        raise ValueError(
            "Model state belongs to a whole batch, so it cannot be used with per_example or"
            " chunk_size. Write the loss for a batch."
        )
    flags = {name: checks.flag(name, getattr(extras, name)) for name in ("aux", "key", "step")}
    chunk_size = checks.whole_number("chunk_size", extras.chunk_size)
    return dataclasses.replace(
        extras, chunk_size=chunk_size, ema=_checked_decay(extras.ema), **flags
    )


def _checked_decay(decay: Any) -> Any:
    if decay is None:
        return None
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    if is_traced(decay) and getattr(decay, "shape", None) == ():
        return jnp.asarray(decay, dtype)
    number = decay.item() if getattr(decay, "shape", None) == () else decay
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"ema must be a decay such as 0.999, but is {decay!r:.80}.")
    if not 0 < float(number) < 1:
        raise ValueError(f"ema must be above 0 and below 1, such as 0.999, but is {decay!r}.")
    return np.asarray(number, dtype)


def checked_rule(rule: Any) -> stop.Rule:
    rules = checks.as_list(rule)
    if not all(isinstance(item, stop.Rule) for item in rules):
        raise TypeError(f"stop must be None or rules from jaxgd.stop, but is {rule!r}.")
    return functools.reduce(operator.or_, rules, stop.Rule())


def batching_of(call: Call, source: Source) -> Batching:
    size, rows = checks.whole_number("batch_size", call.batch_size), source.dataset.rows
    shuffle = checks.flag("shuffle", call.shuffle)
    drop_last = checks.flag("drop_last", call.drop_last)
    if size is not None and not source.dataset.leaves:
        raise ValueError(f"batch_size is {size}, but there is no data to take batches from.")
    if source.loader is not None:
        if size not in (None, source.loader.batch_size):
            raise ValueError(
                f"batch_size is {size}, but data yields batches of {source.loader.batch_size}."
            )
        size, shuffle = source.loader.batch_size, False
        if (loader := source.live_loader) is not None:
            count = loader.count - (drop_last and loader.ends_short)
            return LoaderBatching(rows, size, shuffle, drop_last, count=count)
    return Batching(rows, min(size or rows, rows), shuffle, drop_last)


def budget_of(
    epochs: int | None, max_steps: int | None, batching: Batching, source: Source
) -> Budget:
    if source.loader is not None and source.loader.one_shot:
        return Budget(1 if epochs is None else epochs, max_steps, False)
    if epochs is None and max_steps is None:
        return Budget(max(DEFAULT_EPOCHS, -(-DEFAULT_STEPS // batching.steps)), None, True)
    return Budget(epochs, max_steps, False)


def refuse_unworkable(limits: Limits, optimizer: Any, rate: Any, is_exact: bool) -> None:
    """`is_exact`: each step sees the very loss that is being minimized."""
    is_untuned = optimizer is None and rate is None
    if limits.relations is not None and not (is_untuned and is_exact):
        raise ValueError(
            "equality and inequality need the method that jaxgd chooses for them, on a full batch"
            " of a fixed loss: leave out optimizer, learning_rate, batch_size, and any key, step or"
            " state. With those, use lower, upper, simplex or project."
        )
    if isinstance(optimizer, str) and (limits.simplex or limits.prox is not None):
        raise ValueError(
            f"optimizer={optimizer!r} cannot follow simplex, project or prox. Leave out optimizer,"
            " and jaxgd chooses a method that can."
        )
    is_plain_descent = optimizer is None and rate is not None
    if limits.prox_penalty is not None and not (is_plain_descent or (is_untuned and is_exact)):
        raise ValueError(
            "prox is exact only for plain gradient descent: give learning_rate and no optimizer,"
            " or neither on a full batch. Constraints(l1=...) works with any method."
        )

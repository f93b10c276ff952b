"""From the coordinates that are trained to the user's parameters, frozen ones included."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import is_key
from jaxgd._objective.layout import Constant, Trained
from jaxgd._result.result import Result
from jaxgd._uncertainty.axes import scattered
from jaxgd._uncertainty.covariance import Spread
from jaxgd._uncertainty.entries import Entries, Variation, is_number
from jaxgd._uncertainty.recall import MOST_PARAMETERS


def in_user_units(result: Result, spread: Spread) -> tuple[Entries, Variation]:
    slots, entries = result._record.layout.slots, _entries(result, len(spread.failure))
    sizes = [entries.leaves[at][0].size for at in entries.listed]
    marked = lambda test: np.repeat([test(slots[at]) for at in entries.listed], sizes)
    is_trained = marked(lambda slot: isinstance(slot, Trained))
    is_positive = marked(lambda slot: isinstance(slot, Trained) and slot.positive)
    slopes = np.where(is_positive, entries.values, 1)[:, None]  # exp is its own derivative

    def widened(array: np.ndarray) -> np.ndarray:
        wide = np.zeros((*array.shape[:-1], len(is_trained)), array.dtype)
        wide[..., is_trained] = array
        return wide

    at_bound = widened(spread.at_bound)
    notes = np.where(widened(spread.is_constrained), "constrained", "")
    return entries, Variation(
        sound=widened(spread.sound) * slopes,
        null=widened(spread.null[:, spread.null.any((0, 2))]) * slopes,
        middle=spread.middle,
        held=at_bound * scattered(len(is_trained)),
        at_bound=at_bound,
        notes=np.where(is_trained, notes, "frozen"),
    )


def _entries(result: Result, runs: int) -> Entries:
    """Frozen floats have lines too, unless they would make the covariance too large."""
    entries, slots = Entries.of(result.params, "params"), result._record.layout.slots
    leaves, by_run, frozen = list(entries.leaves), [False] * len(slots), []
    repeated = lambda x: (jnp if is_key(x) else np).broadcast_to(x, (runs, *x.shape))
    for at, (leaf, slot) in enumerate(zip(entries.leaves, slots)):
        is_float = is_number(leaf) and jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        by_run[at] = is_float or not isinstance(slot, Constant)
        if by_run[at]:
            array = leaf if is_key(leaf) else np.asarray(jax.device_get(leaf))
            has_runs = np.ndim(result.status) and not isinstance(slot, Constant)
            leaves[at] = array if has_runs else repeated(array)
        if is_float and not isinstance(slot, Trained):
            frozen.append(at)
    trained = [at for at, slot in enumerate(slots) if isinstance(slot, Trained)]
    fits = sum(leaves[at][0].size for at in trained + frozen) <= MOST_PARAMETERS
    listed = sorted(trained + frozen) if fits else trained
    return dataclasses.replace(entries, leaves=leaves, by_run=by_run, listed=listed)

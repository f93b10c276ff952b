"""Reads a result from a checkpoint."""

import collections
import os

import jax
import numpy as np

from jaxgd._checkpoint import schema
from jaxgd._checkpoint.store import Saved, Store
from jaxgd._loop.state import Clock
from jaxgd._objective.layout import Constant, Layout, Trained
from jaxgd._result.messages import Notes
from jaxgd._result.record import Metrics, Outcome, Record
from jaxgd._result.result import Result
from jaxgd._trees import Tree, detached
from jaxgd._verdict.diagnosis import Diagnosis


def load(directory: str | os.PathLike[str], like: Tree = None) -> Result:
    """The result saved in a checkpoint directory, without running anything.

    Args:
        directory: What was given as `checkpoint=`.
        like: Parameters of the same structure, which supply that structure and any leaves that
            were not trained. Without it, `params` is a dictionary from each leaf's name to its
            array. The model state and `history.aux` always come as such dictionaries.

    Returns:
        The result, which `resume=` accepts. If the run had not ended, its status is `BUDGET` and
        its loss is NaN.
    """
    if (saved := Store(directory).newest()) is None:
        raise FileNotFoundError(f"There is no checkpoint in {directory}.")
    trained = [
        Trained(name, np.dtype(dtype), positive)
        for name, dtype, positive in saved.header["trained"]
    ]
    arrays = saved.arrays
    outcome = Outcome(**schema.fields(schema.OUTCOME, arrays))
    outcome = outcome._replace(params=list(schema.below(arrays, "outcome/params").values()))
    columns = ("scalars", "aux", "validation", "params")
    history = {name: schema.below(arrays, f"history/{name}") for name in columns}
    history["params"] = history["params"] and list(history["params"].values())
    record = Record(
        _layout(trained, outcome.params, like),
        outcome,
        Clock(**schema.fields(schema.CLOCK, arrays)),
        arrays["recorded"],
        history,
        Diagnosis(**schema.fields(schema.DIAGNOSIS, arrays)),
        saved_metrics(saved),
        collections.OrderedDict(arrays),  # as a pytree, a plain dictionary would be sorted
    )
    notes = saved.header["notes"]
    names = {key: tuple(value) for key, value in notes.items() if isinstance(value, list)}
    return Result(record, Notes(**notes | names))


def _layout(trained: list[Trained], params: list[np.ndarray], like: Tree) -> Layout:
    if like is None:
        by_order = collections.OrderedDict.fromkeys((slot.name for slot in trained), 0)
        return Layout([], tuple(trained), jax.tree.structure(by_order))
    by_name = {slot.name: (slot, leaf.shape) for slot, leaf in zip(trained, params)}
    located, structure = jax.tree.flatten_with_path(like)
    names = ["params" + jax.tree_util.keystr(path) for path, _ in located]
    found = {name: np.shape(leaf) for name, (_, leaf) in zip(names, located) if name in by_name}
    if found != (expected := {name: shape for name, (_, shape) in by_name.items()}):
        raise ValueError(f"like has the trained leaves {found}, but the checkpoint has {expected}.")
    slots = [
        by_name[name][0] if name in by_name else Constant(detached(leaf))
        for name, (_, leaf) in zip(names, located)
    ]
    return Layout([], tuple(slots), structure)


def saved_metrics(saved: Saved) -> Metrics:
    return {
        name: (saved.arrays[f"metrics/{at}/0"], saved.arrays[f"metrics/{at}/1"])
        for at, name in enumerate(saved.header["metrics"])
    }

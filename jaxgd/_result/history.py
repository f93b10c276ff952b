"""The record of a run, as users read it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import to_host
from jaxgd._loop.history import capacity_of, in_order, slot_of
from jaxgd._objective.layout import Layout
from jaxgd._optional import require
from jaxgd._trees import Tree, is_traced


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class History:
    """One entry for each epoch, a last partial one included.

    Past 16,385 epochs (fewer, if entries are large) only every second is kept, then every fourth,
    and always the last. Inside `jit`, and for the shorter runs of a sweep, NaN pads the end.

    Attributes:
        epoch: The epoch of each entry, from 0.
        loss: The row-weighted mean of the epoch's batch losses, each taken before its step.
        grad_norm: The norm of the gradient on the epoch's last batch.
        learning_rate: The rate of that step; NaN if the optimizer does not reveal it.
        validation_loss: The validation loss at the epoch's end, if asked for.
        validation_metrics: Likewise each metric that `evaluate` returns, by its name.
        aux: Epoch means of the loss's auxiliary outputs, if any.
        params: The parameters at the start of each epoch, if `path=True`.
        metrics: What callbacks recorded: for each name, the steps and the values.
    """

    epoch: Any
    loss: Any
    grad_norm: Any
    learning_rate: Any
    validation_loss: Any
    aux: Tree
    params: Tree
    metrics: dict[str, tuple[Any, Any]]
    validation_metrics: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return self.loss.shape[-1]

    def __repr__(self) -> str:
        return f"History({len(self)} entries of {', '.join(self._columns())})"

    def _columns(self) -> dict[str, Any]:
        names = ("loss", "grad_norm", "learning_rate", "validation_loss")
        columns = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        columns |= {f"validation.{name}": rows for name, rows in self.validation_metrics.items()}
        for path, leaf in jax.tree.leaves_with_path(self.aux):
            if leaf.shape == self.loss.shape:
                columns[
                    "aux" + "".join("." + jax.tree_util.keystr((key,), simple=True) for key in path)
                ] = leaf
        return columns

    def to_frame(self) -> Any:
        """The scalar columns as a pandas DataFrame, indexed by epoch (and run, for a sweep)."""
        pandas = require("pandas", "pandas", "pandas")
        kept = self.epoch >= 0
        index = {"run": np.nonzero(kept)[0]} if kept.ndim > 1 else {}
        index["epoch"] = self.epoch[kept]
        columns = {name: column[kept] for name, column in self._columns().items()}
        return pandas.DataFrame(index | columns).set_index(list(index))


def read_history(
    buffers: dict[str, Tree], count: Any, layout: Layout, sign: int, metrics: dict[str, Any]
) -> History:
    epochs, entries = in_order(buffers, count)
    xp: Any = jnp if is_traced(entries) else np
    loss, grad_norm, rate = xp.moveaxis(entries["scalars"], -1, 0)
    known = lambda column: xp.where(column < 0, xp.nan, column)
    validation, path = entries.get("validation"), entries.get("params")
    return History(
        epoch=epochs,
        loss=sign * loss,
        grad_norm=known(grad_norm),
        learning_rate=known(rate),
        validation_loss=None if validation is None else sign * validation,
        aux=entries.get("aux"),
        params=None if path is None else layout.trained_tree(layout.natural(path)),
        metrics=metrics,
        validation_metrics=entries.get("metrics") or {},
    )


def latest_validation(buffers: dict[str, Tree], epochs: int, sign: int) -> dict[str, float]:
    """The loss and metrics after that many epochs, under short names that are safe to print."""
    if "validation" not in buffers or not epochs:
        return {}
    slot = slot_of(np.int32(epochs - 1), capacity_of(buffers))
    read = lambda buffer: float(to_host(buffer)[slot])
    printable = lambda name: name if name.isprintable() else repr(name)
    return {"val_loss": sign * read(buffers["validation"])} | {
        f"val.{printable(name)}": read(rows) for name, rows in buffers.get("metrics", {}).items()
    }

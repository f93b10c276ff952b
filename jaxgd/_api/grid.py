"""The runs of a sweep: what each has for everything that is varied, and where it starts."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks as checks
from jaxgd._api.rates import checked_rate
from jaxgd._objective.layout import Layout
from jaxgd._objective.params import split_params
from jaxgd._options import Constraints
from jaxgd._trees import Leaves, Tree, is_traced

Grid = dict[str, np.ndarray]


def grid_of(
    learning_rate: Any, seed: Any, settings: Mapping[str, Any], counted: Mapping[str, int]
) -> Grid:
    """`counted` are the last axes, whose values are places in a list."""
    is_list = lambda value: (
        isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1
    )
    axes: dict[str, Any] = {}
    if is_list(learning_rate):
        if any(map(callable, learning_rate)):
            raise TypeError(
                "learning_rate lists numbers. To sweep a schedule's peak, use"
                " optimizer=lambda rate: optax.sgd(schedule_for(rate))."
            )
        axes["learning_rate"] = [checked_rate(rate, 1) for rate in learning_rate]
    for name, values in settings.items():
        if not is_list(values):
            raise TypeError(f"settings[{name!r}] must be a list of numbers, but is {values!r}.")
        axes[name] = list(map(float, values))
    if is_list(seed):
        axes["seed"] = [checks.whole_number("seed", value, 0) for value in seed]
        if max(axes["seed"], default=0) >= 2**31:
            raise ValueError("The seeds of a sweep must be below 2**31.")
    axes |= {name: np.arange(count) for name, count in counted.items()}
    if not axes or not all(map(len, axes.values())):
        raise ValueError(
            "sweep needs a list, not empty, for learning_rate, seed, settings, starts or datasets."
        )
    columns = np.meshgrid(*map(np.array, axes.values()), indexing="ij")
    return {name: column.ravel() for name, column in zip(axes, columns)}


def stacked_starts(starts: Any, constraints: Constraints) -> tuple[Layout, Leaves]:
    """From a list of pytrees, or one whose arrays have a leading axis."""
    if not isinstance(starts, list | tuple | range):
        return _from_stack(starts, constraints)
    if not starts:
        raise ValueError("starts is an empty list.")
    layouts, leaves = zip(*(split_params(start, constraints) for start in starts))
    outlines = [
        (layout.structure, [leaf.shape for leaf in some]) for layout, some in zip(layouts, leaves)
    ]
    for number, (layout, outline) in enumerate(zip(layouts, outlines)):
        same_held = all(
            a is b or jnp.array_equal(a, b) for a, b in zip(layout.held, layouts[0].held)
        )
        if outline != outlines[0] or not same_held or layout.slots != layouts[0].slots:
            raise ValueError(
                f"starts[{number}] differs from starts[0] in structure, shapes or a"
                " leaf that is not trained."
            )
    xp = jnp if is_traced(leaves) else np
    return layouts[0], [xp.stack(column) for column in zip(*leaves)]


def _from_stack(starts: Tree, constraints: Constraints) -> tuple[Layout, Leaves]:
    starts = jax.tree.map(lambda x: x if is_traced(x) else np.asarray(x), starts)
    counts = {leaf.shape[:1] for leaf in jax.tree.leaves(starts)}
    if len(counts) != 1 or counts & {(), (0,)}:
        raise ValueError(
            "starts must be a list of parameters, or parameters whose arrays all have the same"
            f" leading axis, but has shapes {jax.tree.map(np.shape, starts)}."
        )
    whole, leaves = split_params(starts, constraints)
    if not all((leaf == leaf[:1]).all() for leaf in whole.held):
        raise ValueError("The starts differ in a leaf that is not trained.")
    layout, _ = split_params(jax.tree.map(lambda leaf: leaf[0, ...], starts), constraints)
    return layout, leaves if is_traced(leaves) else list(map(np.asarray, leaves))

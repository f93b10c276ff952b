"""Many runs as one vectorised program."""

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxgd import _checks as checks
from jaxgd._api.call import Call
from jaxgd._api.meshes import with_automatic_axes
from jaxgd._api.minimize import minimize
from jaxgd._api.prepare import prepare
from jaxgd._data.dataset import read_data
from jaxgd._data.loader import is_loader
from jaxgd._data.placement import Placement, default_platform, requested_placement
from jaxgd._methods.optimizer_tracer import checked_rate
from jaxgd._objective.layout import Layout
from jaxgd._objective.params import split_params
from jaxgd._options import Constraints
from jaxgd._result.result import Result
from jaxgd._result.sweep_result import SweepResult
from jaxgd._staging.settings import lenient
from jaxgd._status import Status
from jaxgd._trees import Tree
from jaxgd._warnings import ConvergenceWarning, outside_level

_GROUP_BYTES = 2**30


@with_automatic_axes
def sweep(
    loss: Callable[..., Any],
    params: Tree,
    data: Any = None,
    *,
    learning_rate: Any = None,
    seed: Any = 0,
    settings: Mapping[str, Sequence[float]] | None = None,
    starts: Sequence[Tree] | None = None,
    group_size: int | None = None,
    device: Any = None,
    **options: Any,
) -> SweepResult:
    """Run [`minimize`][jaxgd.minimize] for every combination of the values listed.

    Args:
        loss: As for `minimize`.
        params: As for `minimize`; it may be None if `starts` is given.
        data: As for `minimize`, but in memory.
        learning_rate: A list of numbers, or one rate or schedule for all runs.
        seed: A list of integers, or one seed for all runs.
        settings: Lists of numbers for other keywords of the `optimizer` factory, such as
            `{"b1": [0.8, 0.9]}`.
        starts: A list of parameter pytrees to start from.
        group_size: The most runs to hold in memory at once. By default, about 1 GB of them.
        device: As for `minimize`; a list of devices shares out the runs.
        **options: Other arguments of `minimize`, except `callbacks`, `checkpoint` and `resume`.

    Returns:
        The runs in the order of `itertools.product(learning_rate, *settings, seed, starts)`.
    """
    if options.get("resume") is not None:
        raise ValueError("A sweep cannot resume. Resume one run with minimize(resume=result[i]).")
    grid = _grid(learning_rate, seed, settings or {}, starts)
    factory = options.pop("optimizer", None)
    if settings and (not callable(factory) or learning_rate is None):
        raise ValueError(
            "settings are keywords of a factory: pass optimizer=optax.adam, say, and learning_rate."
        )
    constraints = checks.of_type(
        "constraints", options.get("constraints"), Constraints, Constraints()
    )
    layout, stacked = _stacked_starts([params] if starts is None else starts, constraints)
    chosen = requested_placement(device, data) or Placement(default_platform())
    if is_loader(data, loss) or (dataset := read_data(data)).on_disk:
        raise ValueError("A sweep needs its data in memory. Load it with np.array(...).")
    has_labels = dataset.columns or dataset.indexes  # which validation and weights must match
    if chosen.mesh is None and not has_labels:  # once, not once for each group
        data = jax.tree.unflatten(dataset.structure, chosen.put_rows(dataset.leaves, False))

    def arguments(values: dict[str, Any], start: Any) -> dict[str, Any]:
        keywords = {name: values[name] for name in settings or ()}
        return options | {
            "params": layout.restore(start),
            "data": data,
            "learning_rate": values.get("learning_rate", learning_rate),
            "optimizer": (lambda rate: factory(rate, **keywords)) if keywords else factory,
            "seed": values.get("seed", seed),
            "device": chosen.device,
        }

    def run_group(runs: np.ndarray) -> Result:
        values = {name: column[runs] for name, column in grid.items()}
        inputs = values, [leaf[values.get("start", 0 * runs)] for leaf in stacked]
        if chosen.mesh is not None:
            inputs = jax.device_put(
                inputs, NamedSharding(chosen.mesh, PartitionSpec(chosen.mesh.axis_names))
            )
        return jax.vmap(lambda *inputs: minimize(loss, **arguments(*inputs)))(*inputs)

    count = len(next(iter(grid.values())))
    first = arguments(
        {name: column[0].item() for name, column in grid.items()}, [leaf[0] for leaf in stacked]
    )
    size = checks.whole_number("group_size", group_size) or _group_size(loss, first)
    devices = 1 if chosen.mesh is None else chosen.mesh.size
    groups = -(-count // size)
    size = -(-count // (groups * devices)) * devices  # equal groups share one compiled program
    results = [run_group(np.arange(at, at + size) % count) for at in range(0, count, size)]
    records = [result._record for result in results]
    join = lambda *parts: jnp.concat(parts)[:count]
    with lenient():
        record = records[0] if size == count else jax.tree.map(join, *records)
    result = SweepResult.tree_unflatten(results[0]._notes, (record, grid))
    if (result.status == Status.DIVERGED).all():
        warnings.warn(
            "Every run of the sweep diverged. Try lower rates, and check the data for NaN.",
            ConvergenceWarning,
            stacklevel=outside_level(),
        )
    return result


def _grid(
    learning_rate: Any, seed: Any, settings: Mapping[str, Any], starts: Any
) -> dict[str, np.ndarray]:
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
    if starts is not None:
        axes["start"] = range(len(starts))
    if not axes or not all(map(len, axes.values())):
        raise ValueError(
            "sweep needs a list, not empty, for learning_rate, seed, settings or starts."
        )
    return {
        name: np.array(column)
        for name, column in zip(axes, zip(*itertools.product(*axes.values())))
    }


def _stacked_starts(
    starts: Sequence[Tree], constraints: Constraints
) -> tuple[Layout, list[np.ndarray]]:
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
    return layouts[0], [np.stack(column) for column in zip(*leaves)]


def _group_size(loss: Callable[..., Any], arguments: dict[str, Any]) -> int:
    problem, start, *_ = prepare(
        Call(loss, **{k: v for k, v in arguments.items() if k in Call.__annotations__})
    )
    widest = problem.on_all_rows.widest(problem.rows.count)
    size = sum(leaf.size for leaf in start.params)
    return max(1, _GROUP_BYTES // (4 * (3 * widest + 32 * size + 8 * min(size, 256) ** 2)))

"""Many runs in one call."""

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxgd import _checks as checks
from jaxgd._api.call import Call
from jaxgd._api.execute import RunOptions, terms_of
from jaxgd._api.families import FamilyData, RunData, prepared_for_runs
from jaxgd._api.grid import Grid, grid_of, stacked_starts
from jaxgd._api.meshes import with_automatic_axes
from jaxgd._api.minimize import minimize
from jaxgd._api.prepare import Prepared, notes_of
from jaxgd._backend import is_staging
from jaxgd._data.dataset import read_data
from jaxgd._data.loader import is_loader
from jaxgd._data.placement import requested_placement
from jaxgd._loop.problem import Problem
from jaxgd._options import Constraints, Extras, Validation
from jaxgd._result.sweep_result import SweepResult
from jaxgd._run import failures
from jaxgd._run.progress import Bar, is_watched
from jaxgd._staging.per_run import PerRun
from jaxgd._status import Status
from jaxgd._sweep.groups import Family
from jaxgd._sweep.scheduler import Scheduler
from jaxgd._sweep.traced import traced_record
from jaxgd._trees import Leaves, Tree, is_traced
from jaxgd._warnings import ConvergenceWarning, outside_level


@with_automatic_axes
def sweep(
    loss: Callable[..., Any],
    params: Tree,
    data: Any = None,
    *,
    datasets: Any = None,
    learning_rate: Any = None,
    seed: Any = 0,
    settings: Mapping[str, Sequence[float]] | None = None,
    starts: Any = None,
    group_size: int | None = None,
    progress: bool | None = None,
    device: Any = None,
    **options: Any,
) -> SweepResult:
    """Run [`minimize`][jaxgd.minimize] for every combination of the values listed.

    Args:
        loss: As for `minimize`.
        params: As for `minimize`; it may be None if `starts` is given.
        data: As for `minimize`, but in memory.
        datasets: In place of `data`: its form with a leading axis of data sets, or a list of data
            sets of any lengths. Any `weights` and validation data then come in the same way, one
            for each data set.
        learning_rate: A list of numbers, or one rate or schedule for all runs.
        seed: A list of integers, or one seed for all runs.
        settings: Lists of numbers for other keywords of the `optimizer` factory, such as
            `{"b1": [0.8, 0.9]}`.
        starts: A list of parameter pytrees to start from, or one whose arrays have a leading axis.
            With `datasets`, there is one for each data set.
        group_size: The most runs to work on at once. By default, at most about 1 GB of them.
        progress: As for `minimize`; the bar counts runs.
        device: As for `minimize`; a list of devices shares out the runs.
        **options: Other arguments of `minimize`, except `callbacks`, `checkpoint` and `resume`.

    Returns:
        The runs in the order of `itertools.product(learning_rate, *settings, seed, starts)`, with
        any `datasets` in the place of `starts`.

    Raises:
        KeyboardInterrupt: On Ctrl-C, with the runs so far as its `result` attribute.
    """
    call = _call_of(loss, params, data, learning_rate=learning_rate, seed=seed, **options)
    most = checks.whole_number("group_size", group_size)
    progress = None if progress is None else checks.flag("progress", progress)
    constraints = checks.of_type("constraints", call.constraints, Constraints, Constraints())
    layout, stacked = stacked_starts([params] if starts is None else starts, constraints)
    counted = {} if starts is None else {"start": len(stacked[0])}
    run_data = None if datasets is None else _run_data(datasets, call, counted.get("start"))
    counted = counted if run_data is None else {"dataset": len(run_data.training)}
    grid = grid_of(learning_rate, seed, settings or {}, counted)
    if settings and (not callable(call.optimizer) or learning_rate is None):
        raise ValueError(
            "settings are keywords of a factory: pass optimizer=optax.adam, say, and learning_rate."
        )
    if is_loader(data, loss) or read_data(data).on_disk:
        raise ValueError("A sweep needs its data in memory. Load it with np.array(...).")

    chosen = requested_placement(device, data)
    first = layout.restore([leaf[0] for leaf in stacked])
    call = dataclasses.replace(call, params=first, device=chosen and chosen.device)
    count = len(next(iter(grid.values())))
    start_of = np.zeros(count, int) if starts is None else grid[next(iter(counted))]
    varied = {name: column for name, column in grid.items() if name not in counted}
    own_starts = [PerRun(leaf, start_of) for leaf in stacked]
    prepared, families = _families(call, varied, own_starts, run_data, grid)
    notes = notes_of(call, prepared)
    terms = terms_of(call, prepared).for_runs(count, grid.get("dataset"))
    if is_staging() or is_traced(families):
        return SweepResult(traced_record(families, layout)._replace(terms=terms), notes, grid)

    scheduler = Scheduler(families, chosen or prepared.placement, most)
    record = lambda: scheduler.record(layout)._replace(terms=terms)
    is_shown = progress or (progress is None and is_watched())
    try:
        with Bar("run", bool(progress)) if is_shown else contextlib.nullcontext() as bar:
            scheduler.run(bar)
        result = SweepResult(record(), notes, grid)
    except KeyboardInterrupt as interrupt:
        failures.attach(interrupt, SweepResult(record, notes, grid))
        raise
    if (result.status == Status.DIVERGED).all():
        warnings.warn(
            "Every run of the sweep diverged. Try lower rates, and check the data for NaN.",
            ConvergenceWarning,
            stacklevel=outside_level(),
        )
    return result


def _call_of(*args: Any, **options: Any) -> Call:
    bound = inspect.signature(minimize).bind(*args, **options)
    bound.apply_defaults()
    run = RunOptions(*map(bound.arguments.pop, RunOptions._fields))
    if run.resume is not None:
        raise ValueError("A sweep cannot resume. Resume one run with minimize(resume=result[i]).")
    if run.callbacks or run.checkpoint is not None:
        name = "callbacks" if run.callbacks else "checkpoint"
        raise ValueError(f"A sweep takes many runs together, so it cannot use {name}.")
    return Call(**bound.arguments)


def _run_data(datasets: Any, call: Call, starts: int | None) -> RunData:
    if call.data is not None:
        raise ValueError(
            "Give data or datasets, not both. An array that all the data sets share goes in"
            " datasets as np.broadcast_to(array, (count, *array.shape)), which copies nothing."
        )
    extras = checks.of_type("extras", call.extras, Extras, Extras())
    validation = checks.of_type("validation", call.validation, Validation)
    data = RunData.of(datasets, call.loss, call.grad, extras, validation)
    if starts not in (None, len(data.training)):
        raise ValueError(
            f"With datasets, starts has one start for each of the {len(data.training)} data sets,"
            f" but there are {starts}. To try several on each, repeat the data sets."
        )
    return data


def _with_values(call: Call, values: Grid) -> Call:
    own: dict[str, Any] = {
        name: values[name] for name in ("learning_rate", "seed") if name in values
    }
    keywords = {name: value for name, value in values.items() if name not in own}
    factory = (lambda rate: call.optimizer(rate, **keywords)) if keywords else call.optimizer
    return dataclasses.replace(call, optimizer=factory, **own)


def _families(
    call: Call, varied: Grid, starts: Leaves, run_data: RunData | None, grid: Grid
) -> tuple[Prepared, list[Family]]:
    """Also the first as it was prepared."""

    def family_of(call: Call, runs: np.ndarray) -> tuple[Prepared, Family]:
        prepared = prepared_for_runs(functools.partial(_with_values, call), varied)
        if any(source.is_streamed for source in prepared.sources):
            raise ValueError("A sweep cannot use validation data on disk or from a loader.")
        end = int(prepared.budget.end(prepared.problem.batching.steps))
        start = dataclasses.replace(prepared.start, params=starts)
        return prepared, Family(prepared.problem, start, end, runs)

    if run_data is None:
        prepared, family = family_of(call, np.arange(len(starts[0].index)))
        return prepared, [family]
    found: list[tuple[Prepared, Family]] = []
    for which in run_data.families():
        data, runs = FamilyData(run_data, which), np.flatnonzero(np.isin(grid["dataset"], which))
        prepared, family = family_of(data.first_in(call), runs)
        problem = data.all_in(family.problem, grid["dataset"], prepared.placement)
        problem = _in_line_with(found[0][1].problem, problem) if found else problem
        may_give_up = prepared.budget.is_default and problem.tolerance is not None
        found.append((prepared, family._replace(problem=problem, may_give_up=may_give_up)))
    return found[0][0], [family for _, family in found]


def _in_line_with(first: Problem, problem: Problem) -> Problem:
    """All runs must have one form of state, though jaxgd chooses a method by the data's size."""
    if problem.batching.is_full != first.batching.is_full:
        raise ValueError(
            f"batch_size is {first.batching.size}, but a data set has only {problem.batching.rows}"
            " rows. Give a smaller one or none, or mark the loss with jaxgd.per_example."
        )
    is_chosen = not problem.method.traits.is_users
    return dataclasses.replace(problem, method=first.method) if is_chosen else problem

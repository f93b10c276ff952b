"""Pictures of runs. Each function draws on `ax`, or on new axes, and returns them."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxgd._api.call import Call
from jaxgd._api.prepare import prepare
from jaxgd._objective.layout import Trained
from jaxgd._optional import require
from jaxgd._options import Constraints, by_epoch
from jaxgd._result.result import Result
from jaxgd._result.sweep_result import SweepResult
from jaxgd._status import Status
from jaxgd.diagnostics import RateTest

pyplot = require("matplotlib.pyplot", "matplotlib", "plot")

__all__ = ["animate", "fit", "loss", "metrics", "path", "rate_test", "schedule", "sweep"]

Runs = Result | Sequence[Result] | Mapping[str, Result]


def loss(results: Runs, *, ax: Any = None) -> Any:
    """Loss curves, with any validation loss dashed. A dictionary's keys label the runs."""
    ax, runs = _axes(ax), _labelled(results)
    in_view = []
    for label, result in runs.items():
        history = result.history
        (line,) = ax.plot(
            history.epoch, _drawable(history.loss), label=label, marker="o" * (len(history) < 3)
        )
        in_view.append(_before_blow_up(result, history.loss))
        if history.validation_loss is not None:
            in_view += [history.validation_loss] * (result.status != Status.DIVERGED)
            name = f"{label} validation".strip()
            ax.plot(
                history.epoch,
                _drawable(history.validation_loss),
                "--",
                color=line.get_color(),
                label=name,
            )
    _frame_losses(ax, np.concatenate(in_view))
    ax.set(xlabel="epoch", ylabel="loss")
    return _with_legend(ax)


def metrics(results: Runs, names: str | Sequence[str] | None = None, *, ax: Any = None) -> Any:
    """The validation metrics with these names, or all of them, at each epoch.

    Several runs are told apart by colour, and their metrics by dashes.
    """
    histories = {label: result.history for label, result in _labelled(results).items()}
    known = sorted({name for each in histories.values() for name in each.validation_metrics})
    if not known:
        raise ValueError(
            "The run has no metrics. Give minimize a validation, and an Extras(evaluate=) that"
            " returns (value, metrics)."
        )
    names = known if names is None else [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"There is no metric {unknown[0]!r}; those recorded are {known}.")
    ax = _axes(ax)
    for label, history in histories.items():
        colour = None
        for name, dashes in zip(names, itertools.cycle(["-", "--", ":", "-."])):
            if name in history.validation_metrics:
                (line,) = ax.plot(
                    history.epoch,
                    _drawable(history.validation_metrics[name]),
                    dashes,
                    color=colour,
                    marker="o" * (len(history) < 3),
                    label=f"{label} validation {_text(name)}".strip() if len(names) > 1 else label,
                )
                colour = line.get_color() if len(histories) > 1 else None
    ax.set(xlabel="epoch", ylabel=f"validation {_text(names[0])}" if len(names) == 1 else "metric")
    ax.locator_params("x", integer=True)
    return _with_legend(ax)


def path(
    results: Runs,
    loss: Callable[..., Any],
    data: Any = None,
    *,
    surface: bool = False,
    ax: Any = None,
) -> Any:
    """The descent over the loss: a curve for one parameter; contours or a 3-D `surface` for two.

    The runs need `path=True`.
    """
    runs = _labelled(results)
    points = {label: _points(result) for label, result in runs.items()}
    height, names = _height_function(loss, next(iter(runs.values())), data)
    if surface and len(names) != 2:
        raise ValueError("A surface needs exactly two parameters.")
    ax = _axes(ax, **({"projection": "3d", "computed_zorder": False} if surface else {}))
    ticks = _ticks_around(
        np.concatenate([_before_blow_up(runs[label], p) for label, p in points.items()])
    )
    grid = np.meshgrid(*ticks)
    heights = height(np.stack(grid, -1).reshape(-1, len(ticks))).reshape(grid[0].shape)

    if len(ticks) == 1:
        ax.plot(ticks[0], heights, color="0.6")
        ax.set(ylabel="loss", ylim=ax.get_ylim())
    elif surface:
        ax.plot_surface(*grid, heights, cmap="copper_r", alpha=0.55, linewidth=0)
        ax.locator_params(nbins=4)
        ax.view_init(30, -35)
        ax.set_box_aspect(None, zoom=0.8)  # or the last label falls off the figure
        ax.set(zlabel="loss", zlim=ax.get_zlim())
    else:
        levels = np.unique(np.nanquantile(heights, np.linspace(0.04, 0.98, 14) ** 2))
        ax.contour(*grid, heights, levels, colors="0.7", linewidths=0.8, linestyles="solid")
    for axis, name, tick in zip("xy", names, ticks):
        ax.set(**{f"{axis}label": name, f"{axis}lim": tick[[0, -1]]})
    for label, visited in points.items():
        lifted = [height(visited)] if surface or len(ticks) == 1 else []
        clipping = {"axlim_clip": True} if surface else {}
        ax.plot(
            *_drawable([*visited.T, *lifted]),
            ".-",
            markersize=4,
            linewidth=1,
            label=label,
            gid="descent",
            **clipping,
        )
    return _with_legend(ax)


def animate(
    results: Runs, loss: Callable[..., Any], data: Any = None, *, frames: int = 60, ax: Any = None
) -> Any:
    """[`path`][jaxgd.plot.path], drawn step by step. It returns a matplotlib animation."""
    from matplotlib.animation import FuncAnimation

    ax = path(results, loss, data, ax=ax)
    lines = {line: line.get_xydata().copy() for line in ax.lines if line.get_gid() == "descent"}
    longest = max(map(len, lines.values()))

    def draw(count: int) -> list[Any]:
        for line, points in lines.items():
            line.set_data(*points[:count].T)
        return list(lines)

    # Most of the movement is early, so later frames take more steps each.
    counts = np.unique(np.geomspace(1, longest, frames).round().astype(int))
    return FuncAnimation(ax.figure, draw, counts, interval=100)


def fit(x: Any, y: Any, predict: Callable[[Any], Any], *, ax: Any = None) -> Any:
    """One feature against the target, with the line of `predict`, which takes what `x` is."""
    ax, values = _axes(ax), np.asarray(x, float)
    if values.size != len(values):
        raise ValueError(f"x must hold one feature, but has shape {values.shape}.")
    line = np.linspace(values.min(), values.max(), 200)
    inputs = line.reshape(-1, *values.shape[1:])
    if hasattr(x, "columns"):
        inputs = type(x)({x.columns[0]: line})
    ax.scatter(values.ravel(), np.ravel(y), s=14, color="0.45")
    ax.plot(line, np.ravel(predict(inputs)))
    ax.set(
        xlabel=_text(getattr(x, "columns", [getattr(x, "name", "x")])[0]),
        ylabel=_text(getattr(y, "name", "y")),
    )
    return ax


def schedule(
    rate: Callable[[Any], Any], length: int, *, label: str | None = None, ax: Any = None
) -> Any:
    """A schedule over `length` steps, or epochs for [`by_epoch`][jaxgd.by_epoch]."""
    ax, counts = _axes(ax), np.unique(np.linspace(0, length, 2000).astype(np.int32))
    function = rate.schedule if isinstance(rate, by_epoch) else rate
    ax.plot(counts, jax.vmap(function)(counts), drawstyle="steps-post", label=_text(label or ""))
    ax.set(xlabel="epoch" if isinstance(rate, by_epoch) else "step", ylabel="learning rate")
    return _with_legend(ax)


def rate_test(test: RateTest, *, ax: Any = None) -> Any:
    """The curve of a [`learning_rate_test`][jaxgd.diagnostics.learning_rate_test]."""
    ax = _axes(ax)
    ax.plot(test.rates, _drawable(test.losses), ".-")
    ax.axvline(
        test.suggestion, color="0.4", linestyle=":", label=f"suggested: {test.suggestion:.2g}"
    )
    _frame_losses(ax, test.losses[test.losses <= test.losses[0]])
    _mark_diverged(ax, test.rates[~np.isfinite(test.losses)])
    ax.set(xscale="log", xlabel="learning rate", ylabel="loss")
    return _with_legend(ax)


def sweep(result: SweepResult, setting: str | None = None, *, ax: Any = None) -> Any:
    """Each run's final loss against one setting, by default the first that was varied."""
    setting = setting or next(iter(result.settings))
    if setting not in result.settings:
        raise ValueError(f"setting is {setting!r}, but the sweep varied {list(result.settings)}.")
    ax, values, losses = _axes(ax), np.asarray(result.settings[setting]), np.asarray(result.loss)
    diverged, best = result.status == Status.DIVERGED, result.best_index
    ax.plot(values[~diverged], losses[~diverged], "o", markersize=4)
    ax.plot(values[best], losses[best], "*", markersize=13, label="best")
    _frame_losses(ax, losses[~diverged])
    _mark_diverged(ax, values[diverged])
    ax.set(
        xscale=_scale_for(values),
        xlabel="start number" if setting == "start" else setting.replace("_", " "),
        ylabel="loss",
    )
    return _with_legend(ax)


def _axes(ax: Any, **kind: Any) -> Any:
    return pyplot.figure(layout="constrained").add_subplot(**kind) if ax is None else ax


def _text(label: Any) -> str:
    return str(label).replace("$", r"\$")


def _labelled(results: Runs) -> dict[str, Result]:
    if isinstance(results, SweepResult):
        settings = results.settings.items()
        describe = lambda run: ", ".join(f"{name}={at[run]:.3g}" for name, at in settings)
        pairs: Any = [(describe(run), results[run]) for run in range(len(results))]
    elif isinstance(results, Result):
        pairs = [("", results)]
    else:
        pairs = (
            results.items()
            if isinstance(results, Mapping)
            else ((f"run {n}", r) for n, r in enumerate(results))
        )
    note = lambda result: " (diverged)" * (result.status == Status.DIVERGED)
    return {(_text(label) + note(result)).strip(): result for label, result in pairs}


def _with_legend(ax: Any) -> Any:
    if 0 < len(ax.get_legend_handles_labels()[1]) <= 12:
        ax.legend()
    return ax


def _drawable(values: Any) -> np.ndarray:
    values = np.asarray(values, float)
    return np.where(np.abs(values) < 1e100, values, np.nan)


def _before_blow_up(result: Result, series: np.ndarray) -> np.ndarray:
    """The part of a run that the axes should frame."""
    if result.status != Status.DIVERGED:
        return series
    losses = result.history.loss
    sane = np.abs(losses - losses[:1]) <= 10 * np.abs(losses[:1])
    sane[:1] &= result._notes.exact  # a first epoch of many steps may already have blown up
    return series[: max(np.cumprod(sane).sum(), series.ndim - 1)]


def _scale_for(values: np.ndarray) -> str:
    return "log" if values.min() > 0 and values.max() > 20 * values.min() else "linear"


def _frame_losses(ax: Any, losses: np.ndarray) -> None:
    losses = losses[np.isfinite(losses)].astype(float)
    if not len(losses) or losses.min() == losses.max():
        return
    low, high, scale = losses.min(), losses.max(), _scale_for(losses)
    factor, margin = (
        (high / low) ** 0.05 if scale == "log" else 1,
        (high - low) * 0.05 * (scale != "log"),
    )
    ax.set_ylim(low / factor - margin, high * factor + margin)
    ax.set_yscale(scale)


def _mark_diverged(ax: Any, positions: np.ndarray) -> None:
    if len(positions):
        top = np.full(len(positions), 0.98)
        ax.plot(
            positions, top, "x", color="C3", transform=ax.get_xaxis_transform(), label="diverged"
        )


def _points(result: Result) -> np.ndarray:
    if result.history.params is None:
        raise ValueError("The run kept no path. Call minimize with path=True.")
    record = result._record
    columns = [
        np.reshape(leaf, (len(result.history), -1))
        for leaf in jax.tree.leaves(result.history.params)
    ]
    last = np.concatenate([np.ravel(leaf) for leaf in record.layout.natural(record.outcome.params)])
    if len(last) > 2:
        raise ValueError(
            f"A path can be drawn for one or two parameters, but there are {len(last)}."
        )
    return np.vstack([np.hstack(columns)] + [last] * (result.status != Status.DIVERGED))


def _ticks_around(points: np.ndarray) -> list[np.ndarray]:
    low, high = np.nanmin(points, 0), np.nanmax(points, 0)
    margin = 0.3 * np.where(high > low, high - low, 1)
    return [
        np.linspace(a, b, 400 if len(low) == 1 else 80) for a, b in zip(low - margin, high + margin)
    ]


def _height_function(loss: Callable[..., Any], result: Result, data: Any) -> tuple[Any, list[str]]:
    """The loss at rows of coordinates, and the name of each coordinate."""
    layout = result._record.layout
    frozen = layout.structure.unflatten([not isinstance(slot, Trained) for slot in layout.slots])
    call = Call(loss, result.params, data, constraints=Constraints(frozen=frozen))
    landscape = prepare(call).landscape()
    height = lambda x: landscape.loss.outputs(landscape.unflatten(x)).value
    values = jax.jit(lambda points: jax.lax.map(height, points, batch_size=16))
    names = [
        _text(slot.name + "".join(f"[{at}]" for at in index))
        for slot, leaf in zip(layout.trained, landscape.like)
        for index in np.ndindex(leaf.shape)
    ]
    return lambda points: _drawable(values(points.astype(landscape.dtype))), names

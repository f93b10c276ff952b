"""What `uncertainty` returns."""

import dataclasses
import functools
import html
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks as checks
from jaxgd._backend import like_xla
from jaxgd._data import devices
from jaxgd._objective.precision import full_precision
from jaxgd._optional import require
from jaxgd._trees import Tree
from jaxgd._uncertainty.entries import Entries, Names, Variation

_SHOWN = 40  # lines of a printed table


@dataclasses.dataclass(frozen=True)
class Basis:
    """How the errors were found. Arrays have a leading axis of runs."""

    kind: str
    is_many: bool
    freedom: np.ndarray
    failures: np.ndarray  # in words; empty for a run that has errors
    active: np.ndarray  # for each of `relations`
    relations: tuple[str, ...]
    clustered: bool


class Uncertainty:
    """Standard errors, from [`uncertainty`][jaxgd.uncertainty]. Printing it gives a table.

    For many runs, every array has a leading run axis, and `[i]` gives one run.

    Attributes:
        names: One for each number in `estimates`, in the order of `covariance`.
    """

    def __init__(self, entries: Entries, variation: Variation, basis: Basis, names: Names) -> None:
        self._entries, self._variation, self._basis = entries, variation, basis
        self.names: list[str] = entries.checked_names(names)

    @property
    def kind(self) -> str:
        """`"sandwich"`, `"residual"` or `"likelihood"`."""
        return self._basis.kind

    @property
    def estimates(self) -> Tree:
        """The parameters, or the values of the function given to `of`."""
        return self._tree(self._entries.values, lambda leaf: leaf)

    @functools.cached_property
    def standard_errors(self) -> Tree:
        """Shaped like `estimates`: 0 if frozen or fixed, NaN at a bound, inf if not identified."""
        return self._tree(self._errors, lambda leaf: np.zeros(np.shape(leaf)))

    @functools.cached_property
    def covariance(self) -> np.ndarray:
        """The matrix for `names`, with NaN for any pair of which one has no finite error."""
        factor, is_known = self._variation.sound, np.isfinite(self._errors)
        matrix = factor.mT @ self._variation.middle @ factor
        matrix = np.where(is_known[:, None] & is_known[..., None], (matrix + matrix.mT) / 2, np.nan)
        diagonal = np.arange(len(self.names))
        matrix[:, diagonal, diagonal] = self._errors**2
        return self._public(matrix)

    @property
    def notes(self) -> np.ndarray:
        """For each of `names`, why its error is not an ordinary one; or an empty string."""
        return self._public(self._notes)

    @property
    def failed(self) -> Any:
        """Whether each run has no standard errors. Its `notes` say why."""
        return self._public(self._basis.failures != "")

    @property
    def degrees_of_freedom(self) -> Any:
        """Of the t distribution behind intervals and p-values; infinite for the normal one."""
        return self._public(self._basis.freedom)

    def interval(self, level: float = 0.95) -> tuple[Tree, Tree]:
        """The lower and the upper ends of each Wald interval, both shaped like `estimates`."""
        lower, upper = self._ends(level)
        return self._tree(lower, lambda leaf: leaf), self._tree(upper, lambda leaf: leaf)

    def of(self, function: Callable[[Tree], Tree], names: Names = None) -> "Uncertainty":
        """The uncertainty of `function(estimates)`, by the delta method.

        It may return any pytree, such as a fitted curve on a grid.
        """
        entries, variation = self._entries, self._variation
        checks.function("function", function)
        moves = [variation.sound, variation.null, variation.held[:, None]]
        ends = np.cumsum([move.shape[1] for move in moves])

        def on_run(leaves: list[Any], directions: list[Any]) -> tuple[Tree, Tree]:
            def on_listed(*listed: Any) -> Tree:
                with checks.explaining_trace_errors("function"):
                    return jax.tree.map(_real, function(entries.rebuilt(leaves, listed)))

            push = lambda *moves: jax.jvp(on_listed, entries.listed_in(leaves), moves)
            return jax.vmap(push, out_axes=(None, 0))(*directions)

        with jax.enable_x64(entries.in_64_bits), full_precision(devices.default_platform()):
            directions = entries.split(np.concat(moves, axis=1), cast=True)
            values, changes = jax.device_get(jax.jit(jax.vmap(on_run))(entries.arrays, directions))
            outputs = Entries.of(values, "value")
        if not (leaves := jax.tree.leaves(changes)):
            raise TypeError(f"function must return numbers, but returned {values!r:.80}.")
        joined = np.concat([leaf.reshape(*leaf.shape[:2], -1) for leaf in leaves], 2, dtype=float)
        sound, null, held = np.split(joined, ends[:-1], axis=1)
        # With any error of its own, it is that of a fit in which the bounds are held.
        at_bound = (held[:, 0] != 0) & ~sound.any(1)
        derived = Variation(sound, null, variation.middle, held[:, 0], at_bound, np.array(""))
        return Uncertainty(outputs, derived, self._basis, names)

    def to_frame(self, level: float = 0.95) -> Any:
        """The table as a pandas DataFrame, indexed by name; for many runs, by run and name."""
        pandas = require("pandas", "pandas", "pandas")
        index = pandas.Index(self.names, name="name")
        if self._basis.is_many:
            runs = range(len(self._errors))
            index = pandas.MultiIndex.from_product([runs, index], names=["run", "name"])
        columns = {name: column.ravel() for name, column in self._columns(level).items()}
        return pandas.DataFrame(columns, index)

    def __getitem__(self, run: int) -> "Uncertainty":
        if not self._basis.is_many:
            raise TypeError("Only the uncertainty of many runs can be indexed. Use to_frame().")
        run, basis = range(len(self._errors))[run], self._basis
        cut = lambda array: array[run : run + 1] if array.ndim else array
        arrays = {name: cut(getattr(basis, name)) for name in ("freedom", "failures", "active")}
        basis = dataclasses.replace(basis, is_many=False, **arrays)
        variation = Variation(*map(cut, self._variation))
        return Uncertainty(self._entries.of_run(run), variation, basis, self.names)

    def __repr__(self) -> str:
        lines = self._lines()
        widths = [max(map(len, column)) for column in zip(*lines)]
        padded = (
            [name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), note]
            for name, *cells, note in lines
        )
        return "\n".join([*("  ".join(cells).rstrip() for cells in padded), self._caption()])

    def _repr_html_(self) -> str:
        cells = lambda tag, line: "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in line)
        header, *lines = self._lines()
        rows = [cells("th", header), *(cells("th", x[:1]) + cells("td", x[1:]) for x in lines)]
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table>{cells('caption', [self._caption()])}{body}</table>"

    @functools.cached_property
    def _errors(self) -> np.ndarray:
        variation = self._variation
        with like_xla():
            variances = ((variation.middle @ variation.sound) * variation.sound).sum(1)
            errors = np.where(variation.is_unidentified, np.inf, np.sqrt(np.maximum(variances, 0)))
        return np.where(variation.at_bound | (self._basis.failures != "")[:, None], np.nan, errors)

    @functools.cached_property
    def _notes(self) -> np.ndarray:
        variation, failures = self._variation, self._basis.failures[:, None]
        notes = np.empty(self._errors.shape, object)
        notes[...] = variation.notes
        notes[~variation.sound.any(1) & (notes != "frozen")] = "fixed"
        notes[variation.is_unidentified] = "not identified"
        notes[variation.at_bound] = "at bound"
        return np.where(failures == "", notes, failures)

    def _ends(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95, but is {level!r}.")
        from scipy import special  # JAX requires SciPy, which is slow to import

        freedom, places = np.unique(self._basis.freedom, return_inverse=True)
        tail = (1 - level) / 2
        quantiles = np.where(np.isinf(freedom), special.ndtri(tail), special.stdtrit(freedom, tail))
        margins = -quantiles[places, None] * self._errors
        return self._entries.values - margins, self._entries.values + margins

    def _columns(self, level: float) -> dict[str, np.ndarray]:
        from scipy import special

        values, errors, freedom = self._entries.values, self._errors, self._basis.freedom[:, None]
        lower, upper = self._ends(level)
        with like_xla():
            ratios = np.where(np.isfinite(errors) & (errors > 0), values / errors, np.nan)
        tails = special.ndtr(-abs(ratios)), special.stdtr(freedom, -abs(ratios))
        return {
            "estimate": values,
            "standard_error": errors,
            "statistic": ratios,
            "p_value": 2 * np.where(np.isinf(freedom), *tails),
            "lower": lower,
            "upper": upper,
            "note": self._notes,
        }

    def _lines(self) -> list[list[str]]:
        """The header and the first lines of the table, cell by cell."""
        *columns, notes = (column.ravel()[:_SHOWN] for column in self._columns(0.95).values())
        ratio = "t" if self.kind == "residual" else "z"
        lines = [["", "estimate", "std error", ratio, "p", "2.5%", "97.5%", ""]]
        for at, cells in enumerate(zip(*columns)):
            run, place = divmod(at, len(self.names))
            name = f"run {run}: {self.names[place]}" if self._basis.is_many else self.names[place]
            texts = map(format, cells, (".6g", ".4g", ".2f", ".2g", ".5g", ".5g"))
            lines.append([name, *("" if text == "nan" else text for text in texts), notes[at]])
        return lines

    def _caption(self) -> str:
        basis, hidden = self._basis, self._errors.size - _SHOWN
        parts = [f"{'Clustered' if basis.clustered else basis.kind.capitalize()} standard errors"]
        if basis.is_many:
            parts[0] += f" of {len(basis.failures):,} runs, of which {self.failed.sum():,} failed"
        elif basis.kind == "residual" and not self.failed:
            parts[0] += f", with {basis.freedom[0]:,.0f} degrees of freedom"
        if active := [name for name, held in zip(basis.relations, basis.active.T) if held.any()]:
            parts.append(f"Active constraints: {', '.join(active[:_SHOWN])}")
        if hidden > 0:
            parts.append(f"{hidden:,} more lines are in to_frame()")
        return ". ".join(parts) + "."

    def _tree(self, flat: np.ndarray, unlisted: Callable[[Any], Any]) -> Tree:
        return self._entries.as_tree(flat, unlisted, self._public)

    def _public(self, array: np.ndarray) -> Any:
        return array if self._basis.is_many else array[0]


def _real(leaf: Any) -> jax.Array:
    array = jnp.asarray(leaf)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"function must return real floats, but returned {array.dtype}.")
    return array

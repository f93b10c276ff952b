"""Data frames become plain arrays, matched by position. Their labels must agree with that."""

import itertools
from collections.abc import Hashable, Mapping
from typing import Any

Columns = tuple[Hashable, ...]


def index_of(leaf: object) -> Any | None:
    """The row labels of a pandas frame or series."""
    return getattr(leaf, "index", None) if hasattr(leaf, "iloc") else None


def refuse_reordered_rows(indexes: Mapping[str, Any]) -> None:
    """Indexes with different labels say nothing, as after `reset_index` on one of them."""
    for (first, one), (second, other) in itertools.combinations(indexes.items(), 2):
        if not one.equals(other) and one.isin(other).all() and other.isin(one).all():
            raise ValueError(
                f"{first} and {second} have the same index labels in another order, and rows are"
                " matched by position. Align them, as in y.loc[X.index], or pass .to_numpy() if"
                " the positions are right."
            )


def column_order(name: str, found: Columns, expected: Columns) -> list[int]:
    """The place in `found` of each of `expected`."""
    places = {label: at for at, label in enumerate(found)}
    if places.keys() != set(expected) or not len(places) == len(found) == len(expected):
        raise ValueError(
            f"{name} has the columns {list(found)!r:.200}, but the training data has"
            f" {list(expected)!r:.200}. Give it the same ones, or pass .to_numpy() to match them by"
            " position."
        )
    return [places[label] for label in expected]

"""From the `data` argument to rows that the loop can read."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxgd._data import devices
from jaxgd._data.dataset import Dataset, read_data, with_weights
from jaxgd._data.disk import ArrayReader
from jaxgd._data.loader import Loader, is_loader
from jaxgd._data.loader_rows import LoaderRows
from jaxgd._data.placement import Placement
from jaxgd._data.processes import refuse_differing
from jaxgd._data.rows import Rows
from jaxgd._data.streamed import Feed, Streamed
from jaxgd._staging.primitives import is_transformed

_ROWS_COMPARED = 4  # between processes: the two ends, and two more


@dataclasses.dataclass
class Source:
    dataset: Dataset
    loader: Loader | None = None
    feed: Feed | None = None
    _loader_rows: LoaderRows | None = None
    _overflows: bool = False

    @property
    def is_streamed(self) -> bool:
        return self._overflows or self.dataset.on_disk

    def stream_if_too_large(self, placement: Placement) -> None:
        """Rows that the device has no room for are read as those on disk are."""
        on_host = [leaf for leaf in self.dataset.leaves if isinstance(leaf, np.ndarray)]
        self._overflows = not is_transformed() and not placement.can_hold(on_host)

    @property
    def rereads_loader(self) -> bool:
        return self.loader is not None and not self.loader.one_shot

    @property
    def live_loader(self) -> Loader | None:
        """The loader, unless its rows have been copied to arrays."""
        return None if self.loader is None or self.loader.is_joined else self.loader

    def stop_reading(self) -> None:
        if self._loader_rows is not None:
            self._loader_rows.close()
        if self.feed is not None:
            self.feed.wait()

    def rows(self, placement: Placement, split: bool) -> Rows:
        dataset, mesh = self.dataset, placement.mesh
        if not self.is_streamed:
            return placement.resident(dataset.leaves, split)
        if self.live_loader is not None:
            self._loader_rows = LoaderRows(self.live_loader, placement)
            return self._loader_rows
        if devices.host() is None:
            raise ValueError(
                f"{dataset.names[0]} must be streamed, for which JAX needs its CPU backend too."
                " Add cpu to JAX_PLATFORMS, or give the data as a loader."
            )
        refuse_differing(mesh, self._outline(), f"their rows of {dataset.names[0]}")
        self.feed = Feed(ArrayReader(dataset), dataset.rows, mesh)
        handle, row = np.int32(self.feed.handle), tuple(dataset.shapes(None))
        return Streamed(handle, dataset.rows, row, placement.platform == "cpu", mesh)

    def _outline(self) -> Iterator[np.ndarray]:
        """Enough to tell other data on disk by, at the cost of a few reads."""
        yield np.array(rows := self.dataset.rows)
        for row in np.linspace(0, rows - 1, _ROWS_COMPARED).astype(int).tolist():
            yield from (np.asarray(leaf[row : row + 1]) for leaf in self.dataset.leaves)


def open_source(
    data: Any,
    loss: Callable[..., Any],
    label: str = "data",
    weights: Any = None,
    epochs: int | None = None,
    max_steps: int | None = None,
    done: int = 0,
    like: Dataset | None = None,
) -> Source:
    """Frames get the order of columns that they have in `like`."""
    if not is_loader(data, loss):
        dataset = read_data(data, label)
        dataset = dataset.with_columns_of(like or dataset)
        return Source(dataset if weights is None else with_weights(dataset, weights))
    if weights is not None:
        raise ValueError("weights cannot be matched to a loader's rows. Put them in its batches.")
    loader = Loader(data, label, epochs, max_steps, done, like)
    return Source(loader.dataset, loader)

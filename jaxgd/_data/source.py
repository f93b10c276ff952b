"""From the `data` argument to rows that the loop can read."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgd._data.dataset import Dataset, read_data, with_weights
from jaxgd._data.disk import ArrayReader
from jaxgd._data.loader import Loader, is_loader
from jaxgd._data.loader_rows import LoaderRows
from jaxgd._data.placement import Placement
from jaxgd._data.rows import Resident, Rows
from jaxgd._data.streamed import Feed, Streamed


@dataclasses.dataclass
class Source:
    dataset: Dataset
    loader: Loader | None = None
    feed: Feed | None = None
    _loader_rows: LoaderRows | None = None

    @property
    def is_streamed(self) -> bool:
        return self.dataset.on_disk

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
        dataset = self.dataset
        if not self.is_streamed:
            leaves = placement.put_rows(dataset.leaves, split) if dataset.leaves else []
            return Resident(leaves, placement.mesh)
        if placement.mesh is not None:
            raise ValueError(
                "Data on disk or from a loader runs on one device, but device= names several."
            )
        if self.live_loader is not None:
            self._loader_rows = LoaderRows(self.live_loader)
            return self._loader_rows
        self.feed = Feed(ArrayReader(dataset), dataset.rows)
        row = tuple(dataset.shapes(None))
        return Streamed(np.int32(self.feed.handle), dataset.rows, row, placement.platform == "cpu")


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

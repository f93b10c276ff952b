"""A checkpoint directory. docs/checkpoint-format.md describes what is in it."""

import glob
import hashlib
import json
import os
import re
import shutil
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd._checkpoint.migration import migrated
from jaxgd._optional import require
from jaxgd._warnings import outside_level

FORMAT = 2
_SAVE = re.compile(r"jaxgd-(\d{8})(\.partial.*)?")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]")  # pathlib turns gs:// into gs:/


class Saved(NamedTuple):
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]


class Store:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        if _URL.match(os.fspath(directory)):
            raise ValueError(
                f"A checkpoint must be a local directory, but {os.fspath(directory)!r} is a URL."
                " Mount the storage, or copy the directory to and from it."
            )
        self._orbax = require("orbax.checkpoint", "orbax-checkpoint", "checkpoint")
        self.directory = Path(directory).expanduser().absolute()
        self._last_good: Path | None = None
        self._known: set[Path] = set()  # saves that were found at first, or written since

    def newest(self) -> Saved | None:
        """The newest save that is whole. It changes nothing on disk."""
        if self.directory.is_file():
            raise ValueError(f"checkpoint must be a directory, but {self.directory} is a file.")
        entries = sorted(self.directory.iterdir()) if self.directory.exists() else []
        if others := [
            e.name for e in entries if not _SAVE.fullmatch(e.name) and e.name != ".DS_Store"
        ]:
            raise ValueError(
                f"The checkpoint directory {self.directory} holds other files, such as"
                f" {others[0]!r}. Give an empty or a new directory."
            )
        damaged, self._known = [], set(entries)
        for path in reversed([entry for entry in self._saves() if ".partial" not in entry.name]):
            if (saved := self._read(path)) is None:
                damaged.append(path.name)
                continue
            if damaged:
                message = f"The checkpoint {damaged[0]} is damaged; using the earlier {path.name}."
                warnings.warn(message, stacklevel=outside_level())
            self._last_good = path
            return saved
        if damaged:
            raise ValueError(
                f"Every checkpoint in {self.directory} is damaged ({', '.join(damaged)}). Restore"
                " one from a copy, or start again in a new directory."
            )
        return None

    def write(self, saved: Saved) -> None:
        """Adds a save, and only then removes all but the one before it."""
        earlier = self._saves()
        if not self._known.issuperset(earlier):
            raise FileExistsError(
                f"Another run has saved to {self.directory} since this one began. Its checkpoints"
                " are untouched; give each running job a directory of its own."
            )
        number = 1 + max((int(path.name[6:14]) for path in earlier), default=0)
        path = self.directory / f"jaxgd-{number:08}"
        partial = path.with_name(path.name + ".partial")
        self.directory.mkdir(parents=True, exist_ok=True)
        self._known |= {path, partial}
        try:
            with self._checkpointer() as checkpointer:
                checkpointer.save(partial, _packed(saved))
            partial.rename(path)
        except (OSError, ValueError) as error:  # Orbax reports a full disk as either
            for leftover in self.directory.glob(partial.name + "*"):
                shutil.rmtree(leftover, ignore_errors=True)
            raise OSError(
                f"Could not save to {self.directory}: {error}\nEarlier checkpoints are intact, and"
                " the same call will continue from the last."
            ) from error
        for old in earlier:
            if old != self._last_good:
                shutil.rmtree(old)
        self._last_good = path

    def _saves(self) -> list[Path]:
        return sorted(path for path in self.directory.glob("jaxgd-*") if _SAVE.fullmatch(path.name))

    def _checkpointer(self) -> Any:
        # Each process works alone: the state is replicated, and only the first one writes.
        me = jax.process_index()
        alone = self._orbax.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        # To finish a save in its OCDBT layout, Orbax reads the path as a glob pattern.
        is_literal = glob.escape(str(self.directory)) == str(self.directory)
        handler = self._orbax.PyTreeCheckpointHandler(
            use_ocdbt=is_literal, multiprocessing_options=alone
        )
        return self._orbax.Checkpointer(handler, multiprocessing_options=alone)

    def _read(self, path: Path) -> Saved | None:
        try:
            with self._checkpointer() as checkpointer:
                tree = checkpointer.restore(path)
            header = json.loads(tree["header"].tobytes())
        except PermissionError:
            raise
        except Exception:  # damage surfaces as many kinds of error
            return None
        if header["format"] > FORMAT:
            raise ValueError(
                f"{path} has checkpoint format {header['format']}, and this jaxgd"
                f" reads up to {FORMAT}. Upgrade jaxgd."
            )
        if hashlib.sha256(tree["values"]).hexdigest() != header["sha256"]:
            return None
        arrays = {
            name: np.ndarray(shape, dtype, tree["values"], offset).copy()
            for name, (dtype, shape, offset) in header["arrays"].items()
        }
        return Saved(header, migrated(header, arrays))


def _packed(saved: Saved) -> dict[str, np.ndarray]:
    """Two byte arrays: Orbax takes milliseconds for each array, and refuses empty ones."""
    index, offset = {}, 0
    for name, array in saved.arrays.items():
        index[name], offset = (array.dtype.name, array.shape, offset), offset + array.nbytes
    values = np.concatenate([array.ravel().view(np.uint8) for array in saved.arrays.values()])
    header = {"format": FORMAT, "sha256": hashlib.sha256(values).hexdigest(), "arrays": index}
    return {
        "header": np.frombuffer(json.dumps(saved.header | header).encode(), np.uint8),
        "values": values,
    }

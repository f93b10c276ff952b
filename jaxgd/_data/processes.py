"""What the processes of a run on several hosts tell each other. All must ask at the same point."""

import zlib
from collections.abc import Iterable

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike


def spans_processes(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def share_of(mesh: Mesh | None) -> tuple[int, int]:
    """This process's number, and how many share the work."""
    return (jax.process_index(), jax.process_count()) if spans_processes(mesh) else (0, 1)


def gathered(mesh: Mesh | None, value: np.ndarray | np.generic) -> np.ndarray:
    """Every process's value, along a new first axis."""
    if not spans_processes(mesh):
        return np.asarray(value)[None]
    from jax.experimental import multihost_utils

    with jax.ensure_compile_time_eval():
        return multihost_utils.process_allgather(value)


def least(mesh: Mesh | None, value: int) -> int:
    return int(gathered(mesh, np.int32(value)).min()) if spans_processes(mesh) else value


def refuse_differing(mesh: Mesh | None, arrays: Iterable[ArrayLike], what: str) -> None:
    """Each process places a share of what it takes to be the same. Otherwise nothing would tell."""
    if not spans_processes(mesh):
        return
    checksum = 0
    for array in map(np.asarray, arrays):
        checksum = zlib.crc32(f"{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.ravel().view(np.uint8).data, checksum)
    checksums = gathered(mesh, np.uint32(checksum))
    if (others := np.flatnonzero(checksums != checksums[0])).size:
        raise ValueError(
            f"Processes 0 and {others[0]} differ in {what}. Give every process the same arguments"
            " and all the data, in the same order: seed what is random, and do not divide the data"
            " among them. jaxgd gives each its share."
        )

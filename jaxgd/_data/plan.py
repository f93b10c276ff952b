"""Choices that affect only speed and memory, made from shapes and estimated cost."""

import math
from typing import NamedTuple

from jaxgd._data.batching import Batching
from jaxgd._data.chunking import Chunking, even_share
from jaxgd._data.rows import WIDE_ROW

KB, MB = 2**10, 2**20
SMALLEST_TABLE = 2**15  # elements; a smaller leaf is updated whole in a few microseconds


class RowCost(NamedTuple):
    data_bytes: int
    working_bytes: float  # of the largest intermediate value
    flops: float
    parameters: int


def block_length(
    batching: Batching, row_bytes: int, platform: str, streamed: bool, prefetched: bool
) -> int:
    """Batches to gather at once: enough to overlap the reads, few enough to stay in cache."""
    if streamed:
        rows = 8 * MB // max(row_bytes, 16)
    elif platform == "cpu" and prefetched:
        rows = 1024  # the addresses of more rows' pages would not stay in the TLB
    elif platform == "cpu":
        rows = 8192 if row_bytes >= WIDE_ROW else min(8192, 2 * MB // max(row_bytes, 1))
    else:
        rows = min(2**16, 32 * MB // max(row_bytes, 1))
    blocks = -(-batching.steps // max(1, rows // batching.size))
    return -(-batching.steps // blocks)


def loader_block(batch_bytes: int, batches: int) -> int:
    """Batches to hand to one call: enough to hide its cost, few enough to stay in cache."""
    return max(1, min(batches, 256, 2 * MB // max(batch_bytes, 1)))


def chunking(rows: int, cost: RowCost, platform: str) -> Chunking:
    """For a loss whose rows are independent."""
    per_row = int(cost.data_bytes + cost.working_bytes)
    fewest = max(256, 16 * cost.parameters // per_row)  # each chunk adds up a whole gradient
    if platform != "cpu":
        return Chunking(max(fewest, 1024 * MB // per_row))
    # The gradient reads its rows twice. If that is what it waits for, make the second a cache hit.
    bound_by_reading = cost.flops <= 4 * cost.data_bytes
    # Narrow rows' intermediates count too. Below this size, the longer compile is seldom repaid.
    large = rows * max(cost.data_bytes, 64) >= 128 * MB
    if bound_by_reading and large and cost.data_bytes <= 8 * KB and cost.parameters <= 8192:
        return Chunking(max(8, 256 * KB // cost.data_bytes // 8 * 8), together=16)
    # Cutting copies each chunk, which is a loss if little is computed from it.
    if rows * (cost.working_bytes if bound_by_reading else per_row) <= 32 * MB:
        return Chunking(rows)
    return Chunking(max(fewest, 2 * MB // per_row), together=2)


def jacobian_chunk(rows: int, cost: RowCost, platform: str) -> int | None:
    """Rows whose Jacobian stays in a CPU's cache, if a fit of few parameters has many more."""
    if platform != "cpu" or cost.parameters > 64:
        return None
    most = max(256, int(512 * KB / (cost.data_bytes + 2 * cost.parameters * cost.working_bytes)))
    return even_share(rows, most) if rows >= 4 * most else None


def measuring_chunk(rows: int, batch_size: int, cost: RowCost, platform: str) -> int:
    """For independent rows in a mini-batch run, whose batch may be all that memory holds."""
    # Chunks issued together are slow to compile, which one last pass does not repay.
    size = chunking(rows, cost, platform).merged(rows).size or rows
    room = (64 if platform == "cpu" else 1024) * MB
    return min(size, max(batch_size, int(room / max(cost.working_bytes, 1))))


def batches_at_once(batch_size: int, cost: RowCost, platform: str, streamed: bool) -> int:
    """When a loss is measured batch by batch."""
    room = (8 if streamed else 1 if platform == "cpu" else 64) * MB
    room = max(
        room, min(int(16 * cost.flops), 16 * MB)
    )  # each pass repacks the weights that it uses
    return max(1, int(room / (batch_size * (cost.data_bytes + cost.working_bytes + 1))))


def vectorizes_gradients(batch_size: int, cost: RowCost) -> bool:
    """A loop over small batches is mostly overhead. But `vmap` holds a gradient for each."""
    return cost.parameters <= batch_size * (cost.data_bytes + cost.working_bytes)


def streamed_chunk(batch_size: int, cost: RowCost) -> int:
    return max(batch_size, 8 * MB // int(cost.data_bytes + cost.working_bytes + 1), 1)


def updates_by_rows(table: tuple[int, ...], rows_read: int) -> bool:
    """Reading, merging and writing a row costs about as much as updating eight in order."""
    return math.prod(table) >= SMALLEST_TABLE and table[0] >= 8 * rows_read


def belongs_on_host(step_flops: float) -> bool:
    """A step this small ends on a CPU before a GPU has launched its kernels."""
    return step_flops <= 4000


def compiles_last_step_apart(step_flops: float) -> bool:
    """XLA makes one kernel of a tiny hot loop, but not of one that also hands on its gradient."""
    return step_flops <= 2048


def steps_serially(batch_size: int, step_flops: float) -> bool:
    """XLA hands a crowd of ready kernels to another thread, which takes longer than such a step."""
    return batch_size == 1 and step_flops <= 2**15


def is_large(parameters: int) -> bool:
    """Past the cache, where each further copy of the parameters costs time as well as memory."""
    return parameters >= 2**20


def keeps_books_on_host(platform: str, parameters: int) -> bool:
    """A CPU's arrays are the host's already. From a GPU, only small ones are worth fetching."""
    return platform == "cpu" or parameters <= 2**14


def does_algebra_on_host(parameters: int, leaves: int) -> bool:
    """XLA does long vectors' algebra twice as fast as NumPy, but compiles many leaves slowly."""
    return parameters <= 2**15 or leaves > 32


def saves_memory(parameters: int) -> bool:
    """Past this, a full-batch search's working copies of the parameters near a gigabyte."""
    return parameters > 2**21


def unrolling(platform: str, steps: int, step_flops: float) -> int:
    """A GPU loop waits for the host on each trip. Unrolling takes seconds, so it must be earned."""
    return 16 if platform != "cpu" and steps >= 50_000 and step_flops <= 1e8 else 1

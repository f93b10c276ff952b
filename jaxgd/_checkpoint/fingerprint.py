"""What a pass over a loader holds, whatever the order of its rows."""

import math
from typing import NamedTuple

import numpy as np

from jaxgd._data.loader import Loader
from jaxgd._data.loader_rows import LoaderRows

_SAMPLE = 256


class Fingerprint(NamedTuple):
    rows: int
    sums: list[int]  # of the rows' hashes: for each leaf, and then for all of them together
    sample: list[int]  # the least hashes of whole rows, which passes with like rows mostly share


def fingerprint(loader: Loader) -> Fingerprint:
    rows, sums, sample = 0, np.zeros(len(loader.dtypes) + 1, np.uint64), np.zeros(0, np.uint64)
    for stack in LoaderRows(loader).to_measure():
        count = stack.filled * stack.shapes[0][0]
        hashes = [_row_hashes(leaf[: stack.filled].reshape(count, -1)) for leaf in stack.leaves]
        whole = _row_hashes(np.stack(hashes, axis=1))
        rows, sums = rows + count, sums + np.sum([*hashes, whole], axis=1)
        sample = np.union1d(sample, whole)[:_SAMPLE]
    return Fingerprint(rows, sums.tolist(), sample.tolist())


def shares_fewer_rows(sample: list[int], other: list[int], again: list[int]) -> bool:
    """Whether `other` has less in common with `sample` than `again` has, beyond chance."""
    with_other, with_again = (len(set(sample) & set(each)) for each in (other, again))
    # Two binomial counts differ by a standard deviation of at most sqrt(n / 2).
    return with_again - with_other > 4 * math.sqrt(len(sample) / 2)


def _row_hashes(rows: np.ndarray) -> np.ndarray:
    """Zeros at the end of a row change nothing, as its padding may vary."""
    words = rows.view(f"u{min(rows.itemsize, 4)}")
    return _mix(words @ (_mix(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | 1))


def _mix(bits: np.ndarray) -> np.ndarray:
    """A bijection of uint64 in which every input bit affects every output bit."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)

"""Centres and scales the columns of an estimator's table."""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse

from jaxgd._data.buffers import converted

_SAMPLED_ROWS = 10_000
_ROUNDING = 8  # machine epsilons: a column that varies by less is constant


@dataclasses.dataclass(frozen=True)
class Scaling:
    """It sets only the conditioning, never the answer, so a sample of the rows is enough."""

    centre: np.ndarray
    spread: np.ndarray
    noise: np.ndarray  # for a constant column, the deviation that is only rounding; otherwise 0

    @classmethod
    def of(cls, table: Any, weights: np.ndarray | None, centred: bool, l2: float = 0) -> "Scaling":
        rows = np.arange(table.shape[0]) if weights is None else np.flatnonzero(weights)
        if sparse.issparse(table):
            centre, noise = np.zeros((2, table.shape[1]))
            shares = np.ones(table.shape[0]) if weights is None else weights
            variance = shares @ table.astype(float).power(2) / shares.sum()
            # Centring would fill a column in, so only those that are full and constant get it.
            full = np.flatnonzero(np.bincount(table.indices) >= table.shape[0])
            if full.size:
                dense = cls.of(table[:, full].toarray(), weights, centred)
                centre[full], noise[full] = dense.centre * (dense.noise > 0), dense.noise
                variance[noise > 0] = 0
        else:
            sampled = rows
            if len(rows) > _SAMPLED_ROWS:
                sampled = np.random.default_rng(0).choice(rows, _SAMPLED_ROWS, replace=False)
            sample = table[sampled].astype(float)
            mean = lambda x: np.average(x, 0, None if weights is None else weights[sampled])
            centre = (sample[0] + mean(sample - sample[0])) * centred  # exact for a constant
            eps = np.finfo(np.float32 if table.dtype == np.float32 else float).eps
            noise = _ROUNDING * float(eps) * abs(centre)
            is_constant = abs(sample - centre).max(0) <= noise
            variance = np.where(is_constant, 0, mean((sample - centre) ** 2))
            noise = noise * is_constant
        return cls(centre, np.where(variance > 0, np.sqrt(variance + l2), 1.0), noise)

    def apply(self, table: Any, dtype: Any) -> Any:
        has_noise = self.noise.any()
        if sparse.issparse(table):
            if has_noise:
                ones = sparse.csr_array(np.ones((table.shape[0], 1)))
                table = sparse.csr_array(table - ones @ sparse.csr_array(self.centre[None]))
                table.data[abs(table.data) <= self.noise[table.indices]] = 0
                table.eliminate_zeros()
            values = (table.data / self.spread[table.indices]).astype(dtype, copy=False)
            # SciPy sorts indices in place, so the user's must not be shared.
            return sparse.csr_array(
                (values, table.indices.copy(), table.indptr.copy()), table.shape
            )

        def standardise(copy: np.ndarray, rows: np.ndarray) -> None:
            np.subtract(rows, self.centre, out=copy)
            if has_noise:  # not the whole column: other rows than the sampled ones may vary
                copy[abs(copy) <= self.noise] = 0
            np.divide(copy, self.spread, out=copy)

        return converted(table, dtype, standardise)

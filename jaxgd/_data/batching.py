"""How an epoch is cut into steps."""

import dataclasses
import math

import jax


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Batching:
    """The three modes differ in nothing else."""

    rows: int
    size: int
    shuffle: bool = True
    drop_last: bool = False
    block: int = 1  # batches gathered at once, which hides the latency of reading random rows
    last_apart: bool = False  # even if its batch is not short

    @property
    def is_full(self) -> bool:
        return self.size == self.rows

    @property
    def steps(self) -> int:
        return self.rows // self.size if self.drop_last else -(-self.rows // self.size)

    @property
    def summed_together(self) -> int:
        """Steps whose losses are added up apart: whole blocks, and about the root of an epoch."""
        return self.block * max(1, math.isqrt(self.steps) // self.block)

    @property
    def hot_steps(self) -> int:
        """The steps of the hot loop: all of them, unless the last is compiled apart."""
        return self.steps - (self.last_apart or self.last_size < self.size)

    @property
    def last_size(self) -> int:
        return min(self.size, self.rows - (self.steps - 1) * self.size)

"""Compiles one equation for any number of runs, which it takes a small block at a time.

The count is an argument, so the shrinking sets of runs that a sweep meets share one program, and
a block's intermediate values stay in cache.
"""

import enum
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from jaxgd._staging import primitives
from jaxgd._staging.cache import Effort
from jaxgd._staging.gathering import take
from jaxgd._staging.per_run import PerRun, of_runs
from jaxgd._staging.primitives import shape
from jaxgd._staging.threads import compiling
from jaxgd._trees import Leaves

_BLOCK_ELEMENTS, _LARGEST_BLOCK = 2**13, 64  # in its widest value; and runs
_CALL_ELEMENTS = 2**16  # in the buffers of one call, which even a lone run pays to copy


class Kind(enum.Enum):
    """Where an operand is."""

    HOST = 0  # a NumPy array with the runs on its last axis
    SHARED = 1  # a JAX array, the same for all runs
    TABLE = 2  # a `PerRun` of a JAX array, which is read in place


class InBlocks:
    """Its results are of the kind `HOST`."""

    def __init__(self, jaxpr: Jaxpr, evaluate: Callable[..., Leaves], kinds: Sequence[Kind]):
        self._evaluate, self._kinds = evaluate, kinds
        self._inputs: Leaves = [var.aval for var in jaxpr.invars]
        self._outputs: Leaves = [var.aval for var in jaxpr.outvars]
        values = (var for eqn in primitives.equations(jaxpr) for var in eqn.outvars)
        widest = max((math.prod(shape(var)) for var in values), default=1)
        self._block = min(_LARGEST_BLOCK, _power_of_two(_BLOCK_ELEMENTS / max(widest, 1)))
        carried = [aval for aval, kind in zip(self._inputs, kinds) if kind is Kind.HOST]
        elements = sum(aval.size for aval in carried + self._outputs)
        self._capacity = max(self._block, _power_of_two(_CALL_ELEMENTS / max(elements, 1)))
        # LLVM's further passes take a quarter of the compile, and gain nothing here.
        self._program = jax.jit(self._on_blocks, compiler_options=dict(Effort.LIGHT.value))
        self._compiling: threading.Thread | None = None

    def compile_ahead(self, operands: Sequence[Any]) -> None:
        """While Python traces something else. Operands of the kind `HOST` may be None."""
        one = np.zeros(1, np.int32)
        stand_in = lambda x, aval: np.zeros((1,) * (aval.ndim + 1), aval.dtype) if x is None else x
        operands = of_runs(list(map(stand_in, operands, self._inputs)), one)
        self._compiling = compiling(self._program.lower(*self._arguments(operands, 0, 1)))

    def __call__(self, *operands: Any) -> list[np.ndarray]:
        arrays = [x.index if isinstance(x, PerRun) else x for x in operands]
        varying = [x for x, kind in zip(arrays, self._kinds) if kind is not Kind.SHARED]
        count = max((x.shape[-1] for x in varying), default=1)
        spans = [(at, min(self._capacity, count - at)) for at in range(0, count, self._capacity)]
        if self._compiling is not None:
            self._compiling.join()
        calls = [self._program(*self._arguments(operands, *span)) for span in spans]
        parts = [[np.asarray(x)[..., :size] for x in call] for call, (_, size) in zip(calls, spans)]
        return parts[0] if len(parts) == 1 else [np.concatenate(x, -1) for x in zip(*parts)]

    def _arguments(self, operands: Sequence[Any], first: int, size: int) -> Leaves:
        def padded(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
            buffer = np.empty((*shape, self._capacity), x.dtype)
            buffer[..., :size] = x if x.shape[-1] == 1 else x[..., first : first + size]
            # The last block is filled with a real run, on which any loop is known to end.
            buffer[..., size : size + self._block] = buffer[..., :1]
            return buffer

        def argument(x: Any, kind: Kind, aval: Any) -> Any:
            if kind is Kind.TABLE:
                return x.table, padded(x.index.astype(np.int32, copy=False), ())
            return x if kind is Kind.SHARED else padded(x, aval.shape)

        return [np.int32(size), *map(argument, operands, self._kinds, self._inputs)]

    def _on_blocks(self, count: jax.Array, *arguments: Any) -> Leaves:
        block = self._block
        axes = [None if kind is Kind.SHARED else -1 for kind in self._kinds]

        def step(number: jax.Array, results: Leaves) -> Leaves:
            at = number * block
            cut = lambda x: jax.lax.dynamic_slice_in_dim(
                x, at, block, -1, allow_negative_indices=False
            )

            def operand(x: Any, kind: Kind) -> jax.Array:
                if kind is Kind.TABLE:
                    return jnp.moveaxis(take(x[0], cut(x[1])), 0, -1)
                return x if kind is Kind.SHARED else cut(x)

            operands = map(operand, arguments, self._kinds)
            found = jax.vmap(self._evaluate, axes, -1, axis_size=block)(*operands)
            put = lambda x, new: jax.lax.dynamic_update_slice_in_dim(
                x, new, at, -1, allow_negative_indices=False
            )
            return list(map(put, results, found))

        empty = [jnp.zeros((*aval.shape, self._capacity), aval.dtype) for aval in self._outputs]
        return jax.lax.fori_loop(np.int32(0), (count + block - 1) // block, step, empty)


def _power_of_two(most: float) -> int:
    return 2 ** max(0, math.floor(math.log2(most)))

"""Bounded caches, so that a process can make any number of different calls."""

import dataclasses
import enum
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax

from jaxgd._staging.settings import lenient
from jaxgd._staging.threads import compiling


class RecentlyUsed[T]:
    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            value = self._entries.pop(key) if key in self._entries else make()
            self._entries[key] = value
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
            return value


class Effort(enum.Enum):
    """Options for the compiler. JAX takes none for a call under a transformation."""

    USUAL = None
    # LLVM's optimizer takes nearly half of a compile, and saves a tiny program only microseconds.
    NONE = (("xla_backend_optimization_level", 0),)
    # Loops of 33 to 75 elements stay vectorized, where more effort unrolls them into scalar code.
    LIGHT = (("xla_backend_optimization_level", 1),)
    # The same, with kernels ordered to share buffers, so that few at a time are ready to run.
    SERIAL = (*LIGHT, ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"))
    # These passes keep a value for reuse, which for long vectors doubles the working memory.
    LEAN = (("xla_disable_hlo_passes", "while-loop-invariant-code-motion,cse"),)


@dataclasses.dataclass
class _Program:
    jitted: Any
    is_new: bool = True
    compiling: threading.Thread | None = None


_programs: RecentlyUsed[_Program] = RecentlyUsed(128)


class bound[T]:
    """`function` compiled, with its first arguments given. They are flattened just once.

    With `donate`, a call may overwrite the JAX arrays in its own first argument. Executables are
    dropped once long unused.
    """

    def __init__(
        self,
        function: Callable[..., T],
        *fixed: Any,
        donate: bool = False,
        effort: Effort = Effort.USUAL,
    ) -> None:
        self._leaves, structure = jax.tree.flatten(fixed)
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in self._leaves)

        def make() -> _Program:
            def program(leaves: list[Any], *rest: Any) -> T:
                return function(*jax.tree.unflatten(structure, leaves), *rest)

            program.__name__ = function.__name__
            options = effort.value and dict(effort.value)
            donated = (1,) if donate else ()
            return _Program(jax.jit(program, donate_argnums=donated, compiler_options=options))

        self._program = _programs.get((function, donate, effort, structure, shapes), make)

    @property
    def is_new(self) -> bool:
        return self._program.is_new

    def __call__(self, *rest: Any) -> T:
        program = self._program
        if (thread := program.compiling) is not None:
            thread.join()
        program.is_new, program.compiling = False, None
        with lenient():
            return program.jitted(self._leaves, *rest)

    def compile_ahead(self, *rest: Any) -> None:
        """Starts compiling for a call that is sure to come, while Python traces something else."""
        program = self._program
        if not program.is_new:
            return
        with lenient():  # here, as settings belong to a thread
            lowered = program.jitted.lower(self._leaves, *rest)
        program.is_new, program.compiling = False, compiling(lowered)


def compiled[F: Callable[..., Any]](function: F) -> F:
    """`jax.jit`, through the same bounded cache."""
    return cast(F, functools.wraps(function)(lambda *args: bound(function, *args)()))

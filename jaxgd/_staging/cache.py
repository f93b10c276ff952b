"""Bounded caches, so that a process can make any number of different calls."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar, cast

import jax

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class RecentlyUsed(Generic[T]):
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


_programs: RecentlyUsed[Callable[..., Any]] = RecentlyUsed(128)


def compiled(function: F) -> F:
    """`jax.jit`, except that executables are dropped once they have gone unused for long."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)

        def program(*leaves: Any) -> Any:
            return function(*jax.tree.unflatten(structure, leaves))

        program.__name__ = function.__name__
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        return _programs.get((function, structure, shapes), lambda: jax.jit(program))(*leaves)

    return cast(F, call)

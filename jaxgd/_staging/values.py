"""Keys for Python values, found by reading what they hold.

A library's code is taken not to change, so its closures and objects are the same whenever they
hold the same things. The user's code can read anything, so it has no such key.
"""

import enum
import functools
import hashlib
import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Effect, Jaxpr, Primitive

from jaxgd._backend import is_key
from jaxgd._staging import primitives


class Keyed:
    """Marks a class whose `==` already accounts for all that it holds."""


class Key(Keyed):
    """A nested tuple, hashed once."""

    def __init__(self, *parts: Hashable) -> None:
        self.parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Key):
            return False
        if self.parts is not other.parts and self.parts == other.parts:
            self.parts = other.parts  # so that the next comparison is immediate
        return self.parts is other.parts


class Unreadable(Exception):
    """A value holds something that a key cannot account for."""


class Identity:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value


def array_key(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer) or not isinstance(value, jax.Array | np.ndarray):
        raise Unreadable
    array = np.ascontiguousarray(jax.random.key_data(value) if is_key(value) else value)
    return value.dtype, value.shape, hashlib.sha1(array.reshape(-1).view(np.uint8)).digest()


_COMPARED = (
    *(str, bytes, types.NoneType, types.EllipsisType, enum.Enum, np.dtype, Keyed),
    *(jax.core.AbstractValue, jax.ShapeDtypeStruct, Primitive, Effect, jax.Device),
    *(jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.AbstractMesh, jax.P),
)
_NUMBERS = (int, float, complex, np.generic)


@functools.lru_cache(1024)
def _is_compared(kind: type) -> bool:
    """Whether `==` tells all there is to know."""
    return kind in (int, object) or issubclass(kind, _COMPARED) or primitives.is_placeholder(kind)


class Reader:
    """Reads the code and objects of `libraries`.

    `jaxpr` keys the jaxprs that it meets, and `other` whatever it cannot read. Either may raise
    `Unreadable`.
    """

    def __init__(
        self,
        libraries: Collection[str],
        jaxpr: Callable[[Jaxpr | ClosedJaxpr], Hashable],
        other: Callable[[Any], Hashable],
    ) -> None:
        self._libraries, self._jaxpr, self._other = libraries, jaxpr, other
        self._enclosing: dict[int, int] = {}

    def key(self, value: Any) -> Hashable:
        kind: type = type(value)
        if _is_compared(kind):
            return value
        if kind is TypeVar:  # which a generic function's closures hold, for their annotations
            return kind
        if isinstance(value, tuple):
            return kind, *map(self.key, value)
        if kind is Jaxpr or kind is ClosedJaxpr:
            return self._jaxpr(value)
        if isinstance(value, _NUMBERS):  # `==` confuses 0.0 with -0.0, and 1 with 1.0
            return kind, repr(value)
        if id(value) in self._enclosing:
            return "cycle", self._enclosing[id(value)]
        self._enclosing[id(value)] = len(self._enclosing)
        try:
            return self._composite(value)
        finally:
            del self._enclosing[id(value)]

    def _composite(self, value: Any) -> Hashable:
        kind: type = type(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind in (list, set, frozenset):
            return kind, *map(self.key, value)
        if kind is dict:
            return kind, *(self.key(item) for item in value.items() if item[0] != "__annotations__")
        if kind is slice:
            return kind, self.key((value.start, value.stop, value.step))
        if isinstance(value, jax.tree_util.PyTreeDef):
            return kind, self.key(value.node_data()), *map(self.key, value.children())
        if (inner := primitives.contents(value)) is not value:
            return kind, self.key(inner)
        if isinstance(value, type):
            known = self._owns(value.__module__) or self._is_data(value)
            return value if known else self._other(value)
        if self._is_library_global(value) or (
            kind is types.ModuleType and self._owns(value.__name__)
        ):
            return Identity(value)
        if isinstance(value, jax.Array | jax.Ref | functools.partial):
            return self._other(value)
        return self._instance(value) if self._owns(kind.__module__) else self._other(value)

    def _function(self, function: types.FunctionType) -> Hashable:
        module = function.__globals__.get("__name__", "")
        if not self._owns(module):
            return self._other(function)
        if "<locals>" not in function.__qualname__ and self._is_library_global(function):
            return function
        inert = primitives.INERT_VARIABLES.get(module, ())
        cells = zip(function.__code__.co_freevars, function.__closure__ or ())
        try:
            captured = [cell.cell_contents for name, cell in cells if name not in inert]
        except ValueError:  # a variable that was never assigned
            return self._other(function)
        held = (*captured, function.__defaults__, function.__kwdefaults__)
        return function.__code__, *map(self.key, held)

    def _instance(self, value: Any) -> Hashable:
        """By what `pickle` would save, which refuses an object whose state it cannot see."""
        try:
            saved = value.__reduce_ex__(4)
        except Exception:
            return self._other(value)
        if isinstance(saved, str):
            return self._other(value)
        parts = (list(part) if isinstance(part, Iterator) else part for part in saved[1:])
        return type(value), *map(self.key, parts)

    def _owns(self, module: object) -> bool:
        return isinstance(module, str) and module.partition(".")[0] in self._libraries

    def _is_library_global(self, value: Any) -> bool:
        module = getattr(value, "__module__", "")
        if not callable(value) or not self._owns(module) or module not in sys.modules:
            return False
        return vars(sys.modules[module]).get(getattr(value, "__name__", "")) is value

    def _is_data(self, kind: type) -> bool:
        """Whether a class has no code that a library would call: it implements no interface."""
        return not any(
            "__call__" in vars(base)
            or (self._owns(base.__module__) and getattr(base, "__abstractmethods__", None))
            for base in kind.__mro__
        )

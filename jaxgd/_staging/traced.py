"""A function as data: its operations are static, and the numbers it captured are leaves."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Literal, Var

from jaxgd._staging.keys import Key, jaxpr_key
from jaxgd._trees import Leaves, Tree, pytree, shapes_of, static

# Numbers that are part of a formula more often than a setting, and that XLA simplifies away.
FORMULA_CONSTANTS = (0.0, 1.0, -1.0, 2.0, 0.5, np.inf, -np.inf)
_SHARE_SCALARS_FROM = 256


@dataclasses.dataclass(frozen=True)
class Program:
    key: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    outputs: Tree = dataclasses.field(compare=False, repr=False)


@pytree
class Traced:
    arrays: Leaves
    scalars: Leaves  # one vector for each dtype
    program: Program = static()

    def __call__(self, *args: Tree) -> Tree:
        scalars = [
            jax.lax.index_in_dim(vector, index, keepdims=False)
            for vector in self.scalars
            for index in range(len(vector))
        ]
        inputs = (*self.arrays, *scalars, *jax.tree.leaves(args))
        outputs = jax.core.eval_jaxpr(self.program.jaxpr, [], *inputs)
        return jax.tree.unflatten(jax.tree.structure(self.outputs), map(jnp.asarray, outputs))

    @property
    def outputs(self) -> Tree:
        """The shapes and dtypes of what a call returns."""
        return self.program.outputs


def trace(function: Callable[..., Tree], *args: Tree, keep: Sequence[float] = (0.0,)) -> Traced:
    """Run `function` once on the shapes of `args`. Numbers in `keep` stay in the program."""
    # A fresh wrapper, or JAX would answer from its own cache and miss a changed variable.
    closed, outputs = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*shapes_of(args))
    lifter = _Lifter(keep)
    results = lifter.inline(closed, closed.jaxpr.invars)
    scalars = [lifter.scalars[dtype] for dtype in sorted(lifter.scalars, key=str)]
    inputs = [*lifter.arrays, *(var for group in scalars for var in group), *closed.jaxpr.invars]
    jaxpr = closed.jaxpr.replace(constvars=[], invars=inputs, eqns=lifter.eqns, outvars=results)
    key = Key(jaxpr_key(jaxpr), jax.tree.structure(outputs), tuple(map(len, scalars)))
    return Traced(
        list(lifter.arrays.values()),
        [np.stack(list(group.values())) for group in scalars],
        Program(key, jaxpr, shapes_of(outputs)),
    )


class _Lifter:
    """Rewrites a jaxpr so that captured arrays and floating-point literals are inputs."""

    def __init__(self, keep: Sequence[float]) -> None:
        self.keep = keep
        self.eqns: list[JaxprEqn] = []
        self.arrays: dict[Var, Any] = {}
        self.scalars: dict[np.dtype, dict[Var, np.ndarray]] = {}
        self._by_value: dict[Hashable, Var] = {}

    def inline(self, closed: Any, inputs: Sequence[Any]) -> list[Any]:
        renamed = dict(zip(closed.jaxpr.invars, inputs))
        for var, value in zip(closed.jaxpr.constvars, closed.consts):
            renamed[var] = Var(var.aval)
            self.arrays[renamed[var]] = value if isinstance(value, jax.Array) else np.asarray(value)

        def read(atom: Any, lift: bool = True) -> Any:
            atom = atom if isinstance(atom, Literal) else renamed[atom]
            return self._lift(atom) if lift and isinstance(atom, Literal) else atom

        for eqn in closed.jaxpr.eqns:
            if _captures_arrays(eqn):
                outputs = self.inline(eqn.params["jaxpr"], list(map(read, eqn.invars)))
            else:
                exponent = 1 if eqn.primitive.name == "pow" else None  # x ** 3.0 compiles to x*x*x
                operands = [read(atom, at != exponent) for at, atom in enumerate(eqn.invars)]
                outputs = [
                    (DropVar if isinstance(v, DropVar) else Var)(v.aval) for v in eqn.outvars
                ]
                self.eqns.append(eqn.replace(invars=operands, outvars=outputs))
            renamed.update(zip(eqn.outvars, outputs))
        return list(map(read, closed.jaxpr.outvars))

    def _lift(self, literal: Any) -> Any:
        dtype = literal.aval.dtype
        if literal.aval.shape or not _is_inexact(dtype) or complex(literal.val) in self.keep:
            return literal
        value = np.asarray(literal.val, dtype)
        group = self.scalars.setdefault(dtype, {})
        # Sharing ties the program to which values happen to be equal, so only big ones do it.
        identity = (literal.aval, value.tobytes())
        if len(group) < _SHARE_SCALARS_FROM or identity not in self._by_value:
            self._by_value[identity] = Var(literal.aval)
            group[self._by_value[identity]] = value
        return self._by_value[identity]


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def _captures_arrays(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "jit":
        return False
    inner = eqn.params["jaxpr"]
    return bool(inner.consts) or any(map(_captures_arrays, inner.jaxpr.eqns))

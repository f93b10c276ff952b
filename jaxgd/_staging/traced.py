"""A function as data: its operations are static, and the numbers it captured are leaves."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxgd._staging import primitives
from jaxgd._staging.cache import RecentlyUsed
from jaxgd._staging.derivatives import Derivative, Flat, run_derivative
from jaxgd._staging.keys import jaxpr_key, rule_holders, trace_context
from jaxgd._staging.values import Key, Keyed
from jaxgd._trees import Leaves, Tree, pytree, shapes_of, static

# Numbers that are part of a formula more often than a setting, and that XLA simplifies away.
FORMULA_CONSTANTS = (0.0, 1.0, -1.0, 2.0, 0.5, np.inf, -np.inf)
_SHARE_SCALARS_FROM = 64
_rules: RecentlyUsed[Hashable] = RecentlyUsed(32)


@dataclasses.dataclass(frozen=True)
class Program(Keyed):
    key: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    outputs: Tree = dataclasses.field(compare=False, repr=False)
    evaluate: Flat = dataclasses.field(compare=False, repr=False)


@pytree
class Traced:
    arrays: Leaves
    scalars: Leaves  # apart, since XLA compiles equal kernels once and slices are all unequal
    program: Program = static()

    def __call__(self, *args: Tree) -> Tree:
        outputs = self.program.evaluate(*self.arrays, *self.scalars, *jax.tree.leaves(args))
        arrays = (leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf) for leaf in outputs)
        return jax.tree.unflatten(jax.tree.structure(self.outputs), arrays)

    @property
    def outputs(self) -> Tree:
        """The shapes and dtypes of what a call returns."""
        return self.program.outputs


def trace(
    function: Callable[..., Tree],
    *args: Tree,
    keep: Sequence[float] = (0.0,),
    derivative: Derivative = Derivative.VJP,
) -> Traced:
    """Run `function` once on the shapes of `args`. Numbers in `keep` stay in the program.

    Equal programs have equal values, and equal derivatives of the kind that `derivative` names.
    """
    # A fresh wrapper, or JAX would answer from its own cache and miss a changed variable.
    closed, outputs = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*shapes_of(args))
    lifter = _Lifter(keep)
    results = lifter.inline(closed, closed.jaxpr.invars, rename=False)
    captured = [*lifter.arrays, *lifter.scalars]
    inputs = [*captured, *closed.jaxpr.invars]
    jaxpr = closed.jaxpr.replace(constvars=[], invars=inputs, eqns=lifter.eqns, outvars=results)
    if any(map(_is_ref, lifter.arrays)):
        jaxpr = _with_values_for_refs(jaxpr)

    evaluate: Flat = lambda *inputs: jax.core.eval_jaxpr(jaxpr, [], *inputs)
    key, omits_rules = jaxpr_key(jaxpr)
    if omits_rules and derivative is not Derivative.NONE:
        evaluate = jax.jit(evaluate)  # so that JAX keeps the derivative, for the run to reuse
        first = range(len(captured), len(captured) + len(jax.tree.leaves(args[:1])))

        def rules() -> Hashable:
            traced = run_derivative(evaluate, jaxpr, first, derivative)
            return object() if traced is None else jaxpr_key(traced).key

        # JAX keeps a `jit`'s trace, and with it the rules, so the same one needs no second look.
        holders = rule_holders(closed.jaxpr)
        use = (first, derivative, primitives.may_be_differentiated(), trace_context())
        key = key, rules() if holders is None else _rules.get((key, holders, use), rules)
    key = Key(key, jax.tree.structure(outputs), len(lifter.scalars))
    return Traced(
        [value[...] if _is_ref(var) else value for var, value in lifter.arrays.items()],
        list(lifter.scalars.values()),
        Program(key, jaxpr, shapes_of(outputs), evaluate),
    )


def _is_ref(var: Var) -> bool:
    return isinstance(var.aval, jax.ref.AbstractRef)


def _with_values_for_refs(jaxpr: Jaxpr) -> Jaxpr:
    """A jaxpr that takes the contents of each `Ref`, as it takes any captured array."""
    avals: Leaves = [var.aval for var in jaxpr.invars]
    evaluate = lambda *inputs: jax.core.eval_jaxpr(jaxpr, [], *inputs)
    if primitives.writes_to_inputs(jax.make_jaxpr(evaluate)(*avals)):
        raise TypeError(
            "A function writes to a jax.Ref that it captured, and a run would lose the writes."
            " Carry changing values with extras=jaxgd.Extras(state=)."
        )

    def on_values(*values: Any) -> Leaves:
        pairs = zip(jaxpr.invars, values)
        return evaluate(*(jax.new_ref(value) if _is_ref(var) else value for var, value in pairs))

    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    return jax.make_jaxpr(on_values)(*shapes).jaxpr


class _Lifter:
    """Rewrites a jaxpr so that captured arrays and floating-point literals are inputs."""

    def __init__(self, keep: Sequence[float]) -> None:
        self.keep = keep
        self.eqns: list[JaxprEqn] = []
        self.arrays: dict[Var, Any] = {}
        self.scalars: dict[Var, np.ndarray] = {}
        self._by_value: dict[Hashable, Var] = {}

    def inline(self, closed: Any, inputs: Sequence[Any], rename: bool = True) -> list[Any]:
        """`rename` is for a jaxpr that might be inlined twice."""
        renamed = dict(zip(closed.jaxpr.invars, inputs))
        for var, value in zip(closed.jaxpr.constvars, closed.consts):
            renamed[var] = Var(var.aval)
            on_device = isinstance(value, jax.Array) or _is_ref(var)
            self.arrays[renamed[var]] = value if on_device else np.asarray(value)

        def read(atom: Any, lift: bool = True) -> Any:
            atom = atom if isinstance(atom, Literal) else renamed[atom]
            return self._lift(atom) if lift and isinstance(atom, Literal) else atom

        for eqn in closed.jaxpr.eqns:
            if _captures_arrays(eqn):
                outputs = self.inline(primitives.jit_body(eqn), list(map(read, eqn.invars)))
            else:
                exponent = primitives.exponent_position(eqn)  # x ** 3.0 compiles to x*x*x
                operands = [read(atom, at != exponent) for at, atom in enumerate(eqn.invars)]
                outputs = [type(var)(var.aval) for var in eqn.outvars] if rename else eqn.outvars
                same = not rename and all(map(operator.is_, operands, eqn.invars))
                self.eqns.append(eqn if same else eqn.replace(invars=operands, outvars=outputs))
            renamed.update(zip(eqn.outvars, outputs))
        return list(map(read, closed.jaxpr.outvars))

    def _lift(self, literal: Any) -> Any:
        dtype = literal.aval.dtype
        if literal.aval.shape or not _is_inexact(dtype) or complex(literal.val) in self.keep:
            return literal
        value = np.asarray(literal.val, dtype)
        # Sharing ties the program to which values happen to be equal, so only big ones do it.
        identity = (literal.aval, value.tobytes())
        if len(self.scalars) < _SHARE_SCALARS_FROM or identity not in self._by_value:
            self._by_value[identity] = Var(literal.aval)
            self.scalars[self._by_value[identity]] = value
        return self._by_value[identity]


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def _captures_arrays(eqn: JaxprEqn) -> bool:
    body = primitives.jit_body(eqn)
    return body is not None and (bool(body.consts) or any(map(_captures_arrays, body.jaxpr.eqns)))

"""Runs a function for many runs at once in NumPy, compiling only the programs that it names.

This is `jax.vmap` with two differences. Small algebra is not compiled, which takes XLA seconds.
And a branch or a loop's trip is computed only for the runs that take it, where `vmap` computes it
for all and then selects. So a run costs what it would alone, less Python's overhead, which they
share. The function is traced once, for one run, and its equations become a list of NumPy calls.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxgd._backend import is_key, like_xla
from jaxgd._staging import primitives
from jaxgd._staging.blocks import InBlocks, Kind
from jaxgd._staging.cache import RecentlyUsed
from jaxgd._staging.keys import trace_context
from jaxgd._staging.numpy_rules import Rule, dtype_of, full, rule_for
from jaxgd._staging.per_run import PerRun, is_per_run
from jaxgd._staging.settings import lenient
from jaxgd._trees import Leaves, Tree, shape_of

_plans: RecentlyUsed[tuple["_Plan", Tree]] = RecentlyUsed(32)
_programs: RecentlyUsed[InBlocks] = RecentlyUsed(128)


class NotInNumPy(NotImplementedError):
    """A PRNG key would have to be held on the host."""


class Interpreted:
    """`function(*args)` for any of the runs. It reads marked NumPy arrays afresh at each call.

    `compiled` are the names of the `jit` functions in it that are left to XLA.
    """

    def __init__(self, function: Callable[..., Tree], compiled: frozenset[str], *args: Tree):
        nodes, structure = jax.tree.flatten(args, is_leaf=is_per_run)
        nodes = [node if is_per_run(node) else jax.device_put(node) for node in nodes]
        shapes, kinds = tuple(map(_shape_in_one_run, nodes)), tuple(map(_kind_of, nodes))

        def plan() -> tuple[_Plan, Tree]:
            flat = lambda *leaves: function(*jax.tree.unflatten(structure, leaves))
            with lenient():
                closed, outputs = jax.make_jaxpr(flat, return_shape=True)(*shapes)
            with like_xla():
                stored = [None if kind is Kind.HOST else node for node, kind in zip(nodes, kinds)]
                return _Plan(closed, stored, compiled), outputs

        key = function, structure, shapes, kinds, trace_context()
        self._plan, outputs = _plans.get(key, plan)
        self._outputs, self._structure = jax.tree.flatten(outputs)
        self._nodes = [node if is_used else None for node, is_used in zip(nodes, self._plan.uses)]

    def __call__(self, runs: np.ndarray) -> Tree:
        """NumPy arrays with a leading axis of runs, of length one where the runs all agree."""

        def operand(node: Any) -> Any:
            if not isinstance(node, PerRun):
                return node
            return _fetched(node.of(runs)) if isinstance(node.table, np.ndarray) else node.of(runs)

        with like_xla():
            results = self._plan(list(map(operand, self._nodes)))
        whole = (full(x, like.shape) for x, like in zip(results, self._outputs))
        return jax.tree.unflatten(
            self._structure, [x.transpose(-1, *range(x.ndim - 1)) for x in whole]
        )


def _shape_in_one_run(node: Any) -> jax.ShapeDtypeStruct:
    return node.like_one if is_per_run(node) else shape_of(node)


def _kind_of(node: Any) -> Kind:
    if is_per_run(node):
        return Kind.TABLE if isinstance(node.table, jax.Array) else Kind.HOST
    return Kind.SHARED if isinstance(node, jax.Array) else Kind.HOST


def _fetched(value: Any) -> np.ndarray:
    """With the runs on the last axis."""
    if not is_per_run(value):
        return np.asarray(value)[..., None]
    rows = np.asarray(value.table).take(value.index, 0)
    return rows if rows.ndim == 1 else rows.transpose(*range(1, rows.ndim), 0).copy()


class _Step(NamedTuple):
    rule: Rule
    inputs: list[int]  # places in the list of values
    outputs: range
    has_many: bool  # the rule returns a list
    has_effects: bool


class _Plan:
    """A jaxpr as NumPy calls, with constants folded and nothing computed twice or in vain."""

    def __init__(self, closed: Any, stored: Leaves, compiled: frozenset[str]) -> None:
        """`stored` shows each input that is on the device, and has None for the others."""
        self._compiled, self._stored = compiled, list(stored)
        self._constants: dict[int, np.ndarray] = {}
        self._steps: list[_Step] = []
        self._known: dict[Hashable, Sequence[int]] = {}
        results = list(map(self._on_host, self._inline(closed, range(len(stored)))))

        live, self._code = set(results), []
        for rule, inputs, outputs, has_many, has_effects in reversed(self._steps):
            if has_effects or not live.isdisjoint(outputs):
                place = slice(outputs.start, outputs.stop) if has_many else outputs.start
                self._code.append((rule, _picker(inputs), place, tuple(set(inputs) - live)))
                live.update(inputs)
        self._code.reverse()
        self.uses = [at in live for at in range(len(stored))]
        self._rest = [self._constants.get(at) for at in range(len(stored), len(self._stored))]
        self._stored = []  # or the cache would keep the data alive
        self._results = _picker(results)

    def __call__(self, operands: Sequence[Any]) -> Sequence[np.ndarray]:
        values: Leaves = [*operands, *self._rest]
        for rule, inputs, place, last_read in self._code:
            values[place] = rule(*inputs(values))
            for at in last_read:  # so that the next result goes to memory that is in cache
                values[at] = None
        return self._results(values)

    def _inline(self, closed: Any, inputs: Sequence[int]) -> list[int]:
        jaxpr = getattr(closed, "jaxpr", closed)
        places = dict(zip(jaxpr.invars, inputs))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ())):
            places[var] = self._constant(np.asarray(value, var.aval.dtype)[..., None])

        def read(atom: Any) -> int:
            if isinstance(atom, Literal):
                return self._constant(np.asarray(atom.val, dtype_of(atom))[..., None])
            return places[atom]

        for eqn in jaxpr.eqns:
            places.update(zip(eqn.outvars, self._add(jaxpr, eqn, list(map(read, eqn.invars)))))
        return list(map(read, jaxpr.outvars))

    def _add(self, jaxpr: Jaxpr, eqn: JaxprEqn, inputs: list[int]) -> Sequence[int]:
        name, params = primitives.operation(eqn)
        if any(is_key(var.aval) for var in eqn.outvars):
            raise NotInNumPy(name)
        if name == "jit" and params["name"] in self._compiled:
            return self._add_compiled(params["jaxpr"], params["jaxpr"], inputs)
        if name == "custom_vmap_call":  # what `lockstep` does for one run
            return self._inline(params["call"], inputs)
        if (body := primitives.called_body(eqn, closed=True)) is not None:
            return self._inline(body, inputs)
        if name == "cond":
            return self._add_cond(eqn, self._on_host(inputs[0]), inputs[1:])
        if name == "while":
            return self._add_while(eqn, inputs)
        if (rule := rule_for(eqn)) is None:
            alone = jax.make_jaxpr(lambda *operands: primitives.applied(jaxpr, eqn, operands))
            return self._add_compiled(object(), alone(*(atom.aval for atom in eqn.invars)), inputs)

        inputs, has_many = list(map(self._on_host, inputs)), eqn.primitive.multiple_results
        if name == "convert_element_type" and dtype_of(eqn.invars[0]) == params["new_dtype"]:
            return inputs
        if all(at in self._constants for at in inputs):
            found = rule(*(self._constants[at] for at in inputs))
            return list(map(self._constant, found if has_many else [found]))
        if name == "select_n" and np.size(which := self._constants.get(inputs[0], ())) == 1:
            return [inputs[1 + int(np.ravel(which)[0])]]
        key = name, tuple(inputs), repr(params), repr([atom.aval for atom in eqn.invars])
        if key not in self._known:
            self._known[key] = self._step(rule, inputs, len(eqn.outvars), has_many)
        return self._known[key]

    def _add_compiled(self, identity: Any, closed: Any, inputs: list[int]) -> Sequence[int]:
        jaxpr = closed.jaxpr
        read = {id(atom) for eqn in jaxpr.eqns for atom in eqn.invars} | set(map(id, jaxpr.outvars))
        used = [(var, at) for var, at in zip(jaxpr.invars, inputs) if id(var) in read]
        jaxpr = jaxpr.replace(
            invars=[var for var, _ in used], debug_info=jaxpr.debug_info.with_unknown_names()
        )
        stored = [self._stored[at] for _, at in used]
        kinds = tuple(map(_kind_of, stored))
        evaluate = lambda *operands: jax.core.eval_jaxpr(jaxpr, closed.consts, *operands)

        def make() -> InBlocks:
            program = InBlocks(jaxpr, evaluate, kinds)
            program.compile_ahead(stored)
            return program

        program = _programs.get((identity, kinds), make)
        inputs = [at for _, at in used]
        return self._step(program, inputs, len(jaxpr.outvars), True, bool(jaxpr.effects))

    def _add_cond(self, eqn: JaxprEqn, which: int, inputs: list[int]) -> Sequence[int]:
        if (known := self._constants.get(which)) is not None:
            return self._inline(eqn.params["branches"][known.item()], inputs)
        branches = [self._inner(branch, inputs) for branch in eqn.params["branches"]]
        shapes = list(map(primitives.shape, eqn.outvars))
        rule = lambda which, *operands: _cond(branches, shapes, which, operands)
        return self._step(rule, [which, *inputs], len(shapes), True, bool(eqn.effects))

    def _add_while(self, eqn: JaxprEqn, inputs: list[int]) -> Sequence[int]:
        of_test, fixed = eqn.params["cond_nconsts"], len(inputs) - len(eqn.outvars)
        carry = list(map(self._on_host, inputs[fixed:]))
        test = self._inner(eqn.params["cond_jaxpr"], inputs[:of_test] + carry)
        body = self._inner(eqn.params["body_jaxpr"], inputs[of_test:fixed] + carry)
        shapes = list(map(primitives.shape, eqn.outvars))
        rule = lambda *x: _while(test, body, shapes, x[:of_test], x[of_test:fixed], x[fixed:])
        return self._step(rule, inputs[:fixed] + carry, len(shapes), True, bool(eqn.effects))

    def _inner(self, closed: Any, inputs: list[int]) -> "_Plan":
        return _Plan(closed, [self._stored[at] for at in inputs], self._compiled)

    def _step(
        self, rule: Rule, inputs: list[int], count: int, has_many: bool, has_effects: bool = False
    ) -> range:
        outputs = range(len(self._stored), len(self._stored) + count)
        self._stored += [None] * count
        self._steps.append(_Step(rule, inputs, outputs, has_many, has_effects))
        return outputs

    def _constant(self, value: np.ndarray) -> int:
        key = value.dtype, value.shape, value.tobytes()
        if key not in self._known:
            self._known[key], self._constants[len(self._stored)] = [len(self._stored)], value
            self._stored.append(None)
        return self._known[key][0]

    def _on_host(self, at: int) -> int:
        if (stored := self._stored[at]) is None:
            return at
        if is_key(getattr(stored, "table", stored)):
            raise NotInNumPy("an argument")
        if at not in self._known:
            self._known[at] = self._step(_fetched, [at], 1, False)
        return self._known[at][0]


def _picker(places: list[int]) -> Callable[[Leaves], Sequence[Any]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _narrowed(value: Any, runs: np.ndarray) -> Any:
    if isinstance(value, np.ndarray):
        return value if value.shape[-1] == 1 else value.take(runs, -1)
    return value.of(runs) if isinstance(value, PerRun) else value


def _merged(parts: list[tuple[np.ndarray, Sequence[np.ndarray]]], shapes: Leaves) -> Leaves:
    """From the places and results of sets of runs that together make all of them."""
    places = np.concatenate([runs for runs, _ in parts])
    order, edges = np.empty_like(places), np.cumsum([0] + [len(runs) for runs, _ in parts]).tolist()
    order[places] = np.arange(len(places))
    spans, merged = list(map(slice, edges, edges[1:])), []
    for shape, pieces in zip(shapes, zip(*(results for _, results in parts))):
        joined = np.empty((*shape, len(places)), pieces[0].dtype)
        for span, piece in zip(spans, pieces):
            joined[..., span] = piece
        merged.append(joined.take(order, -1))  # NumPy gathers far faster than it scatters
    return merged


def _cond(branches: list[_Plan], shapes: Leaves, which: np.ndarray, operands: Any) -> Any:
    parts = []
    for number, branch in enumerate(branches):
        (runs,) = (which == number).nonzero()
        if len(runs) == len(which):
            return branch(operands)
        if len(runs):
            some = [_narrowed(x, runs) if used else None for x, used in zip(operands, branch.uses)]
            parts.append((runs, branch(some)))
    return _merged(parts, shapes)


def _while(test: _Plan, body: _Plan, shapes: Leaves, of_test: Any, of_body: Any, carry: Any) -> Any:
    ended, places = [], None
    while going := np.count_nonzero(goes_on := test([*of_test, *carry])[0]):
        if going < len(goes_on):
            places = np.arange(len(goes_on)) if places is None else places
            (staying,), (leaving,) = goes_on.nonzero(), (~goes_on).nonzero()
            ended.append((places[leaving], [_narrowed(x, leaving) for x in carry]))
            places = places[staying]
            of_test, of_body, carry = (
                [_narrowed(x, staying) for x in some] for some in (of_test, of_body, carry)
            )
        carry = body([*of_body, *carry])
    return carry if places is None else _merged([*ended, (places, carry)], shapes)

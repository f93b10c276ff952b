"""Lowers for CUDA every program that a call would run on a GPU, which needs no GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxgd
from jaxgd._data import devices, plan
from jaxgd._staging import primitives
from jaxgd._staging.cache import bound

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")]

RNG = np.random.default_rng(0)
X, Y, START = RNG.normal(size=(400, 8)), RNG.normal(size=(400, 2)), np.full((8, 2), 0.5)
BASIS = np.linalg.qr(RNG.normal(size=(8, 4)))[0]

product = jax.custom_vjp(jnp.matmul)
product.defvjp(lambda a, b: (a @ b, (a, b)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))
squares = lambda w, x, y: ((x @ w - y) ** 2).sum(-1)
residuals = jaxgd.least_squares(lambda w, x, y: x @ w - y)


def fit(loss=squares, start=START, data=(X, Y), **options):
    return jaxgd.minimize(loss, start, data, **{"max_steps": 40} | options)


def within(**constraints):
    return {"constraints": jaxgd.Constraints(**constraints)}


DETERMINISTIC = {
    "descent": lambda: fit(learning_rate=0.3, max_steps=200),
    "backward rule": lambda: fit(
        lambda w, x, y: ((product(x, w) - y) ** 2).sum(1), learning_rate=0.3, max_steps=200
    ),
    "line search": lambda: fit(optimizer=optax.lbfgs()),
    "projection": lambda: fit(
        learning_rate=0.3, max_steps=200, **within(project=lambda w: BASIS @ (BASIS.T @ w))
    ),
    "newton": fit,
    "gauss-newton": lambda: fit(residuals),
    "equality": lambda: fit(**within(equality=lambda w: BASIS.T @ w - 1)),
    "kinks": lambda: fit(lambda w, x, y: abs(x @ w - y).sum(1), max_steps=9),
    "errors": lambda: jaxgd.uncertainty(squares, fit(), (X, Y)),
    "sweep": lambda: jaxgd.sweep(
        squares, START, (X, Y), learning_rate=[0.1, 0.2], max_steps=9, stop=None
    ),
}
TRACED = {
    "tiny": lambda s: fit(start=s, data=(X[:20], Y[:20])).params,
    "for the host": lambda s: fit(start=s, stop=None, device=devices.host()).params,
    "bfgs": lambda s: fit(start=s, optimizer="bfgs", stop=None).params,
    "lbfgs": lambda s: fit(start=s, optimizer="lbfgs", stop=None, **within(lower=0.0)).params,
    "equality": lambda s: fit(start=s, stop=None, **within(equality=lambda w: BASIS.T @ w)).params,
    "derivative": jax.grad(
        lambda s: fit(residuals, data=(X, Y + s[0]), learning_rate=0.3).params.sum()
    ),
}
IDS = RNG.integers(0, 2**15, 400)
MINI_BATCHES = {
    "adam": lambda: fit(batch_size=32, optimizer=optax.adam(0.01)),
    "nothing tuned": lambda: fit(batch_size=32),
    "unrolled": lambda: fit(batch_size=200, learning_rate=0.01, max_steps=50_000, stop=None),
    "loader": lambda: fit(data=[(X, Y)] * 3, learning_rate=0.01),
    "table": lambda: fit(
        lambda table, ids, y: ((table[ids] @ BASIS[:2, :2] - y) ** 2).sum(1),
        np.zeros((2**15, 2)),
        (IDS, Y),
        batch_size=32,
        optimizer=optax.adagrad(0.1),
    ),
    "sparse": lambda: fit(
        data=(scipy.sparse.csr_array(X * (X > 1)), Y), batch_size=32, learning_rate=0.01
    ),
}


@pytest.fixture(autouse=True)
def planned_for_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "platform_of", lambda device: "gpu")
    monkeypatch.setattr(plan, "belongs_on_host", lambda flops: False)


@pytest.fixture
def programs(monkeypatch):
    """Each program that is called from the host: its trace, and its text for CUDA."""
    found, call = {}, bound.__call__

    def watched(self, *rest):
        jitted, arguments = self._program.jitted, (self._leaves, *rest)
        if jitted not in found and not primitives.is_transformed():
            found[jitted] = jitted.trace(*arguments).jaxpr.jaxpr, for_cuda(jitted, *arguments)
        return call(self, *rest)

    monkeypatch.setattr(bound, "__call__", watched)
    return found


def for_cuda(jitted, *arguments):
    return jax.export.export(jitted, platforms=["cuda"])(*arguments).mlir_module()


def products_in(text):
    return re.findall(r"stablehlo\.dot_general.*", text)


def rough(products):
    return [line for line in products if "HIGHEST" not in line]


@pytest.mark.parametrize("call", DETERMINISTIC.values(), ids=DETERMINISTIC)
def test_deterministic_products_are_at_full_precision(call, programs):
    call()
    products = [line for _, text in programs.values() for line in products_in(text)]
    assert products and not rough(products)


@pytest.mark.parametrize("function", TRACED.values(), ids=TRACED)
def test_so_are_those_inside_the_users_program(function):
    products = products_in(for_cuda(jax.jit(function), START.astype(np.float32)))
    assert products and not rough(products)


def test_a_precision_that_the_user_sets_is_kept(programs):
    with jax.default_matmul_precision("tensorfloat32"):
        fit(learning_rate=0.1, stop=None)
    assert any(rough(products_in(text)) for _, text in programs.values())


def innermost_loops(jaxpr):
    """The operations of each loop that takes a gradient's products, and has none such inside."""
    names = lambda eqn: {
        inner.primitive.name
        for body in primitives.inner_jaxprs(eqn)
        for inner in primitives.equations(body)
    }
    is_hot = lambda eqn: (
        eqn.primitive.name in ("while", "scan") and names(eqn) & {"dot_general", "scatter-add"}
    )
    for eqn in filter(is_hot, primitives.equations(jaxpr)):
        inside = (x for body in primitives.inner_jaxprs(eqn) for x in primitives.equations(body))
        if not any(map(is_hot, inside)):
            yield names(eqn)


@pytest.mark.parametrize("name", [*MINI_BATCHES, "descent", "projection"])
def test_the_hot_loop_never_waits_for_the_host(name, programs):
    (MINI_BATCHES | DETERMINISTIC)[name]()
    loops = [loop for jaxpr, _ in programs.values() for loop in innermost_loops(jaxpr)]
    assert loops and not any(loop & {"cond", "while"} for loop in loops)
    assert not any(re.search(r"custom_call @\w*callback", text) for _, text in programs.values())

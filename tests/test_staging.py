"""Traced functions: when their keys are equal, their traits, and evaluating them on the host."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._staging import traced as tracing
from jaxgd._staging.analysis import profile
from jaxgd._staging.derivatives import Derivative
from jaxgd._staging.host import evaluate_on_host
from jaxgd._staging.keys import closure_key, trace_context
from jaxgd._staging.traced import trace

X = np.float32(1.5)
SCALAR = jax.ShapeDtypeStruct((), np.float32)
flag = lambda name: jax.config.values.get(name, False)


def program(function, *args, **options):
    return trace(function, *(args or [X]), **options).program


# Each of these makes a function that reads `box` only in one kind of rule, or in its value.
def jvp_rule(box):
    f = jax.custom_jvp(lambda x: x)
    f.defjvps(lambda t, _, x: float(box[0]) * t)
    return f


def vjp_rule(box):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, bar: (float(box[0]) * bar,))
    return f


def array_in_rule(box):
    f = jax.custom_jvp(lambda x: x)
    f.defjvps(lambda t, _, x: t * jnp.sum(box))
    return f


def rule_of_a_rule(box):
    f = jax.custom_jvp(lambda x: x)
    f.defjvps(lambda t, _, x: jvp_rule(box)(x) * t)
    return f


def captured(box):
    return lambda x: x * jnp.sum(box)


def surrogate_relu(box):
    f = jax.custom_jvp(jax.nn.relu)
    f.defjvps(lambda t, _, x: jnp.where(x > 0, t, float(box[0]) * t))
    return f


def filter_custom_vjp(box):
    f = pytest.importorskip("equinox").filter_custom_vjp(lambda x: x)
    f.def_fwd(lambda perturbed, x: (x, None))
    f.def_bwd(lambda _, bar, perturbed, x: float(box[0]) * bar)
    return f


def tangent_solve(box):
    solve = lambda g, y: float(box[0]) * y / g(1.0)
    return lambda a: jax.lax.custom_root(lambda x: x - a, 1.0, lambda f, x: a, solve)


def transpose_solve(box):
    transposed = lambda _, b: float(box[0]) * b
    return lambda b: jax.lax.custom_linear_solve(lambda x: x, b, lambda _, b: b, transposed)


# Each of these makes a loss that reaches `f` through one feature of JAX or of a library.
def in_diffrax(f):
    dx = pytest.importorskip("diffrax")
    if flag("jax_custom_jvp3"):
        pytest.skip("diffrax cannot be differentiated under jax_custom_jvp3")
    term = lambda: dx.ODETerm(lambda t, y, k: -f(k) * y)
    return lambda k: dx.diffeqsolve(term(), dx.Euler(), 0, 1, 0.5, 1.0, k).ys[0]


def in_while_loop(f):
    step = lambda carry: (carry[0] + 1, f(carry[1]))
    return lambda x: jax.lax.while_loop(lambda carry: carry[0] < 2, step, (0, x))[1]


def in_error_if(f):
    eqx = pytest.importorskip("equinox")
    return lambda x: eqx.error_if(f(x), x > 1e6, "too large")


def in_filter_jit(f):
    return pytest.importorskip("equinox").filter_jit(lambda x: f(x))


def in_lineax(f):
    lx = pytest.importorskip("lineax")
    operator = lambda x: lx.MatrixLinearOperator(jnp.eye(2) + f(x))
    return lambda x: lx.linear_solve(operator(x), jnp.ones(2)).value.sum()


def in_lineax_jacobian(f):
    lx = pytest.importorskip("lineax")
    operator = lambda: lx.JacobianLinearOperator(lambda y, _: f(y) + y, jnp.ones(()))
    return lambda x: lx.linear_solve(operator(), x).value


def in_custom_root(f):
    solve, tangent = (lambda g, x: x - g(x)), (lambda g, y: y / g(1.0))
    return lambda a: jax.lax.custom_root(lambda x: f(x) - a, 1.0, solve, tangent)


def in_linear_solve(f):
    return lambda x: jax.lax.custom_linear_solve(lambda v: v, f(x), lambda _, b: b, symmetric=True)


def in_checkpoint(f):
    policy = lambda: jax.checkpoint_policies.save_only_these_names("kept")
    return lambda x: jax.checkpoint(lambda x: jnp.sin(f(x)), policy=policy())(x)


def in_scan(f):
    if flag("jax_scan3"):
        pytest.skip("scan has no reverse derivative under jax_scan3")
    return lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=2)[0]


def in_vmap(f):
    return lambda x: jax.vmap(lambda x: jax.nn.relu(f(x)))(x * jnp.ones(2)).sum()


def in_activations(f):
    return lambda x: jax.nn.relu(f(x)) + jax.nn.softplus(x)


def in_nested_fit(f):
    inner = lambda a: lambda x: (x - f(a)) ** 2
    return lambda a: jaxgd.minimize(inner(a), 0.0, learning_rate=0.4, epochs=50).params


SETTINGS = [
    *(in_diffrax, in_error_if, in_filter_jit, in_lineax, in_lineax_jacobian, in_custom_root),
    *(in_linear_solve, in_checkpoint, in_scan, in_vmap, in_activations, in_nested_fit),
    in_while_loop,
]
RULES = [
    *(jvp_rule, vjp_rule, array_in_rule, rule_of_a_rule, surrogate_relu),
    *(filter_custom_vjp, tangent_solve, transpose_solve),
]


def assert_the_key_follows(make):
    box = np.float32([3])
    first = program(make(box))
    assert program(make(np.float32([3]))) == first
    box[0] = 5
    assert program(make(box)) != first


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_is_part_of_the_key(rule):
    assert_the_key_follows(rule)


@pytest.mark.parametrize("rule", [jvp_rule, rule_of_a_rule])
def test_a_rule_in_a_loop_with_no_reverse_mode_is_part_of_the_key(rule):
    assert_the_key_follows(lambda box: in_while_loop(rule(box)))


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_that_changes_in_place_is_seen(rule):
    box = np.float32([3])
    loss = rule(box)
    first = program(loss)
    box[0] = 5
    assert program(loss) != first


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_rule_is_part_of_the_key_wherever_it_is(setting):
    assert_the_key_follows(lambda box: setting(jvp_rule(box)))


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_changed_array_changes_the_key_or_the_arguments(setting):
    old, new = (trace(setting(captured(np.float32([value]))), X) for value in (3, 5))
    leaves = jax.tree.leaves
    assert old.program != new.program or not all(map(np.array_equal, leaves(old), leaves(new)))


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_callback_is_part_of_the_key_wherever_it_is(setting):
    def make(callback):
        return setting(lambda x: x * jax.pure_callback(callback, SCALAR))

    three, five = (lambda: np.float32(3)), (lambda: np.float32(5))
    key = lambda callback: program(make(callback), derivative=Derivative.NONE)
    assert key(three) == key(three) != key(five)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        *(pytest.param(lambda s=s: s(jnp.sin), id=s.__name__) for s in SETTINGS),
        *(pytest.param(lambda r=r: r(np.float32([3])), id=r.__name__) for r in RULES),
    ],
)
def test_a_repeat_call_compiles_nothing(compiles, make):
    run = lambda: float(jaxgd.minimize(make(), X, learning_rate=0.1, epochs=1, stop=None).params)
    jax.clear_caches()
    first = run()
    assert compiles
    compiles.clear()
    assert run() == first and not compiles
    derivative = jax.jacfwd if profile(program(make())).has_bare_while else jax.grad
    assert_allclose(first, 1.5 - 0.1 * jax.jit(derivative(make()))(X), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "form, options",
    [
        (lambda r: lambda w: jnp.sum(r(w) ** 2), {}),
        (jaxgd.least_squares, {}),
        (jaxgd.least_squares, {"constraints": jaxgd.Constraints(equality=jnp.sum)}),
    ],
)
def test_an_untuned_fit_inside_a_loss_has_a_key(form, options):
    def make(scale):
        residuals = lambda a: lambda w: jnp.exp(w) - a**scale
        return lambda a: jaxgd.minimize(form(residuals(a)), np.zeros(2), **options).loss

    assert program(make(2)) == program(make(2)) != program(make(3))


def fit_under_vmap(f):
    return jax.vmap(lambda x: jaxgd.minimize(f, x, learning_rate=0.1, epochs=1).params)(np.ones(2))


@pytest.mark.slow
@pytest.mark.parametrize("rule", [jvp_rule, vjp_rule])
@pytest.mark.parametrize(
    "run",
    [
        lambda f: jaxgd.minimize(jnp.sin, X, grad=f, learning_rate=0.1, epochs=1),
        lambda f: jaxgd.minimize(f, X, optimizer=optax.lbfgs(), epochs=1),
        pytest.param(
            fit_under_vmap,
            marks=pytest.mark.skipif(flag("jax_scan3"), reason="scan has no vmap under jax_scan3"),
        ),
    ],
    ids=["grad", "lbfgs", "vmap"],
)
def test_a_rule_needs_no_second_compile_in_any_role(compiles, run, rule):
    jax.clear_caches()
    run(rule([3]))
    assert compiles
    compiles.clear()
    run(rule([3]))
    assert not compiles


@pytest.mark.slow
def test_the_derivative_of_a_fit_follows_a_rule_on_its_data():
    def slope(box):
        loss = lambda w, y: jnp.sum((w - jvp_rule(box)(y)) ** 2)
        fit = lambda y: jaxgd.minimize(loss, 0.0, (y[None],), learning_rate=0.4).params
        return jax.grad(fit)(X)

    assert_allclose([slope([3]), slope([5])], [3, 5], rtol=1e-4)


def test_a_library_callback_is_keyed_by_what_it_holds():
    eqx = pytest.importorskip("equinox")

    def key(message):
        jax.clear_caches()  # or Equinox hands back the same callbacks
        return program(lambda x: eqx.error_if(x, x < 0, message))

    first = key("negative")
    assert key("negative") == first != key("below zero")


@pytest.mark.parametrize("bind", [lambda log: log.append, lambda log: functools.partial(max, log)])
def test_callbacks_on_equal_objects_differ(bind):
    def key(callback):
        return program(lambda x: jax.debug.callback(callback, x))

    callback = bind([])
    assert key(callback) == key(callback) != key(bind([]))


def test_code_that_only_lowering_runs_makes_the_key_unique():
    lx = pytest.importorskip("lineax")

    class Scaled(lx.MatrixLinearOperator):
        def as_matrix(self):
            return 2 * self.matrix

    loss = lambda x: lx.linear_solve(Scaled(jnp.eye(2) * x), jnp.ones(2), lx.LU()).value.sum()
    assert program(loss) != program(loss)


def test_a_batching_rule_makes_the_key_unique():
    f = jax.custom_batching.custom_vmap(jnp.sin)
    f.def_vmap(lambda size, batched, x: (jnp.cos(x), True))
    assert program(f) != program(f)


def test_a_rule_that_cannot_be_traced_makes_the_key_unique():
    f = jax.custom_jvp(jnp.sin)
    f.defjvps(lambda t, _, x: float(x) * t)
    assert program(f) != program(f)
    assert program(f, derivative=Derivative.NONE) == program(f, derivative=Derivative.NONE)


def test_only_the_derivatives_that_a_run_takes_are_in_the_key():
    def differ(use, **options):
        keys = [program(use(jvp_rule([slope])), X, X, **options) for slope in (3, 5)]
        return keys[0] != keys[1]

    on_params, on_data = (lambda f: lambda w, x: f(w) * x), (lambda f: lambda w, x: w * f(x))
    assert differ(on_params, derivative=Derivative.JVP)
    assert not differ(on_params, derivative=Derivative.NONE)
    assert not differ(on_data)
    under = []
    jax.vmap(lambda x: under.append(differ(on_data)) or x)(jnp.ones(1))
    jax.grad(lambda x: under.append(differ(on_data)) or x)(1.0)
    jax.jit(lambda x: under.append(differ(on_data)) or x)(1.0)
    assert under == [False, True, True]


def test_every_output_is_pulled_back_unless_the_rest_are_auxiliary():
    def keys(**options):
        return [program(lambda x, s=s: (x, vjp_rule([s])(x)), **options) for s in (3, 5)]

    assert len(set(keys())) == 2 and len(set(keys(derivative=Derivative.GRAD))) == 1


@pytest.fixture
def derivatives(monkeypatch):
    """One entry for each time that a key needs a derivative traced."""
    calls, original = [], tracing.run_derivative
    monkeypatch.setattr(tracing, "run_derivative", lambda *a: calls.append(a) or original(*a))
    return calls


def test_the_rules_of_jax_and_optax_are_not_traced(derivatives):
    def loss(x):
        x = jax.vmap(jax.nn.relu)(x) + jax.nn.softplus(x) + jax.scipy.special.log_ndtr(x)
        return optax.projections.projection_simplex(x).sum() + jax.nn.relu6(x).sum()

    assert program(loss, np.ones(2)) == program(loss, np.ones(2)) and not derivatives
    program(surrogate_relu([3]))
    assert derivatives


def test_the_rules_in_the_same_jit_are_traced_once(derivatives):
    three, five = jax.jit(vjp_rule([3])), jax.jit(vjp_rule([5]))
    assert program(three) == program(three) != program(five)
    assert len(derivatives) == 2
    assert_the_key_follows(lambda box: lambda x: three(vjp_rule(box)(x)))


def test_the_run_reuses_the_derivative_that_the_key_traced():
    calls = []
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (jnp.sin(x), x), lambda x, bar: calls.append(x) or (3 * bar,))
    traced = trace(f, X)
    assert jax.jit(lambda traced, x: jax.grad(traced)(x))(traced, X) == 3 and len(calls) == 1


def test_a_captured_ref_is_read_afresh_and_never_written():
    ref = jax.new_ref(jnp.float32(3))
    step = lambda loss: jaxgd.minimize(loss, 0.0, learning_rate=0.5, epochs=1).params
    loss = lambda x: (x - ref[...]) ** 2
    assert step(loss) == 3
    ref[...] = 5.0
    assert step(loss) == 5 and step(jax.jit(loss)) == 5
    with pytest.raises(TypeError, match=r"writes to a jax\.Ref"):
        step(lambda x: jax.ref.set(ref, ..., 1.0) or x**2)


def test_an_optimizer_has_a_key_only_if_optax_wrote_all_of_it():
    adam = lambda rate: closure_key(optax.adam(optax.cosine_decay_schedule(rate, 10)))
    assert adam(0.1) == adam(0.1) != adam(0.2)
    for schedule in (lambda step: 0.1, functools.partial(lambda step: 0.1), jax.jit(lambda s: 0.1)):
        assert closure_key(optax.adam(schedule)) is None
    assert closure_key(optax.scale(np.array(0.1))) is None


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.enable_x64(True),
        lambda: jax.default_prng_impl("rbg"),
        lambda: jax.default_matmul_precision("highest"),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.set_mesh(jax.make_mesh((1,), ("d",))),
    ],
)
def test_the_trace_context_follows_the_settings(setting):
    plain = trace_context()
    with setting():
        assert len({plain, trace_context(), trace_context()}) == 2
    assert trace_context() == plain


TRAITS = {
    "has_callback": lambda x: x * jax.pure_callback(np.float32, SCALAR),
    "has_custom_vjp": vjp_rule([3]),
    "has_while": lambda x: jax.lax.while_loop(lambda x: x < 9, lambda x: 2 * x, x),
    "has_stop_gradient": jax.lax.stop_gradient,
    None: jax.nn.relu,
}


def in_custom_jvp(f):
    g = jax.custom_jvp(lambda x: f(x))
    g.defjvps(lambda t, _, x: t)
    return g


NESTINGS = [
    *(jax.jit, jax.checkpoint, in_custom_jvp, in_vmap),
    lambda f: lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    lambda f: lambda x: jax.lax.cond(x > 0, f, jnp.sin, x),
]


@pytest.mark.parametrize(("trait", "nest"), list(itertools.product(TRAITS, NESTINGS)))
def test_a_trait_is_found_at_any_depth(trait, nest):
    found = profile(program(nest(TRAITS[trait]), derivative=Derivative.NONE))
    assert {name for name in TRAITS if name and getattr(found, name)} == {trait} - {None}


def test_costs_count_nested_equations():
    product = lambda a: jax.lax.dot(a, a)
    square = np.ones((8, 8), np.float32)
    assert profile(program(product, square))[:3] == (1024, 64, 1)
    assert profile(program(jax.checkpoint(product), square))[:3] == (1024, 64, 2)
    looped = lambda a: jax.lax.scan(lambda c, _: (product(c), None), a, length=10)[0]
    assert 10 * 1024 <= profile(program(looped, square)).flops < 13 * 1024


PARAMS = {"w": np.arange(6.0).reshape(2, 3), "b": np.float32(2), "h": np.ones(2, jnp.bfloat16)}


@pytest.mark.parametrize(
    "function",
    [
        optax.adam(0.1, mu_dtype=jnp.bfloat16).init,
        optax.adagrad(0.1).init,
        optax.lbfgs().init,
        optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9).init,
        lambda p: (p, p, jax.jit(lambda w: w.reshape(3, 1, 2).squeeze(1).astype("f2"))(p["w"])),
        lambda p: (jnp.full(3, -0.0), jnp.zeros((0, 2)), jnp.broadcast_to(p["w"], (2, 2, 3)), 1),
    ],
)
@pytest.mark.parametrize("place", [lambda tree: tree, jax.device_put])
def test_a_trivial_function_runs_on_the_host(compiles, function, place):
    params = place(PARAMS)
    traced = trace(function, params)
    compiles.clear()
    got = evaluate_on_host(traced, params)
    assert not compiles
    expected = jax.jit(lambda params: traced(params))(params)
    assert compiles and jax.tree.structure(got) == jax.tree.structure(expected)
    leaves = jax.tree.leaves(got)
    for leaf, like in zip(leaves, jax.tree.leaves(expected)):
        assert type(leaf) is np.ndarray and leaf.flags.owndata and leaf.flags.writeable
        assert_array_equal(leaf, np.asarray(like), strict=True)
        assert leaf.tobytes() == np.asarray(like).tobytes()
    everything = [*leaves, *jax.tree.leaves(params)]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(everything, 2))


def test_anything_else_does_not_run_on_the_host():
    on_host = lambda function, x: evaluate_on_host(trace(function, x), x)
    assert on_host(jnp.copy, X) == X
    assert on_host(jax.jit(jnp.sin), X) is None
    assert on_host(lambda x: x.astype(int), np.float32("nan")) is None
    assert on_host(lambda key: key, jax.random.key(0)) is None
    assert jax.jit(lambda x: on_host(jnp.copy, x))(X) is None

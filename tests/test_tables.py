"""Tables are updated by rows, with the result of the dense update or of `lazy`'s stated rule."""

import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxgd
from jaxgd._api import execute
from jaxgd._loop import steps
from jaxgd._objective.row_gradient import Part, merged
from jaxgd._staging import gathering
from tests.common import assert_same_run

ROWS, WIDTH, SIZE = 4200, 8, 16
RNG = np.random.default_rng(0)
START = {"table": RNG.normal(0, 0.3, (ROWS, WIDTH)), "head": RNG.normal(0, 0.5, WIDTH)}
IDS = RNG.choice([0, 1, 2, 3, 5, 8, 900, 901, 2000, ROWS - 1, -1, -7], (70, 2))
DATA = IDS, RNG.normal(size=70)
IN_ORDER = {"batch_size": SIZE, "shuffle": False, "epochs": 2, "stop": None}


def pairs(p, ids, y):
    return ((p["table"][ids[..., 0]] * p["table"][ids[..., 1]]) @ p["head"] - y) ** 2


@pytest.fixture
def problems(monkeypatch):
    """The problem of each run, to tell which way it went."""
    found, prepare = [], execute.prepare

    def recording(*args):
        prepared = prepare(*args)
        found.append(prepared.problem)
        return prepared

    monkeypatch.setattr(execute, "prepare", recording)
    return found


def dense(loss, optimizer, data=DATA, start=START, project=lambda params: params):
    """The usual optax loop. It also gives the norm of the last gradient."""
    params = project(jax.tree.map(jnp.asarray, start))
    state = optimizer.init(params)

    @jax.jit
    def step(params, state, *batch):
        gradient = jax.grad(lambda p: loss(p, *batch).mean())(params)
        updates, state = optimizer.update(gradient, state, params)
        return project(optax.apply_updates(params, updates)), state, optax.tree.norm(gradient)

    for at in [*range(0, len(data[1]), SIZE)] * 2:
        params, state, norm = step(params, state, *(leaf[at : at + SIZE] for leaf in data))
    return params, norm


def assert_close(found, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-6), found, expected)


SGD, ADAGRAD = optax.sgd(0.1), optax.adagrad(0.1)
LABELS = {"table": "table", "head": "head"}
OPTIMIZERS = {
    "descent": (SGD, True),
    "schedule": (optax.sgd(optax.linear_schedule(0.2, 0.01, 8)), True),
    "adagrad": (ADAGRAD, True),
    "injected": (optax.inject_hyperparams(optax.adagrad)(0.1), True),
    "clipped": (optax.chain(optax.clip_by_global_norm(0.05), optax.clip(0.01), SGD), True),
    "rounded": (optax.stateless_with_tree_map(lambda g, _: (g * 99).astype(int) / -990.0), True),
    "sign": (optax.sign_sgd(0.01), True),
    "partition": (optax.partition({"table": ADAGRAD, "head": optax.adam(0.1)}, LABELS), True),
    "still": (optax.partition({"table": optax.set_to_zero(), "head": SGD}, LABELS), True),
    "momentum": (optax.sgd(0.1, 0.9), False),
    "adam": (optax.adam(0.1), False),
    "decay": (optax.chain(optax.add_decayed_weights(0.1), SGD), False),
    "trust ratio": (optax.chain(optax.scale_by_trust_ratio(), optax.sgd(1e-3)), False),
    "block mean": (optax.chain(optax.clip_by_block_rms(1e-4), SGD), True),
    "noise": (optax.noisy_sgd(0.1, key=0), False),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_rows_are_used_only_where_the_dense_result_is_kept(name, problems):
    optimizer, by_rows = OPTIMIZERS[name]
    result = jaxgd.minimize(pairs, START, DATA, optimizer=optimizer, **IN_ORDER)
    params, norm = dense(pairs, optimizer)
    assert_close((result.params, result.history.grad_norm[-1]), (params, norm))
    assert (problems[0].method.tables == (1,)) == by_rows


LOOKUPS = {
    "index": (lambda t, i: t[i], True),
    "take": (lambda t, i: jnp.take(t, i, axis=0, fill_value=0.5), True),
    "clip": (lambda t, i: jnp.take(t, i, axis=0, mode="clip"), True),
    "wrap": (lambda t, i: jnp.take(t, i, axis=0, mode="wrap"), True),
    "element": (lambda t, i: t[i, i % WIDTH][..., None] + t[i, :4].sum(-1, keepdims=True), True),
    "filled part": (lambda t, i: t.at[i, 1:2].get(mode="fill", fill_value=2.0), True),
    "mapped": (lambda t, i: jax.jit(lambda t: (3 * jnp.tanh(t))[i])(t), True),
    "small ids": (lambda t, i: t[(i % 100).astype(jnp.uint8)], True),
    "and whole": (lambda t, i: t[i] + (t**2).mean(), False),
    "in a loop": (lambda t, i: jax.lax.scan(lambda c, _: (c, t[i]), 0, length=2)[1][0], False),
    "centred": (lambda t, i: (t - t.mean(0))[i], False),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda loss: loss, jaxgd.per_example], ids=["batch", "row"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_each_kind_of_lookup_keeps_the_dense_result_with_ids_out_of_range(name, wrap, problems):
    look_up, by_rows = LOOKUPS[name]
    loss = lambda p, i, y: ((look_up(p["table"], i) * p["head"]).sum(-1) - y) ** 2
    data = np.where(np.arange(70) % 9, IDS[:, 0], [ROWS + 5, -ROWS - 5] * 35), DATA[1]
    result = jaxgd.minimize(wrap(loss), START, data, optimizer=ADAGRAD, **IN_ORDER)
    reference = loss if wrap is not jaxgd.per_example else jax.vmap(loss, (None, 0, 0))
    assert_close(result.params, dense(reference, ADAGRAD, data)[0])
    assert (problems[0].method.tables == (1,)) == by_rows


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda loss: loss, jaxgd.per_example], ids=["batch", "row"])
def test_a_table_that_is_prefetched_keeps_the_dense_result(wrap, monkeypatch):
    monkeypatch.setattr(gathering, "_PREFETCH_PAYS", True)
    start = START | {"table": np.tile(START["table"], (64, 1))}
    assert gathering.is_prefetched(jnp.asarray(start["table"]))
    result = jaxgd.minimize(wrap(pairs), start, DATA, optimizer=ADAGRAD, **IN_ORDER)
    expected = dense(pairs, ADAGRAD, start=start)[0]
    assert_close((result.params, result.loss), (expected, pairs(expected, *DATA).mean()))


@pytest.mark.slow
def test_flax_and_equinox_embeddings_go_by_rows(problems):
    embed = nn.Embed(ROWS, WIDTH)
    models = [
        (embed.init(jax.random.key(0), IDS), embed.apply),
        (eqx.nn.Embedding(ROWS, WIDTH, key=jax.random.key(0)), lambda m, i: jax.vmap(m)(i)),
    ]
    data = abs(IDS[:, 0]), DATA[1]
    for start, apply in models:
        loss = lambda p, i, y, apply=apply: (apply(p, i).sum(-1) - y) ** 2
        result = jaxgd.minimize(loss, start, data, learning_rate=0.1, **IN_ORDER)
        assert_close(result.params, dense(loss, SGD, data, start)[0])
    assert [problem.method.tables for problem in problems] == [(0,), (0,)]


def lazy_adamw_in_numpy(rate, decay, width):
    params = {"table": START["table"][:width].copy(), "head": START["head"].copy()}
    means, squares = (jax.tree.map(np.zeros_like, params) for _ in range(2))
    for t, at in enumerate([*range(0, 70, SIZE)] * 2, 1):
        (i, j), y = IDS[at : at + SIZE].T % width, DATA[1][at : at + SIZE]
        table, head = params["table"], params["head"]
        slope = 2 * ((table[i] * table[j]) @ head - y)[:, None] / len(y)
        gradient = {"table": np.zeros_like(table), "head": (slope * table[i] * table[j]).sum(0)}
        np.add.at(gradient["table"], i, slope * table[j] * head)
        np.add.at(gradient["table"], j, slope * table[i] * head)
        for name, used in (("table", np.union1d(i, j)), ("head", ...)):
            g, m, v, x = (tree[name] for tree in (gradient, means, squares, params))
            m[used], v[used] = 0.9 * m[used] + 0.1 * g[used], 0.999 * v[used] + 0.001 * g[used] ** 2
            direction = m[used] / (1 - 0.9**t) / (np.sqrt(v[used] / (1 - 0.999**t)) + 1e-8)
            x[used] -= rate * (direction + decay * x[used])
    return params


@pytest.mark.slow
@pytest.mark.parametrize("rows", [ROWS, 50])
def test_lazy_follows_its_rule_on_large_and_small_tables(rows, problems):
    start, data = START | {"table": START["table"][:rows]}, (IDS % rows, DATA[1])
    optimizer = jaxgd.lazy(optax.adamw(0.05, weight_decay=0.1))
    with jax.enable_x64():
        result = jaxgd.minimize(pairs, start, data, optimizer=optimizer, **IN_ORDER)
    assert_close(result.params, lazy_adamw_in_numpy(0.05, 0.1, rows))
    assert bool(problems[0].method.tables) == (rows == ROWS)


@pytest.mark.slow
def test_lazy_composes_and_leaves_other_leaves_to_the_optimizer(problems):
    start = START | {"unused": np.ones((3, 2))}
    inner = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, 0.9))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), jaxgd.lazy(inner))
    result = jaxgd.minimize(pairs, start, DATA, optimizer=optimizer, **IN_ORDER)
    alone = dense(pairs, optimizer, start=start)[0]
    assert_close(result.params["table"], alone["table"])
    assert_close(result.params["unused"], dense(pairs, inner, start=start)[0]["unused"])
    assert_array_equal(result.params["table"][10], np.float32(START["table"][10]))
    assert problems[0].method.tables == (1,)


def test_lazy_refuses_a_factory():
    with pytest.raises(TypeError, match=r"such as optax\.adam\(1e-3\)"):
        jaxgd.lazy(optax.adam)


@pytest.mark.slow
@pytest.mark.parametrize("lower", [-0.2, np.linspace(-0.3, 0, ROWS)[:, None], np.zeros(WIDTH)])
def test_bounds_hold_by_rows(lower, problems):
    constraints = jaxgd.Constraints(lower={"table": lower}, frozen=["head"])
    result = jaxgd.minimize(pairs, START, DATA, optimizer=SGD, constraints=constraints, **IN_ORDER)
    project = lambda p: START | {"table": jnp.maximum(p["table"], lower)}
    assert_close(result.params, dense(pairs, SGD, project=project)[0])
    assert problems[0].method.tables == (0,)


def test_a_penalty_reaches_every_row():
    constraints = jaxgd.Constraints(l1={"table": 0.1})
    result = jaxgd.minimize(pairs, START, DATA, optimizer=SGD, constraints=constraints, **IN_ORDER)
    before = START["table"][10]
    assert_close(result.params["table"][10], np.sign(before) * np.maximum(abs(before) - 0.1, 0))


@pytest.mark.slow
def test_positive_tables_loaders_weights_jit_and_sweeps_go_by_rows(problems):
    fit = lambda *args, **options: jaxgd.minimize(*args, learning_rate=0.1, **options).params
    expected = dense(pairs, SGD)[0]

    class Batches:
        def __iter__(self):
            return (tuple(leaf[at : at + SIZE] for leaf in DATA) for at in range(0, 70, SIZE))

    assert_close(fit(pairs, START, Batches(), epochs=2), expected)
    assert_close(jax.jit(lambda start: fit(pairs, start, DATA, **IN_ORDER))(START), expected)
    weights = RNG.uniform(size=70)
    weighted = lambda p, ids, y, w: w * pairs(p, ids, y)
    assert_close(
        fit(pairs, START, DATA, extras=jaxgd.Extras(weights=weights), **IN_ORDER),
        dense(weighted, SGD, (*DATA, weights / weights.mean()))[0],
    )
    exp = lambda p: p | {"table": jnp.exp(p["table"])}
    found = fit(
        pairs, exp(START), DATA, constraints=jaxgd.Constraints(positive=["table"]), **IN_ORDER
    )
    assert_close(found, exp(dense(lambda p, *batch: pairs(exp(p), *batch), SGD)[0]))
    assert all(problem.method.tables == (1,) for problem in problems)
    runs = jaxgd.sweep(pairs, START, DATA, learning_rate=[0.01, 0.1], **IN_ORDER)
    assert_close(runs[1].params, expected)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, jaxgd.lazy(optax.adam(0.01))], ids=["untuned", "lazy"])
def test_a_run_by_rows_resumes_and_is_saved(optimizer, tmp_path, problems):
    options = {"optimizer": optimizer, "batch_size": SIZE, "validation": jaxgd.Validation(DATA)}
    fit = lambda **more: jaxgd.minimize(pairs, START, DATA, **options, **more)
    whole, first = fit(max_steps=15), fit(max_steps=7, checkpoint=tmp_path)
    assert_same_run(fit(max_steps=8, resume=first), whole)
    assert_same_run(fit(max_steps=15, checkpoint=tmp_path), whole)
    assert problems[0].method.tables == (1,)


def test_the_untuned_method_fits_rare_rows(problems):
    rng = np.random.default_rng(1)
    truth, ids = rng.normal(size=40_000), rng.integers(0, 2000, 20_000) ** 2 // 100
    loss = lambda table, i, y: (table[i] - y) ** 2
    result = jaxgd.minimize(loss, np.zeros(40_000), (ids, truth[ids]), batch_size=64, epochs=10)
    assert problems[0].method.tables == (0,) and result.loss < 1e-2
    assert not np.delete(np.asarray(result.params), ids).any()


merge = jax.jit(merged, static_argnums=(1, 2))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@given(st.lists(st.integers(0, 40), min_size=24, max_size=24))
def test_merging_sums_each_row_once(platform, ids):
    rows = np.arange(1.0, 25)
    found, sums = map(np.asarray, merge([Part(np.int32(ids), rows)], 40, platform))
    kept = found < 40
    expected = {i: rows[np.equal(ids, i)].sum() for i in set(ids) - {40}}
    assert sorted(zip(found[kept], sums[kept])) == sorted(expected.items())
    assert not sums[~kept].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer, columns, wrap",
    [
        (SGD, (), jaxgd.per_example),
        (SGD, (2,), None),
        (ADAGRAD, (), jaxgd.per_example),
        (ADAGRAD, (2,), None),
    ],
)
def test_ragged_rows_keep_the_dense_result_in_usual_and_in_long_batches(
    optimizer, columns, wrap, problems
):
    rng, width = np.random.default_rng(2), 40_000
    lengths = rng.integers(0, 6, 640)
    lengths[[3, 40, 41, 42]] = 150, 900, 800, 700
    at = np.repeat(np.arange(640), lengths), rng.integers(0, 200, lengths.sum()) ** 2
    x = sparse.csr_array((rng.normal(0, 0.1, lengths.sum()).astype("f4"), at), (640, width))
    x, y = (
        x + sparse.csr_array(([0.1] * 300, ([7] * 300, range(300))), x.shape),
        rng.normal(size=640),
    )
    start = {"b": 0.0, "w": rng.normal(size=(width, *columns))}

    def loss(p, x, y):
        z = x @ p["w"] + p["w"][jnp.int32(y > 0)]
        return ((z.sum(-1) if columns else z) + p["b"] - y) ** 2

    result = jaxgd.minimize(
        wrap(loss) if wrap else loss, start, (x, y), optimizer=optimizer, **IN_ORDER
    )
    params, norm = dense(loss, optimizer, (x.astype("f4").toarray(), y), start)
    assert_close((result.params, result.history.grad_norm[-1]), (params, norm))
    assert problems[0].method.tables == (1,) and problems[0].rows.leaves[0].ndim == 1


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [SGD, jaxgd.lazy(optax.adam(0.1)), None])
def test_a_step_does_nothing_the_size_of_a_table(optimizer, problems):
    start = START | {"other": START["table"]}
    loss = lambda p, ids, y: ((p["table"][ids[:, 0]] * p["other"][ids[:, 1]]) @ p["head"] - y) ** 2
    state = jaxgd.minimize(loss, start, DATA, optimizer=optimizer, **IN_ORDER)._record.state
    program = jax.jit(steps.hot_batches, donate_argnums=1).lower(problems[0], state, 4).compile()
    assert program.memory_analysis().temp_size_in_bytes < ROWS * WIDTH * 4
    made = re.findall(rf"= f32\[{ROWS},{WIDTH}\]\S* ([\w-]+)\(", program.as_text())
    assert "scatter" in made and not {"copy", "broadcast", "add", "select"} & set(made)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_many_ids_are_merged_as_numpy_adds_them(platform):
    rng, count, length = np.random.default_rng(0), 3000, 1500  # a GPU sorts so many
    ids, rows = rng.integers(length + 1, size=count), rng.normal(size=(count, 2))
    part = Part(jnp.asarray(ids), jnp.asarray(rows))
    found_ids, found = map(np.asarray, merge([part], length, platform))
    expected = np.zeros((length + 1, 2))
    np.add.at(expected, ids, rows)
    is_row = found_ids < length
    assert sorted(found_ids[is_row]) == sorted(set(ids) - {length})
    assert_allclose(found[is_row], expected[found_ids[is_row]], atol=1e-5)
    assert not found[~is_row].any()

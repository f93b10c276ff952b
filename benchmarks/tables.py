"""Embedding tables, of which a batch uses few rows.

Each model has two tables, and its data is an array of ids for each, and then the targets.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import rivals
from benchmarks.problems.training import Task, zipf
from benchmarks.speed import ours, shape
from benchmarks.timing import race, timed

BY_ROWS, PYTORCH = "row-wise JAX scan", "PyTorch, sparse"
NEGATIVES = 5
CHUNK = 1024  # rows of a rival's final loss at a time
DENSE_STEPS = (10, 140)  # a whole dense run would take up to a minute

SGD_RATE = 0.02  # for each row of a batch
ADAGRAD = {"learning_rate": 0.05, "initial_accumulator_value": 1e-4}
ADAM_RATE = 0.003


def factorisation(users, items, ratings):
    return ((users * items).sum(-1) - ratings) ** 2


def word_vectors(words, contexts):
    """Skip-gram with negative sampling (Mikolov et al. 2013). The true context comes first."""
    signs = np.float32([-1] + [1] * NEGATIVES)
    return jax.nn.softplus(signs * (words[..., None, :] * contexts).sum(-1)).sum(-1)


def table_task(model, count, width, size, rows):
    """Ratings have uniform ids, which miss the cache. Words have skewed ones, which repeat."""
    rng = np.random.default_rng(0)
    if model is factorisation:
        data = (*rng.integers(count, size=(2, rows)), rng.normal(size=rows))
    else:
        data = zipf(rng, count, rows, 0.75), zipf(rng, count, (rows, 1 + NEGATIVES), 0.75)
    start = [0.1 * rng.standard_normal((count, width), np.float32) for _ in range(2)]
    loss = lambda tables, i, j, *targets: model(tables[0][i], tables[1][j], *targets)
    return Task(loss, *jax.device_put((start, data)), size, 1)


def row_wise(model, optimizer):
    """The `init` and `step` of a loop that applies the optimizer to a batch's rows alone."""

    def init(tables):
        return [(optimizer.init(table), jnp.zeros(len(table), "int32")) for table in tables]

    def update(table, carried, ids, gradient):
        (state, slots), ids, gradient = carried, ids.ravel(), gradient.reshape(ids.size, -1)
        if not jax.tree.leaves(state):  # plain descent is linear, so repeats simply add up
            return table.at[ids].add(optimizer.update(gradient, state)[0]), carried
        # Whichever position a repeated id is left with collects its gradients. This needs no sort.
        slots = slots.at[ids].set(jnp.arange(len(ids), dtype="int32"))
        slot = slots[ids]
        merged = jax.ops.segment_sum(gradient, slot, len(ids))[slot]
        rows = jax.tree.map(lambda leaf: leaf[ids] if leaf.ndim else leaf, state)
        rows = optimizer.update(merged, rows)
        # Only one of the repeats moves the table; all write the same state.
        change = jnp.where((slot == jnp.arange(len(ids)))[:, None], rows[0], 0)
        put = lambda leaf, new: leaf.at[ids].set(new) if leaf.ndim else new
        return table.at[ids].add(change), (jax.tree.map(put, state, rows[1]), slots)

    def step(carry, batch):
        (tables, states), ids, targets = carry, batch[:2], batch[2:]
        rows = [table[chosen] for table, chosen in zip(tables, ids)]
        value, gradients = jax.value_and_grad(lambda rows: model(*rows, *targets).mean())(rows)
        tables, states = zip(*map(update, tables, states, ids, gradients))
        return (list(tables), list(states)), value

    return init, step


def pytorch(task, model, method):
    @functools.cache
    def tensors():
        import torch

        return [torch.tensor(np.asarray(leaf)) for leaf in task.data]

    def run():
        import torch
        from torch.nn import functional

        data = tensors()
        tables = [torch.tensor(np.asarray(table), requires_grad=True) for table in task.params]
        signs = torch.tensor([-1.0] + [1.0] * NEGATIVES)

        def loss(i, j, *targets):
            u, v = (functional.embedding(*pair, sparse=True) for pair in zip((i, j), tables))
            if model is factorisation:
                return functional.mse_loss((u * v).sum(-1), *targets)
            return functional.softplus(signs * (u[:, None] * v).sum(-1)).sum() / len(i)

        if method == "SGD":
            optimizer = torch.optim.SGD(tables, SGD_RATE * task.batch_size)
        elif method == "Adagrad":
            rate, accumulator = ADAGRAD.values()
            optimizer = torch.optim.Adagrad(tables, rate, initial_accumulator_value=accumulator)
        else:
            optimizer = torch.optim.SparseAdam(tables, ADAM_RATE)
        torch.manual_seed(0)
        total, rows = torch.zeros(()), len(data[0])
        with torch.sparse.check_sparse_tensor_invariants(False):
            for _ in range(task.epochs):
                for chosen in torch.randperm(rows).split(task.batch_size):
                    optimizer.zero_grad()
                    value = loss(*(leaf[chosen] for leaf in data))
                    value.backward()
                    optimizer.step()
                    total += value.detach()
        with torch.no_grad():
            chunks = zip(*(leaf.split(4 * CHUNK) for leaf in data))
            return sum(loss(*chunk) * len(chunk[0]) for chunk in chunks) / rows

    return run


def dense_seconds(task, optimizer):
    """A line through two short runs, so that the cost of starting is counted only once."""
    step, seconds = rivals.optax_step(task.loss, optimizer), []
    for steps in DENSE_STEPS:
        few = task._replace(data=tuple(leaf[: steps * task.batch_size] for leaf in task.data))
        call = rivals.jitted_epochs(few, optimizer.init, step, CHUNK)
        seconds.append(min(timed(call)[0] for _ in range(3)))  # the first compiles
    line = np.polyfit(DENSE_STEPS, seconds, 1)
    return float(np.polyval(line, task.epochs * len(task.data[0]) / task.batch_size))


def compared(name, task, model, method):
    optimizer = {
        "SGD": optax.sgd(SGD_RATE * task.batch_size),
        "Adagrad": optax.adagrad(**ADAGRAD),
        "lazy Adam": optax.adam(ADAM_RATE),
    }[method]
    is_lazy = method == "lazy Adam"
    run = ours(task, False, optimizer=jaxgd.lazy(optimizer) if is_lazy else optimizer)
    against = {
        BY_ROWS: rivals.jitted_epochs(task, *row_wise(model, optimizer), CHUNK),
        PYTORCH: pytorch(task, model, method),
    }
    work = f"{name}, {shape(*task.params[0].shape)}, batch {task.batch_size}, {method}"
    rows = list(race(work, run, against, {BY_ROWS: 0.9, PYTORCH: 2}, rounds=3))
    seconds, dense = rows[0]["jaxgd (s)"], dense_seconds(task, optimizer)
    note = "projected from {} and {} steps".format(*DENSE_STEPS)
    yield {
        "work": work,
        "rival": "dense JAX scan",
        "jaxgd (s)": seconds,
        "rival (s)": dense,
        "ratio": dense / seconds,
        "target": 20,
        "note": f"{note}; plain Adam, which reaches another loss" if is_lazy else note,
    }
    yield from rows


def tables(scale):
    for name, model, steps in (
        ("factorisation", factorisation, 4000),
        ("word vectors", word_vectors, 1500),
    ):
        task = table_task(model, 250_000 // scale, 32, 256, 256 * steps // scale)
        for method in ("SGD", "Adagrad", "lazy Adam"):
            yield from compared(name, task, model, method)
    task = table_task(factorisation, 1_000_000 // scale, 16, 1024, 1024 * 2000 // scale)
    yield from compared("factorisation", task, factorisation, "Adagrad")

"""Two tables of width 24 fitted to three million ratings, by three epochs of Adagrad."""

import sys

import numpy as np

USERS, ITEMS, WIDTH, ROWS, BATCH, EPOCHS = 70_000, 18_000, 24, 3_072_000, 512, 3
RATE, FLOOR = 0.1, 1e-4
rng = np.random.default_rng(5)
WHO, WHAT = (rng.integers(count, size=ROWS, dtype="int32") for count in (USERS, ITEMS))
TASTES, TRAITS = (rng.normal(0.5, 0.5, (count, 3)).astype("f4") for count in (USERS, ITEMS))
RATINGS = (TASTES[WHO] * TRAITS[WHAT]).sum(1) + 0.5 * rng.standard_normal(ROWS, "f4")
START = [0.1 * rng.standard_normal((count, WIDTH), "f4") for count in (USERS, ITEMS)]


def by_jaxgd():
    import optax

    import jaxgd

    loss = lambda p, who, what, ratings: ((p[0][who] * p[1][what]).sum(1) - ratings) ** 2
    optimizer, data = optax.adagrad(RATE, FLOOR), (WHO, WHAT, RATINGS)
    return jaxgd.minimize(
        loss, START, data, batch_size=BATCH, epochs=EPOCHS, optimizer=optimizer, stop=None
    ).params


def by_jax():
    import jax
    import jax.numpy as jnp

    def update(carried, ids, gradient):
        # Whichever place a repeated id is left with collects its gradients.
        (table, squares, slots), places = carried, jnp.arange(BATCH)
        slots = slots.at[ids].set(places)
        gradient = jax.ops.segment_sum(gradient, slots[ids], BATCH)
        squares = squares.at[ids].add(gradient**2)
        return (
            table.at[ids].add(-RATE * gradient * jax.lax.rsqrt(squares[ids] + 1e-7)),
            squares,
            slots,
        )

    def step(carry, batch):
        *ids, ratings = batch
        loss = lambda rows: jnp.mean(((rows[0] * rows[1]).sum(1) - ratings) ** 2)
        gradients = jax.grad(loss)([part[0][chosen] for part, chosen in zip(carry, ids)])
        return list(map(update, carry, ids, gradients)), None

    def epoch(carry, order, data):
        return jax.lax.scan(step, carry, [leaf[order] for leaf in data])[0]

    epoch, data = jax.jit(epoch, donate_argnums=0), jax.device_put((WHO, WHAT, RATINGS))
    carry = [(table, np.full_like(table, FLOOR), np.zeros(len(table), "i4")) for table in START]
    for _ in range(EPOCHS):
        carry = epoch(carry, rng.permutation(ROWS).astype("i4").reshape(-1, BATCH), data)
    return [part[0] for part in carry]


def by_pytorch():
    import torch
    from torch.nn.functional import embedding, mse_loss

    tables = [torch.tensor(table, requires_grad=True) for table in START]
    optimizer = torch.optim.Adagrad(tables, RATE, initial_accumulator_value=FLOOR)
    *ids, ratings = map(torch.from_numpy, (WHO, WHAT, RATINGS))
    torch.sparse.check_sparse_tensor_invariants.disable()
    for _ in range(EPOCHS):
        for rows in torch.randperm(ROWS).split(BATCH):
            optimizer.zero_grad()
            u, v = (embedding(i[rows], table, sparse=True) for i, table in zip(ids, tables))
            mse_loss((u * v).sum(1), ratings[rows]).backward()
            optimizer.step()
    return [table.detach() for table in tables]


users, items = map(np.asarray, globals()[f"by_{sys.argv[1]}"]())
print(np.mean(((users[WHO[::10]] * items[WHAT[::10]]).sum(1) - RATINGS[::10]) ** 2))

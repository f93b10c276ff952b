"""Two convolutions and a dense layer on 20 × 20 images, by Adam, with the batches in order."""

import sys

import numpy as np

ROWS, BATCH, EPOCHS, RATE = 9600, 48, 5, 2e-4
rng = np.random.default_rng(5)
LABELS = rng.integers(10, size=ROWS)
IMAGES = (rng.normal(0, 0.1, (10, 20, 20, 1))[LABELS] + rng.normal(size=(ROWS, 20, 20, 1))).astype(
    "f4"
)
START = [
    rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype("f4")
    for shape in ((3, 3, 1, 12), (3, 3, 12, 24), (5 * 5 * 24, 10))
]


def loss(params, x, labels):
    import jax
    import optax

    for kernel in params[:2]:
        axes = "NHWC", "HWIO", "NHWC"
        x = jax.nn.relu(jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, axes))
        x = jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
    scores = x.reshape(len(x), -1) @ params[2]
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()


def by_jaxgd():
    import optax

    import jaxgd

    options = {"batch_size": BATCH, "epochs": EPOCHS, "shuffle": False, "stop": None}
    return jaxgd.minimize(loss, START, (IMAGES, LABELS), optimizer=optax.adam(RATE), **options).loss


def by_jax():
    import jax
    import optax

    optimizer, batches = (
        optax.adam(RATE),
        [*zip(*(np.split(x, ROWS // BATCH) for x in (IMAGES, LABELS)))],
    )

    @jax.jit
    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(loss)(params, *batch), state)
        return optax.apply_updates(params, updates), state

    carry = START, jax.jit(optimizer.init)(START)
    for batch in batches * EPOCHS:
        carry = step(*carry, batch)
    measure = jax.jit(loss)
    return np.mean([measure(carry[0], *batch) for batch in batches])


def by_pytorch():
    import torch
    from torch.nn import functional

    kernels = [torch.tensor(kernel.transpose(3, 2, 0, 1)).contiguous() for kernel in START[:2]]
    params = [leaf.requires_grad_() for leaf in (*kernels, torch.tensor(START[2]))]
    images, labels = torch.from_numpy(IMAGES).permute(0, 3, 1, 2), torch.from_numpy(LABELS)
    batches = [*zip(images.split(BATCH), labels.split(BATCH))]

    def batch_loss(x, labels):
        for kernel in params[:2]:
            x = functional.avg_pool2d(functional.conv2d(x, kernel, padding=1).relu(), 2)
        return functional.cross_entropy(x.permute(0, 2, 3, 1).flatten(1) @ params[2], labels)

    optimizer = torch.optim.Adam(params, RATE, fused=True)
    for batch in batches * EPOCHS:
        optimizer.zero_grad()
        batch_loss(*batch).backward()
        optimizer.step()
    with torch.no_grad():
        return np.mean([batch_loss(*batch).item() for batch in batches])


print(globals()[f"by_{sys.argv[1]}"]())

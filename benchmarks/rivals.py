"""The loops that jaxgd is measured against.

Each shuffles every epoch, trains on the short last batch, keeps the loss of each epoch, and returns
the final loss on all the data, as `minimize` does. Each function returns the call to time.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax


def optax_step(loss, optimizer, value_and_grad=None):
    value_and_grad = value_and_grad or jax.value_and_grad(lambda *args: loss(*args).mean())

    def step(carry, batch):
        params, state = carry
        value, gradient = value_and_grad(params, *batch)
        updates, state = optimizer.update(gradient, state, params)
        return (optax.apply_updates(params, updates), state), value

    return step


def expert_program(loss, optimizer, size, epochs, unroll=1, copy=False, value_and_grad=None):
    """One jit. With `copy`, each epoch gathers a shuffled copy of the data before it steps."""
    step = optax_step(loss, optimizer, value_and_grad)

    def run(params, data):
        rows = len(data[0]) if data else 1
        whole = rows // (size or rows) * (size or rows)
        take = lambda chosen: tuple(leaf[chosen] for leaf in data)

        def epoch(carry, key):
            order = jax.random.permutation(key, rows)
            chosen = order[:whole].reshape(-1, size)
            body = step if copy else lambda carry, chosen: step(carry, take(chosen))
            carry, values = jax.lax.scan(
                body, carry, take(chosen) if copy else chosen, unroll=unroll
            )
            total = values.sum() * size
            if whole < rows:
                carry, value = step(carry, take(order[whole:]))
                total += value * (rows - whole)
            return carry, total / rows

        carry = params, optimizer.init(params)
        if size is None:
            carry, history = jax.lax.scan(
                lambda c, _: step(c, data), carry, length=epochs, unroll=unroll
            )
        else:
            carry, history = jax.lax.scan(epoch, carry, jax.random.split(jax.random.key(0), epochs))
        return loss(carry[0], *data).mean(), carry[0], history

    return jax.jit(run)


def expert(task, optimizer, **options):
    program = expert_program(task.loss, optimizer, task.batch_size, task.epochs, **options)
    return lambda: program(task.params, task.data)[0]


def experts(task, optimizer, **options):
    """Plain, unrolled, and on a shuffled copy."""
    variants = [{}, {"unroll": 16 if jax.default_backend() == "gpu" else 4}]
    variants += [{"copy": True}] * (task.batch_size is not None)
    return [expert(task, optimizer, **variant, **options) for variant in variants]


def usual(task, optimizer, batches=None):
    """A Python loop over a jitted optax step."""
    step = jax.jit(optax_step(task.loss, optimizer))
    data, measure = list(map(np.asarray, task.data)), jax.jit(lambda *args: task.loss(*args).mean())

    def shuffled(rng):
        order = rng.permutation(len(data[0]))
        for first in range(0, len(order), task.batch_size):
            yield [leaf[order[first : first + task.batch_size]] for leaf in data]

    def run():
        carry, rng, history = (
            (task.params, optimizer.init(task.params)),
            np.random.default_rng(0),
            [],
        )
        for _ in range(task.epochs):
            for batch in (batches or shuffled)(rng):
                carry, value = step(carry, batch)
                history.append(value)
        return measure(carry[0], *task.data)

    return run


def numpy_descent(task, value_and_grad, rate):
    """Full-batch descent on a hand-derived gradient."""
    data = list(map(np.asarray, task.data))

    def run():
        params, history = jax.tree.map(np.array, task.params), []
        for _ in range(task.epochs):
            value, gradient = value_and_grad(np, params, *data)
            params = jax.tree.map(lambda p, g: p - np.float32(rate) * g, params, gradient)
            history.append(value)
        return value_and_grad(np, params, *data, value_only=True)

    return run


def scikit_learn(task, rate, classify):
    x, y = map(np.asarray, task.data)
    measure = jax.jit(lambda *args: task.loss(*args).mean())

    def run():
        import sklearn
        from sklearn.linear_model import SGDClassifier, SGDRegressor

        make = functools.partial(SGDClassifier, "log_loss") if classify else SGDRegressor
        model = make(
            penalty=None,
            learning_rate="constant",
            eta0=rate,
            max_iter=task.epochs,
            tol=None,
            random_state=0,
        )
        with sklearn.config_context(assume_finite=True):
            model.fit(x, y)
        return measure({"w": model.coef_.ravel(), "b": model.intercept_[0]}, *task.data)

    return run


def pytorch(task, rate, kind, graphs=False):
    """`kind` is "squared" or "logistic" (plain descent), or "network" (Adam)."""
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"

    @functools.cache
    def tensors():
        import torch

        x, y = (torch.tensor(np.asarray(leaf), device=device) for leaf in task.data)
        return x, y.long() if kind == "network" else y

    def run():
        import torch
        from torch.nn import functional

        x, y = tensors()
        params = [
            torch.tensor(np.asarray(leaf), device=device, requires_grad=True)
            for leaf in jax.tree.leaves(task.params)
        ]

        def loss(x, y):
            if kind == "network":
                for weights, bias in zip(params[:-2:2], params[1:-2:2]):
                    x = torch.addmm(bias, x, weights).relu()
                return functional.cross_entropy(torch.addmm(params[-1], x, params[-2]), y)
            z = torch.addmv(params[0], x, params[1])
            return (
                functional.mse_loss(z, y) / 2
                if kind == "squared"
                else functional.binary_cross_entropy_with_logits(z, y)
            )

        optimizer = (
            torch.optim.Adam(params, rate, fused=True, capturable=graphs)
            if kind == "network"
            else torch.optim.SGD(params, rate, fused=True)
        )
        total = torch.zeros((), device=device)

        def step(chosen):
            optimizer.zero_grad()
            value = loss(x[chosen], y[chosen])
            value.backward()
            optimizer.step()
            total.add_(value.detach())

        torch.manual_seed(0)
        fast = _graphed(torch, step, task.batch_size) if graphs else step
        for _ in range(task.epochs):
            for chosen in torch.randperm(len(y), device=device).split(task.batch_size):
                (fast if len(chosen) == task.batch_size else step)(chosen)
        with torch.no_grad():
            return loss(x, y)

    return run


def _graphed(torch, step, size):
    chosen, side = torch.arange(size, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # capture needs the optimizer's state to exist
        step(chosen)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(chosen)

    def replay(rows):
        chosen.copy_(rows)
        graph.replay()

    return replay


def expert_while(loss, start, optimizer, tolerance, unroll):
    """Descends until the gradient is small, testing it every `unroll` steps."""
    step = optax_step(loss, optimizer)

    @jax.jit
    def run(start):
        def steps(loop):
            carry = jax.lax.scan(lambda c, _: step(c, ()), loop[1], length=unroll, unroll=True)[0]
            return loop[0] + unroll, carry

        steep = lambda params: jnp.linalg.norm(jax.grad(loss)(params)) > tolerance
        unfinished = lambda loop: (loop[0] < 10**6) & steep(loop[1][0])
        return loss(
            jax.lax.while_loop(unfinished, steps, (0, (start, optimizer.init(start))))[1][0]
        )

    return lambda: run(start)

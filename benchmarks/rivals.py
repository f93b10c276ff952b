"""The loops that jaxgd is measured against.

Each shuffles every epoch, trains on the short last batch, keeps the loss of each epoch, and returns
the final loss on all the data, as `minimize` does. Each function returns the call to time.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize

# Below this, one dispatch for each epoch can cost more than sorting random keys inside the jit.
FEW_ROWS = 4096
L_BFGS_B = "SciPy L-BFGS-B, jitted gradient"


def optax_step(loss, optimizer, value_and_grad=None):
    value_and_grad = value_and_grad or jax.value_and_grad(lambda *args: loss(*args).mean())

    def step(carry, batch):
        params, state = carry
        value, gradient = value_and_grad(params, *batch)
        updates, state = optimizer.update(gradient, state, params)
        return (optax.apply_updates(params, updates), state), value

    return step


def mean_loss(loss, params, data, chunk=None):
    """Over all rows. Chunks keep a network's intermediate values in cache."""
    if chunk is None or len(data[0]) <= chunk:
        return loss(params, *data).mean()
    rows = len(data[0])
    total = lambda first, size: loss(
        params, *(jax.lax.dynamic_slice_in_dim(leaf, first, size) for leaf in data)
    ).sum()
    whole = rows // chunk * chunk
    sums = jax.lax.map(lambda first: total(first, chunk), jnp.arange(0, whole, chunk))
    return (sums.sum() + (total(whole, rows - whole) if whole < rows else 0)) / rows


def scanned_epoch(step, size, carry, order, data, unroll=1, copy=False):
    """With `copy`, it gathers a shuffled copy of the data before it steps."""
    rows, whole = len(order), len(order) // size * size
    take = lambda chosen: tuple(leaf[chosen] for leaf in data)
    chosen = order[:whole].reshape(-1, size)
    body = step if copy else lambda carry, chosen: step(carry, take(chosen))
    carry, values = jax.lax.scan(body, carry, take(chosen) if copy else chosen, unroll=unroll)
    total = values.sum() * size
    if whole < rows:
        carry, value = step(carry, take(order[whole:]))
        total += value * (rows - whole)
    return carry, total / rows


def expert_program(loss, optimizer, size, epochs, value_and_grad=None, chunk=None, **variant):
    """The whole run in one jit."""
    step = optax_step(loss, optimizer, value_and_grad)

    def run(params, data):
        def epoch(carry, key):
            order = jax.random.permutation(key, len(data[0]))
            return scanned_epoch(step, size, carry, order, data, **variant)

        carry = params, optimizer.init(params)
        if size is None:
            carry, history = jax.lax.scan(
                lambda c, _: step(c, data), carry, length=epochs, **variant
            )
        else:
            carry, history = jax.lax.scan(epoch, carry, jax.random.split(jax.random.key(0), epochs))
        return mean_loss(loss, carry[0], data, chunk), carry[0], history

    return jax.jit(run)


def expert(task, optimizer, **options):
    program = expert_program(task.loss, optimizer, task.batch_size, task.epochs, **options)
    return lambda: program(task.params, task.data)[0]


def shuffled_by_numpy(task, init, epoch, chunk=None):
    """`epoch` returns before its work is done, so the next shuffle overlaps with it."""
    begin = jax.jit(lambda params: (jax.tree.map(jnp.copy, params), init(params)))
    measure = jax.jit(functools.partial(mean_loss, task.loss, chunk=chunk))

    def run():
        carry, rng, history = begin(task.params), np.random.default_rng(0), []
        for _ in range(task.epochs):
            order = rng.permutation(len(task.data[0])).astype(np.int32)
            carry, value = epoch(carry, order, task.data)
            history.append(value)
        return measure(carry[0], task.data)

    return run


def jitted_epochs(task, init, step, chunk=None, **variant):
    """A scan over NumPy's shuffled indices, which updates the state in place."""
    epoch = functools.partial(scanned_epoch, step, task.batch_size, **variant)
    return shuffled_by_numpy(task, init, jax.jit(epoch, donate_argnums=0), chunk)


def jitted_steps(task, init, step, chunk=None):
    """No scan: a heavy step hides its dispatch, and XLA may compile it better outside a loop."""

    @functools.partial(jax.jit, donate_argnums=0)
    def on_rows(carry, chosen, data):
        return step(carry, tuple(leaf[chosen] for leaf in data))

    def epoch(carry, order, data):
        values = []
        for first in range(0, len(order), task.batch_size):
            carry, value = on_rows(carry, order[first : first + task.batch_size], data)
            values.append(value)
        return carry, values

    return shuffled_by_numpy(task, init, epoch, chunk)


def experts(task, optimizer, chunk=None, heavy=False):
    """The variants that can be the fastest. Unrolling and copying cannot help a `heavy` step."""
    variants = [{}] if heavy else [{}, {"unroll": 4}]
    if task.batch_size is None:
        return [expert(task, optimizer, chunk=chunk, **variant) for variant in variants]
    if not heavy:
        variants.append({"copy": True})
    parts = task, optimizer.init, optax_step(task.loss, optimizer), chunk
    calls = [jitted_epochs(*parts, **variant) for variant in variants]
    if heavy:
        calls.append(jitted_steps(*parts))
    if len(task.data[0]) < FEW_ROWS and not heavy:
        calls += [expert(task, optimizer, chunk=chunk, **variant) for variant in variants]
    return calls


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


def fitted_sgd(x, y, rate, epochs, classify):
    import sklearn
    from sklearn.linear_model import SGDClassifier, SGDRegressor

    make = functools.partial(SGDClassifier, "log_loss") if classify else SGDRegressor
    model = make(
        penalty=None, learning_rate="constant", eta0=rate, max_iter=epochs, tol=None, random_state=0
    )
    with sklearn.config_context(assume_finite=True):
        return model.fit(x, y)


def scikit_learn(task, rate, classify):
    x, y = map(np.asarray, task.data)
    measure = jax.jit(lambda *args: task.loss(*args).mean())

    def run():
        model = fitted_sgd(x, y, rate, task.epochs, classify)
        return measure({"w": model.coef_.ravel(), "b": model.intercept_[0]}, *task.data)

    return run


def pytorch(task, rate, kind, graphs=False):
    """`kind` is "squared" or "logistic" (plain descent), or "network" (Adam)."""
    device = "cuda" if graphs else "cpu"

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


def l_bfgs_b(loss, start, data):
    both = jax.jit(jax.value_and_grad(loss))
    return lambda: scipy.optimize.minimize(both, start, data, "L-BFGS-B", jac=True).fun


def optimistix_fit(residuals):
    import optimistix

    method = optimistix.LevenbergMarquardt(1e-8, 1e-8)
    function = lambda p, data: residuals(p, *data)
    return lambda start, *data: optimistix.least_squares(
        function, method, jnp.asarray(start), data, max_steps=2000, throw=False
    )


def levenberg_marquardt(residuals, start, data):
    fit = functools.cache(lambda: optimistix_fit(residuals))
    return lambda: jnp.mean(residuals(fit()(start, *data).value, *data) ** 2) / 2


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

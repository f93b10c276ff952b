"""The middle of the sandwich: the sum of outer products of the rows' gradients.

The gradients are taken along the Hessian's axes and not along the parameters. That keeps their
digits when the fit is ill-conditioned, and serves a loss that computes all its rows together.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Array, Scalar
from jaxgd._data.chunking import Chunking
from jaxgd._data.loader_rows import LoaderRows
from jaxgd._objective import derivatives, jacobians
from jaxgd._objective.gauss_newton import has_no_pushforward
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.loader_pass import batch_losses
from jaxgd._objective.loss import Loss
from jaxgd._objective.precision import full_precision
from jaxgd._staging.cache import bound
from jaxgd._trees import Leaves

_CHUNK_ELEMENTS = 2**21  # scores and intermediate values of a chunk that is ours to choose
_LARGEST_BLOCK = 2**26  # scores held at once, of rows that cannot be taken in chunks


def score_products(
    landscape: Landscape, x: np.ndarray, axes: np.ndarray, clusters: np.ndarray | None
) -> np.ndarray:
    """For one fit on the host. `clusters` numbers each row's cluster from zero."""
    loss, count = landscape.loss, landscape.loss.rows.count
    params, directions = landscape.unflatten(x), landscape.unflatten(axes)
    is_whole = not loss.objective.per_example and loss.objective.chunking.size is None
    is_whole &= not isinstance(loss.rows, LoaderRows) and not has_no_pushforward(loss.objective)
    if is_whole and count * len(axes) > _LARGEST_BLOCK:
        products = bound(_pulled_back, loss)(params, directions, clusters)
        return np.asarray(landscape.flatten(products, axes.shape[:1]), float) @ axes.T

    sums = np.zeros((len(axes), len(axes) if clusters is None else clusters.max() + 1))
    done = 0
    for block in _blocks(loss, params, directions):
        if clusters is None:
            sums += block @ block.T
        else:
            add_by_cluster(sums, block, clusters[done : done + block.shape[1]])
        done += block.shape[1]
    return (sums if clusters is None else sums @ sums.T) / done**2


def add_by_cluster(sums: np.ndarray, scores: np.ndarray, clusters: np.ndarray) -> None:
    """Along the last axis."""
    order = np.argsort(clusters, kind="stable")
    present, firsts = np.unique(clusters[order], return_index=True)
    sums[..., present] += np.add.reduceat(scores[..., order], firsts, axis=-1)


def whole_scores(landscape: Landscape, x: Array, axes: Array) -> Array:
    """Of all the rows at once, in a traced program."""
    loss = landscape.loss
    size = loss.objective.chunking.size or loss.rows.count
    params, directions = landscape.unflatten(x), landscape.unflatten(axes)
    if loss.objective.per_example or size >= loss.rows.count:
        return _scores(loss.with_objective(chunking=Chunking()), params, directions, 0)
    starts = np.arange(0, loss.rows.count, size, dtype=np.int32)
    at = lambda start: _scores(loss, params, directions, jnp.minimum(start, loss.rows.count - size))
    blocks = jax.lax.map(at, starts)  # of which the last overlaps the one before it
    earlier = blocks[:-1].swapaxes(0, 1).reshape(len(axes), -1)
    return jnp.concat([earlier, blocks[-1, :, starts[-1] - loss.rows.count :]], axis=1)


def _blocks(loss: Loss, params: Leaves, directions: Leaves) -> Iterator[np.ndarray]:
    """The scores of the rows in stored order: one row of a block for each direction."""
    on = lambda program, start: np.asarray(program(params, directions, np.int32(start)), float)
    if isinstance(loss.rows, LoaderRows):
        for batch in batch_losses(loss):
            yield from _blocks(batch, params, directions)
        return
    count, size = loss.rows.count, loss.objective.chunking.size or loss.rows.count
    if loss.objective.per_example:
        size = min(size, max(1, _CHUNK_ELEMENTS // (len(directions[0]) + loss.objective.widest(1))))
    program = bound(_scores, loss.with_objective(chunking=Chunking(size := min(size, count))))
    for start in range(0, count, size):
        # The last chunk overlaps the one before it, which spares it a compile of its own.
        overlap = max(start + size - count, 0)
        yield on(program, start - overlap)[:, overlap:]


def _scores(loss: Loss, params: Leaves, directions: Leaves, start: Scalar) -> jax.Array:
    objective, at_once = loss.objective, derivatives.products_at_once(loss)
    chunk = loss.rows.slice(start, objective.chunking.size or loss.rows.count)
    terms = lambda params, rows=chunk: objective.terms(params, rows, loss.context)
    with full_precision(objective.platform):
        if not has_no_pushforward(objective):
            return jacobians.on_each(_pushforward(loss, terms, params), directions, at_once)
        of_row = lambda row: jacobians.jacobian_by_rows(
            lambda params: terms(params, [leaf[None] for leaf in row]), params, 1
        )[0]
        if objective.per_example:
            gradients = jax.vmap(of_row)(chunk)
        else:
            gradients = jacobians.jacobian_by_rows(terms, params, at_once)
        return (
            jnp.concat([leaf.reshape(len(leaf), -1) for leaf in directions], axis=1) @ gradients.T
        )


def _pulled_back(loss: Loss, params: Leaves, directions: Leaves, clusters: Array | None) -> Leaves:
    """The sum of outer products times each direction, holding only a few directions' scores."""
    objective, count = loss.objective, loss.rows.count
    terms = lambda params: objective.terms(params, loss.rows.slice(0, count), loss.context) / count

    with full_precision(objective.platform):
        push, pull_back = _pushforward(loss, terms, params), jax.vjp(terms, params)[1]

        def times(direction: Leaves) -> Leaves:
            scores = push(direction)
            if clusters is not None:
                scores = jax.ops.segment_sum(scores, clusters, count)[clusters]
            return pull_back(scores)[0]

        return jacobians.on_each(times, directions, derivatives.products_at_once(loss))


def _pushforward(loss: Loss, terms: jacobians.Function, params: Leaves) -> jacobians.Function:
    in_reverse = loss.objective.has_custom_vjp
    return (jacobians.pushforward_in_reverse if in_reverse else jacobians.pushforward)(
        terms, params
    )

"""The loss as a function of one real vector, for the code that reasons about curvature."""

import contextlib
import functools
import math
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd._backend import Array, Scalar, cond, into, like_xla, map_rows, namespace
from jaxgd._data.rows import Resident
from jaxgd._objective import derivatives, differences
from jaxgd._objective.limits import Limits, Region, region
from jaxgd._objective.linearisation import is_linearised, linearisation
from jaxgd._objective.loss import Loss, Outputs
from jaxgd._objective.precision import full_precision
from jaxgd._staging.cache import bound
from jaxgd._staging.threads import cores, map_in_threads
from jaxgd._trees import Leaves

# Parameters. A dense Hessian is always used up to the first count, and never past the second.
DENSE_ALWAYS, DENSE_AT_MOST = 24, 256
SAMPLED_DENSE_AT_MOST = 768  # for the Hessian of a sample of the rows

# A Hessian is dear from so many parameters, and so many operations for one value times that count;
# but not if those are few for each number read, since one pass over the data serves all products.
_DEAR_SIZE, _DEAR_OPERATIONS, _DEAR_INTENSITY = 4, 2**25, 8

# Operations, in all or for each parameter. Below both, the gradient's program gives the loss too:
# compiling one for the loss alone would take longer than all the gradients wasted.
_VALUE_APART_FROM, _VALUE_APART_EACH = 2**28, 2**17
_THREADS_FROM = 2**23  # operations: a millisecond or so


def real_size(params: Leaves) -> int:
    return sum(math.prod(leaf.shape) * (1 + (leaf.dtype.kind == "c")) for leaf in params)


class _Geometry(NamedTuple):
    spans: list[slice]  # of each leaf in the vector
    dtype: np.dtype
    eps: float


@functools.lru_cache(128)
def _geometry(leaves: tuple[tuple[int, np.dtype], ...], of_loss: np.dtype) -> _Geometry:
    ends = np.cumsum([0] + [size * (1 + (dtype.kind == "c")) for size, dtype in leaves]).tolist()
    kinds = list(map(jnp.finfo, {of_loss, *(dtype for _, dtype in leaves)}))
    dtype, eps = np.result_type(*(kind.dtype for kind in kinds)), max(float(k.eps) for k in kinds)
    return _Geometry(list(map(slice, ends, ends[1:])), dtype, eps)


class Landscape:
    """With NumPy leaves for `like`, its vectors are NumPy's and only the loss is compiled.

    A `thorough` one also takes differences where autodiff's Hessian is not finite. A search can do
    without that, which is slow to compile.
    """

    def __init__(self, loss: Loss, limits: Limits, like: Leaves, thorough: bool = False) -> None:
        # A search takes tens of passes, too few to repay the compile of chunks issued together.
        self.loss, self.limits, self.like = loss.in_plain_chunks(), limits, like
        self.xp, self._thorough = namespace(like), thorough
        leaves = tuple((leaf.size, leaf.dtype) for leaf in like)
        self._spans, self.dtype, self.eps = _geometry(leaves, loss.objective.dtype)
        self.size: int = self._spans[-1].stop
        self._box = self._flat_box() if limits.is_box else None

    def full_precision(self) -> AbstractContextManager[Any]:
        return full_precision(self.loss.objective.platform)

    def flatten(self, leaves: Leaves, axes: tuple[int, ...] = ()) -> Array:
        """`axes` are leading axes that are kept."""
        parts = []
        for leaf, like in zip(leaves, self.like):
            leaf = self.xp.asarray(leaf).reshape(*axes, like.size)
            parts += [leaf.real, leaf.imag] if like.dtype.kind == "c" else [leaf]
        joined = parts[0] if len(parts) == 1 else self.xp.concat(parts, axis=-1)
        return self.xp.asarray(joined, self.dtype)

    def unflatten(self, x: Array) -> Leaves:
        leaves, axes = [], x.shape[:-1]
        for span, like in zip(self._spans, self.like):
            part = x[..., span]
            if like.dtype.kind == "c":
                part = part[..., : like.size] + 1j * part[..., like.size :]
            leaves.append(part.reshape(axes + like.shape).astype(like.dtype, copy=False))
        return leaves

    def feasible(self, x: Array) -> Array:
        if self._box is not None:
            return self.xp.clip(x, *self._box[:2])
        if self.limits.prox is None:
            return x
        return self.flatten(self.limits.feasible(self.unflatten(x)))

    def region(self, x: Array, gradient: Array) -> Region:
        if self._box is not None:
            found, (lower, upper, _) = region(x, gradient, *self._box), self._box
            # Only a penalty narrows the bounds, so without one these need not be held twice.
            return found if self.limits.l1 else found._replace(lower=lower, upper=upper)
        unbounded = self.dtype.type(np.inf)
        return Region(gradient, self.xp.ones(x.shape, bool), -unbounded, unbounded)

    def penalty_slope(self, x: Array) -> Array | float:
        """A subgradient of the L1 penalty."""
        return 0.0 if self._box is None else self._box[2] * self.xp.sign(x)

    def _flat_box(self) -> tuple[Array, Array, Array | float]:
        """The lower bounds, upper bounds and L1 strengths."""
        limits, shapes = self.limits, [like.shape for like in self.like]
        spread = lambda leaves: self.flatten(list(map(self.xp.broadcast_to, leaves, shapes)))
        return spread(limits.lower), spread(limits.upper), spread(limits.l1) if limits.l1 else 0.0

    def value(self, x: Array) -> Scalar:
        """The loss with its penalty."""
        if self.xp is np and not self.has_own_value:
            return self.value_and_gradient(x)[0]
        params = self.unflatten(x)
        return self._penalised(self._value(params), params)

    def value_and_gradient(self, x: Array) -> tuple[Scalar, Array]:
        """The loss with its penalty, and the gradient without."""
        outputs, gradient = self.outputs_and_gradient(x)
        return outputs.value, gradient

    def gradients(self, points: Array) -> Array:
        """At each row. A dear loss seldom fills the cores, so the host takes several at once."""
        slope, objective = lambda x: self.value_and_gradient(x)[1], self.loss.objective
        is_long = _THREADS_FROM <= self.loss.flops < math.inf and objective.platform == "cpu"
        is_local = isinstance(self.loss.rows, Resident) and self.loss.rows.mesh is None
        # The user's own Python may not be safe in threads.
        if self.xp is not np or not is_long or not is_local or objective.has_callback:
            return map_rows(slope, points)
        threads = min(cores(), derivatives.products_at_once(self.loss))
        return np.stack(map_in_threads(like_xla()(slope), points, threads))

    def outputs_and_gradient(self, x: Array) -> tuple[Outputs, Array]:
        params = self.unflatten(x)
        outputs, gradient = self._gradient(params)[:2]
        value, aux = self._penalised(outputs, params), into(self.xp, outputs.aux)
        return Outputs(value, outputs.state, aux), self.flatten(gradient)

    def _penalised(self, outputs: Outputs, params: Leaves) -> Scalar:
        value = self.xp.asarray(outputs.value) + self.limits.penalty(params)
        return value.astype(self.dtype)

    def hessian_times(self, x: Array, vectors: Array, scale: Array | None = None) -> Array:
        """The Hessian times one vector, or times each row of a matrix.

        Where autodiff gives no answer it takes differences, which `scale` helps to size.
        """
        if vectors.ndim == 1:
            return self.hessian_times(x, vectors[None], scale)[0]
        xp = self.xp

        def by_differences() -> Array:
            program = self._gradient_of(self._trusted)
            gradient = lambda point: self.flatten(program(self.unflatten(point))[1])
            units = xp.zeros_like(x) if scale is None else scale
            times = lambda vector: differences.hessian_times(gradient, x, vector, units, self.eps)
            return map_rows(times, vectors)

        if not derivatives.has_hessian(self._trusted):
            return by_differences()
        try:
            products = self._products(self.unflatten(x), self.unflatten(vectors))
        except NotImplementedError:
            derivatives.note_no_hessian(self._trusted)
            return by_differences()
        exact = self.flatten(products, vectors.shape[:1])
        if not self._thorough:
            return exact
        return cond(
            xp.isfinite(exact).all() | ~xp.isfinite(vectors).all(), lambda: exact, by_differences
        )

    @functools.cached_property
    def _trusted(self) -> Loss:
        return self.loss.with_trusted_gradient().in_plain_chunks()

    @functools.cached_property
    def has_own_value(self) -> bool:
        """Whether the loss alone is worth a program."""
        flops = self.loss.flops
        is_long = flops >= min(_VALUE_APART_FROM, _VALUE_APART_EACH * self.size)
        return flops < math.inf and (is_long or self._has_dear_products)

    @functools.cached_property
    def _value(self) -> bound[Outputs]:
        return derivatives.value_program(self.loss, self.like)

    @functools.cached_property
    def _products(self) -> bound[Leaves]:
        products = derivatives.hessian_products
        return derivatives.products_program(products, self._trusted, self.like, self.size)

    def _gradient_of(self, loss: Loss) -> bound[Any]:
        """A program whose first two results are the outputs and the gradient."""
        if self._is_linearised:
            return bound(linearisation, loss)
        return derivatives.gradient_program(loss, self.like)

    @functools.cached_property
    def _is_linearised(self) -> bool:
        return self.xp is np and is_linearised(self.loss, self.like)

    @functools.cached_property
    def _gradient(self) -> bound[Any]:
        program = self._gradient_of(self.loss)
        if not program.is_new or self.xp is not np:
            return program
        program.compile_ahead(self.like)
        if self.has_own_value:
            self._value.compile_ahead(self.like)
        if self._wants_products:
            # Whatever wants a landscape's slope wants its curvature next.
            count = self.size if self.has_dense_hessian or self.has_dense_sample else 1
            with contextlib.suppress(NotImplementedError):
                self.on_sample().compile_products_ahead(count)
        return program

    def compile_ahead(self) -> None:
        """Starts on the gradient, and on what is usually wanted after it."""
        self._gradient.compile_ahead(self.like)

    def compile_products_ahead(self, count: int) -> None:
        if self._products.is_new:
            vectors = self.unflatten(np.zeros((count, self.size), self.dtype))
            self._products.compile_ahead(self.like, vectors)

    @property
    def _wants_products(self) -> bool:
        is_spared = self.has_dear_hessian and self.has_dense_hessian
        return derivatives.has_hessian(self._trusted) and not is_spared

    @property
    def has_dear_hessian(self) -> bool:
        """Whether each of its columns costs a gradient or more, and that time is felt."""
        is_absent = not self._trusted.objective.is_twice_differentiable
        return self.size > 1 if is_absent else self._has_dear_products

    @property
    def _has_dear_products(self) -> bool:
        loss = self.loss
        if self.size < _DEAR_SIZE or self.size * loss.flops < _DEAR_OPERATIONS:
            return False
        if not isinstance(loss.rows, Resident):
            return False
        captured = next(iter(loss.objective.losses.values())).arrays
        return loss.flops >= _DEAR_INTENSITY * sum(x.size for x in (*captured, *loss.rows.leaves))

    @functools.cached_property
    def sample_rows(self) -> int | None:
        """How many rows give a good enough Hessian to precondition with, if far fewer than all."""
        rows, objective = self.loss.rows, self._trusted.objective
        enough = max(4096, 64 * self.size) if self.size <= SAMPLED_DENSE_AT_MOST else 4096
        on_one_device = isinstance(rows, Resident) and rows.mesh is None
        worthwhile = self.size > DENSE_ALWAYS and rows.count >= 8 * enough
        takes_any_rows = objective.per_example and not objective.gradients
        return enough if takes_any_rows and on_one_device and worthwhile else None

    @property
    def has_dense_hessian(self) -> bool:
        """Whether forming the whole Hessian, on all the rows, is cheap enough to do often."""
        return self.size <= DENSE_AT_MOST and self.sample_rows is None

    @property
    def has_dense_sample(self) -> bool:
        return self.size <= SAMPLED_DENSE_AT_MOST and self.sample_rows is not None

    def on_sample(self) -> "Landscape":
        """Itself, if a sample is not worthwhile."""
        if self.sample_rows is None:
            return self
        assert isinstance(self.loss.rows, Resident)
        return type(self)(
            self.loss.on(self.loss.rows.sample(self.sample_rows)), self.limits, self.like
        )

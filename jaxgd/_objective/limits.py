"""Constraints and non-smooth penalties, as they act on a step."""

from typing import NamedTuple

import jax
import numpy as np

from jaxgd._backend import Array, Scalar, into, namespace
from jaxgd._objective.relations import Relations
from jaxgd._objective.simplex import centred, normalised
from jaxgd._staging.cache import compiled
from jaxgd._staging.traced import Traced
from jaxgd._trees import Leaves, Tree, cast_like, difference, pytree, static, total


class Region(NamedTuple):
    """The box around a point in which bounds and an L1 penalty leave the loss smooth.

    Its slope is the projected gradient, or with a penalty the pseudo-gradient of OWL-QN (Andrew
    and Gao, 2007).
    """

    slope: Array  # the gradient there, and zero for whatever is pinned
    free: Array
    lower: Array
    upper: Array

    def inwards(self, x: Array, direction: Array) -> Array:
        """Without the parts that would leave the box at once."""
        leaves = ((x <= self.lower) & (direction < 0)) | ((x >= self.upper) & (direction > 0))
        return namespace(direction).where(leaves, 0, direction)


def region(x: Array, gradient: Array, lower: Array, upper: Array, l1: Array | float) -> Region:
    xp = namespace(x, gradient)
    # From zero, a penalised parameter may move only to the side that its gradient favours.
    side = xp.where(x == 0, -xp.sign(gradient), xp.sign(x))
    lower = xp.where((l1 > 0) & (side >= 0), xp.maximum(lower, 0), lower)
    upper = xp.where((l1 > 0) & (side <= 0), xp.minimum(upper, 0), upper)
    slope = gradient + l1 * side
    pinned = ((x <= lower) & (slope > 0)) | ((x >= upper) & (slope < 0)) | (lower == upper)
    return Region(xp.where(pinned, 0, slope), ~pinned, lower, upper)


@pytree
class Limits:
    """Bounds, L1 strengths, simplices and relations; or else a projection or proximal map."""

    lower: Leaves | None = None
    upper: Leaves | None = None
    l1: Leaves | None = None
    prox: Traced | None = None  # (params, rate) -> params; a projection ignores the rate
    prox_penalty: Traced | None = None
    relations: Relations | None = None
    simplex: tuple[int, ...] = static(default=())  # its leaves, which have bounds too

    @property
    def is_box(self) -> bool:
        return self.lower is not None

    @property
    def constrains(self) -> bool:
        return self.is_box or self.prox is not None or self.relations is not None

    @property
    def couples(self) -> bool:
        """Whether there are constraints that tie parameters together, other than by a map."""
        return self.relations is not None or bool(self.simplex)

    def penalty(self, params: Leaves) -> Scalar:
        if self.l1 is not None:
            return total([l1 * abs(leaf) for l1, leaf in zip(self.l1, params)])
        if self.prox_penalty is None:
            return 0.0
        return into(namespace(params), _call(self.prox_penalty, params))

    def regions(self, params: Leaves, gradient: Leaves) -> list[Region]:
        assert self.lower is not None and self.upper is not None
        l1 = self.l1 or [0.0] * len(params)
        gradient = list(gradient)
        for at in self.simplex:
            gradient[at] = centred(params[at], gradient[at], self.lower[at], self.upper[at])
        return list(map(region, params, gradient, self.lower, self.upper, l1))

    def slopes(self, params: Leaves, gradient: Leaves) -> Leaves:
        """The part of the gradient that a step can follow."""
        if not self.is_box:
            return gradient
        return cast_like([r.slope for r in self.regions(params, gradient)], gradient)

    def feasible(self, params: Leaves) -> Leaves:
        """Within all the limits but the relations, which take a search to meet."""
        if self.lower is not None and self.upper is not None:
            clip = namespace(params).clip
            return cast_like(self._summed(list(map(clip, params, self.lower, self.upper))), params)
        return params if self.prox_penalty is not None else self.proximal(params, 0.0)

    def proximal(self, params: Leaves, rate: Scalar) -> Leaves:
        if self.prox is None:
            return params
        xp = namespace(params)
        rate = xp.asarray(rate, jax.dtypes.canonicalize_dtype(np.float64))
        return cast_like(into(xp, _call(self.prox, params, rate)), params)

    def moved(self, params: Leaves, updates: Leaves, gradient: Leaves, rate: Scalar) -> Leaves:
        """`params + updates`, kept within the limits. `rate` is for a proximal map."""
        moved = cast_like([leaf + update for leaf, update in zip(params, updates)], params)
        if not self.is_box:
            return self.proximal(moved, rate)
        clip, regions = namespace(params).clip, self.regions(params, gradient)
        clipped = [clip(x, r.lower, r.upper) for x, r in zip(moved, regions)]
        return cast_like(self._summed(clipped), params)

    def mapped_gradient(self, params: Leaves, gradient: Leaves, rate: Scalar) -> Leaves:
        """The gradient mapping: the slope that a step at `rate` follows, after the proximal map."""
        moved = cast_like([x - rate * g for x, g in zip(params, gradient)], params)
        # Written so that a gradient too small to move a parameter is not rounded to zero.
        undone = difference(moved, self.proximal(moved, rate))
        return cast_like([g + part / rate for g, part in zip(gradient, undone)], gradient)

    def _summed(self, params: Leaves) -> Leaves:
        assert self.lower is not None and self.upper is not None
        return [
            normalised(x, self.lower[at], self.upper[at]) if at in self.simplex else x
            for at, x in enumerate(params)
        ]


@compiled
def _call(function: Traced, *args: Tree) -> Tree:
    return function(*args)

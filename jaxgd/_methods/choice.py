"""jaxgd's own method for a call: the one that it names, or else the cheapest that suits."""

from jaxgd._methods.averaged_adam import AveragedAdam
from jaxgd._methods.bfgs import BFGS, repays_a_matrix
from jaxgd._methods.contract import Method
from jaxgd._methods.gauss_newton import GaussNewton
from jaxgd._methods.lbfgs import LBFGS
from jaxgd._methods.monotone import Monotone
from jaxgd._methods.newton import Newton
from jaxgd._methods.nonsmooth import with_kinks
from jaxgd._methods.proximal_gradient import ProximalGradient
from jaxgd._methods.sqp import SQP
from jaxgd._methods.truncated_gauss_newton import TruncatedGaussNewton
from jaxgd._objective.gauss_newton import has_no_pushforward
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._trees import Leaves, shapes_of

NAMES = ("newton", "gauss-newton", "bfgs", "lbfgs")
# Parameters. Past the first, an eigendecomposition takes seconds; past the second, a matrix of
# doubles and its working copies take gigabytes.
_DECOMPOSED_AT_MOST, _MATRIX_AT_MOST = 2048, 10_000
_JACOBIAN_OF_MANY_ROWS = 64  # parameters; its product then takes about as long as a solve's passes
_DECOMPOSITION = 8  # times the cube of the size: its operations


def is_own_method(optimizer: object, rate: object) -> bool:
    return isinstance(optimizer, str) or (optimizer is None and rate is None)


def choose_method(
    name: str | None,
    loss: Loss,
    params: Leaves,
    limits: Limits,
    is_exact: bool,
    tables: frozenset[int],
) -> Method:
    """`is_exact`: each step sees the very loss that is being minimized. `tables` may go by rows."""
    if name is None and not is_exact:
        return AveragedAdam(tuple(sorted(tables)))
    if limits.couples:
        return with_kinks(SQP(), loss, params, limits)
    if limits.prox is not None:
        return with_kinks(ProximalGradient(), loss, params, limits)
    landscape = Landscape(loss, Limits(), shapes_of(params))
    if name is None:
        return with_kinks(_named(_cheapest(landscape, limits), landscape), loss, params, limits)
    _refuse_unsuited(name, landscape, is_exact)
    return _named(name, landscape)


def _named(name: str, landscape: Landscape) -> Monotone:
    match name:
        case "gauss-newton":
            return GaussNewton() if _holds_jacobian(landscape) else TruncatedGaussNewton()
        case "newton":
            return Newton()
        case "bfgs":
            return BFGS()
        case _:
            return LBFGS()


def _cheapest(landscape: Landscape, limits: Limits) -> str:
    objective = landscape.loss.objective
    if objective.least_squares and not objective.gradients and not has_no_pushforward(objective):
        return "gauss-newton"
    if landscape.has_dense_hessian:
        return "bfgs" if landscape.has_dear_hessian else "newton"
    # BFGS updates its matrix for each parameter that meets or leaves a bound, which adds up.
    return "bfgs" if repays_a_matrix(landscape) and not limits.is_box else "lbfgs"


def _holds_jacobian(landscape: Landscape) -> bool:
    """Conjugate gradients are quicker on easy problems, but only a matrix solves hard ones."""
    objective, size = landscape.loss.objective, landscape.size
    if has_no_pushforward(objective) or objective.has_while:  # products need both modes
        return True
    if landscape.sample_rows is not None:  # which preconditions them well
        return size <= _JACOBIAN_OF_MANY_ROWS
    is_dear_anyway = _DECOMPOSITION * size**2 <= landscape.loss.flops
    return size <= (_DECOMPOSED_AT_MOST if is_dear_anyway else _DECOMPOSED_AT_MOST // 2)


def _refuse_unsuited(name: str, landscape: Landscape, is_exact: bool) -> None:
    if name not in NAMES:
        raise ValueError(
            f"optimizer={name!r} is none of jaxgd's own methods: {', '.join(map(repr, NAMES))}. For"
            " any other, pass an optax transformation: optimizer=optax.adam(1e-3)."
        )
    if not is_exact:
        raise ValueError(
            f"optimizer={name!r} needs the same loss at every step, so it cannot be used with"
            " mini-batches, a key, a step or state. Leave out either those or the optimizer."
        )
    if name == "gauss-newton" and not landscape.loss.objective.least_squares:
        raise ValueError(
            "optimizer='gauss-newton' needs residuals to minimize: make the loss with"
            " jaxgd.least_squares(residuals)."
        )
    decomposes = name == "newton" or (name == "gauss-newton" and _holds_jacobian(landscape))
    most = _DECOMPOSED_AT_MOST if decomposes else _MATRIX_AT_MOST
    if (decomposes or name == "bfgs") and landscape.size > most:
        raise ValueError(
            f"optimizer={name!r} would hold a square matrix of {landscape.size:,} parameters, and"
            f" its limit is {most:,}. Use optimizer='lbfgs'."
        )

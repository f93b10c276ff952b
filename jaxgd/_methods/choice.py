"""jaxgd's own method for a call: the one that it names, or else the cheapest that suits."""

from jaxgd._methods.averaged_adam import AveragedAdam
from jaxgd._methods.bfgs import BFGS
from jaxgd._methods.contract import Method
from jaxgd._methods.lbfgs import LBFGS
from jaxgd._methods.newton import Newton
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._trees import Leaves, shapes_of

NAMED: dict[str, type[Method]] = {"newton": Newton, "bfgs": BFGS, "lbfgs": LBFGS}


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
    if name is not None:
        return NAMED[name]()
    if not is_exact:
        return AveragedAdam(tuple(sorted(tables)))
    return Newton() if Landscape(loss, Limits(), shapes_of(params)).has_dense_hessian else LBFGS()

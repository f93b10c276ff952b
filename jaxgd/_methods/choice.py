"""The method for a call that names none."""

from jaxgd._methods.averaged_adam import AveragedAdam
from jaxgd._methods.contract import Method
from jaxgd._methods.lbfgs import LBFGS
from jaxgd._methods.newton import Newton
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._trees import Leaves, shapes_of


def choose_method(loss: Loss, params: Leaves, is_exact: bool, tables: frozenset[int]) -> Method:
    """`is_exact`: each step sees the very loss that is being minimized. `tables` may go by rows."""
    if not is_exact:
        return AveragedAdam(tuple(sorted(tables)))
    return Newton() if Landscape(loss, Limits(), shapes_of(params)).has_dense_hessian else LBFGS()

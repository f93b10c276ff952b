"""The verdict under equalities and inequalities: a point must meet them before it is judged."""

from jaxgd._backend import Scalar, cond, like_xla, namespace
from jaxgd._objective.feasible_set import FeasibleSet
from jaxgd._objective.landscape import Landscape
from jaxgd._objective.limits import Limits
from jaxgd._objective.loss import Loss
from jaxgd._trees import Leaves
from jaxgd._verdict.optimality import Doubt, Report, Standard, check


def violation(loss: Loss, limits: Limits, point: Leaves) -> tuple[Scalar, Scalar]:
    """Whether a constraint is violated, and the place of the worst among `limits.relations`."""
    landscape = Landscape(loss, limits, point)
    with like_xla():
        within = FeasibleSet(landscape)
        here = within.at(landscape.flatten(point))
        return ~within.is_met(here), within.most_violated(here)


def check_if_feasible(
    loss: Loss, limits: Limits, point: Leaves, standard: Standard, on_host: bool
) -> Report:
    """As `check`. The culprit of an infeasible point is a constraint, not a parameter."""
    judge = lambda: check(loss, limits, point, standard, on_host)
    if limits.relations is None:
        return judge()
    xp, (is_violated, worst) = namespace(point), violation(loss, limits, point)
    infeasible = Report(xp.int32(Doubt.INFEASIBLE), worst, xp.bool_(False), point)
    return cond(is_violated, lambda: infeasible, judge)

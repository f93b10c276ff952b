"""Lets `jax_debug_nans` and `jax_debug_infs` find the cause of a run that diverged."""

import jax

from jaxgd._objective import derivatives
from jaxgd._run.driver import Hook, Run
from jaxgd._staging.settings import checks_values
from jaxgd._status import Status


class Debugging(Hook):
    """jaxgd's programs run unchecked, so this repeats the loss where JAX can watch it."""

    def after_segment(self, run: Run) -> None:
        if checks_values() and run.state.status == Status.DIVERGED:
            jax.jit(derivatives.gradient)(run.problem.loss(run.state), run.state.params)

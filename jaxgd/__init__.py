"""Batch, stochastic and mini-batch gradient descent on any JAX loss, in one compiled call."""

import importlib
from typing import Any

from jaxgd import diagnostics, losses, stop
from jaxgd._api.minimize import maximize, minimize
from jaxgd._api.sweep import sweep
from jaxgd._api.textbook import gradient_descent
from jaxgd._checkpoint.loading import load
from jaxgd._data.sparse import SparseRows
from jaxgd._loss_forms import least_squares, per_example
from jaxgd._methods.lazy import lazy
from jaxgd._options import (
    Callback,
    Checkpoint,
    Constraints,
    Extras,
    Validation,
    by_epoch,
)
from jaxgd._result.history import History
from jaxgd._result.result import Result
from jaxgd._result.sweep_result import SweepResult
from jaxgd._run.callbacks import Snapshot
from jaxgd._status import Status
from jaxgd._uncertainty.api import uncertainty
from jaxgd._uncertainty.table import Uncertainty
from jaxgd._version import __version__
from jaxgd._warnings import ConvergenceWarning

__all__ = [
    "Callback",
    "Checkpoint",
    "Constraints",
    "ConvergenceWarning",
    "Extras",
    "History",
    "Result",
    "Snapshot",
    "SparseRows",
    "Status",
    "SweepResult",
    "Uncertainty",
    "Validation",
    "__version__",
    "by_epoch",
    "diagnostics",
    "gradient_descent",
    "lazy",
    "least_squares",
    "load",
    "losses",
    "maximize",
    "minimize",
    "per_example",
    "stop",
    "sweep",
    "uncertainty",
]


def __getattr__(name: str) -> Any:
    """`estimators` and `plot` need extras, so they load on first use."""
    if name in ("estimators", "plot"):
        return importlib.import_module(f"jaxgd.{name}")
    raise AttributeError(f"module 'jaxgd' has no attribute {name!r}")

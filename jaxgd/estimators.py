"""Linear and logistic regression for scikit-learn, fitted by [`minimize`][jaxgd.minimize].

Columns are standardised internally; coefficients and penalties are in the user's own units.
"""

import dataclasses
import numbers
import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import losses, stop
from jaxgd._api.minimize import minimize
from jaxgd._backend import namespace
from jaxgd._data.standardisation import Scaling
from jaxgd._loss_forms import per_example
from jaxgd._optional import require
from jaxgd._options import Constraints, Extras
from jaxgd._status import Status
from jaxgd._uncertainty.api import uncertainty
from jaxgd._uncertainty.table import Uncertainty
from jaxgd._warnings import ConvergenceWarning, outside_level

require("sklearn", "scikit-learn", "sklearn")

# ruff: noqa: E402
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import (
    check_array,
    check_consistent_length,
    check_random_state,
    compute_class_weight,
)
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["GDClassifier", "GDRegressor"]

_TABLE: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}
_PADDED_UP_TO = 2**13  # rows; up to here, a compile costs far more than the extra rows
_SEPARATED = 1e-6  # a log loss this low means that there is no minimum to find


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _LinearModel(BaseEstimator):
    batch_size: int | None = None
    learning_rate: Any = None
    optimizer: Any = None
    epochs: int | None = None
    l1: float = 0.0
    l2: float = 0.0
    fit_intercept: bool = True
    shuffle: bool = True
    random_state: Any = 0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _begin(self, X: Any, weights: np.ndarray | None, outputs: tuple[int, ...]) -> None:
        for name in ("l1", "l2"):
            if not (
                isinstance(value := getattr(self, name), numbers.Real)
                and 0 <= float(value) < np.inf
            ):
                raise ValueError(f"{name} must be a number from 0 up, but is {value!r}.")
        self._columns = Scaling.of(X, weights, self.fit_intercept, self.l2)
        self._params = {
            "w": np.zeros((X.shape[1], *outputs), X.dtype),
            "b": np.zeros(outputs, X.dtype),
        }
        self._resumable, self._rows_seen, self._weight_seen = False, 0, 0.0

    @property
    def _spread(self) -> np.ndarray:
        return self._columns.spread.reshape(-1, *[1] * self._params["b"].ndim)

    def _row_loss(self, linear: jax.Array, y: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _loss(self, emphasis: np.ndarray | None = None) -> per_example:
        ridge, has_ridge = (self.l2 / self._spread**2).astype(self._params["w"].dtype), self.l2 > 0

        @per_example
        def loss(p: Any, x: Any, y: Any, **_: Any) -> Any:
            value = self._row_loss(x @ p["w"] + p["b"], y)
            value = value if emphasis is None else value * emphasis
            return value + jnp.sum(ridge * p["w"] ** 2) / 2 if has_ridge else value

        return loss

    def _descend(
        self,
        X: Any,
        y: np.ndarray,
        weights: Any,
        unit: float,
        partial: bool,
        **options: Any,
    ) -> None:
        """`unit` is what the targets were divided by."""
        dtype = self._params["w"].dtype
        spread = self._spread
        # `minimize` scales weights to a mean of one. This makes that the mean over all calls.
        weight = len(y) if weights is None else weights.sum()
        self._rows_seen, self._weight_seen = self._rows_seen + len(y), self._weight_seen + weight
        emphasis = np.full(1, weight / len(y) * self._rows_seen / self._weight_seen, dtype)
        loss = self._loss(emphasis if partial else None)
        if partial:  # `step` marks the loss as stochastic: these rows are not all there are
            options = {"resume": self.result_ if self._resumable else None, "stop": None}
        elif self.batch_size is None and len(y) <= _PADDED_UP_TO:
            X, y, weights = _padded(X, y, weights)
        table = self._columns.apply(X, dtype)
        with jax.enable_x64(True):  # for this thread and this call; float32 tables stay float32
            result = minimize(
                loss,
                self._params,
                (table, y.astype(dtype)),
                batch_size=self.batch_size or (32 if partial else None),
                learning_rate=self.learning_rate,
                optimizer=self.optimizer,
                epochs=1 if partial else self.epochs,
                shuffle=self.shuffle,
                seed=check_random_state(self.random_state).randint(2**31 - 1),
                extras=Extras(weights=weights, step=partial),
                constraints=Constraints(
                    frozen={"b": not self.fit_intercept},
                    l1={"w": self.l1 / (unit * spread)} if self.l1 else None,
                ),
                **options,
            )
        self.result_: Any = jax.device_get(result)
        self._params, self._resumable = self.result_.params, partial
        self.n_iter_ = self.result_.epochs
        self.coef_ = (self._params["w"] * (unit / spread)).T
        for column in () if partial else np.flatnonzero(self._columns.noise):
            if not abs(table[:, [column]]).sum():  # the method's own rounding may have moved it
                self.coef_[..., column] = 0
        self.intercept_ = self._params["b"].astype(float) * unit - self.coef_ @ self._columns.centre

    def _uncertainty(
        self, X: Any, y: np.ndarray, weights: Any, kind: Any, clusters: Any, unit: float
    ) -> tuple[Uncertainty, Callable[[Any], tuple[jax.Array, jax.Array]]]:
        """Of the standardised problem; and the map from that to `coef_` and `intercept_`."""
        dtype, centre = self._params["w"].dtype, self._columns.centre
        data = self._columns.apply(X, dtype), y.astype(dtype)
        options = {"kind": kind, "clusters": clusters, "extras": Extras(weights=weights)}
        with jax.enable_x64(True):
            found = uncertainty(self._loss(), self.result_, data, **options)

        def in_user_units(p: Any) -> tuple[jax.Array, jax.Array]:
            coef = (p["w"] * (unit / self._spread)).T
            return coef, p["b"] * np.float64(unit) - coef @ centre

        return found, in_user_units

    def _table(self, found: Uncertainty, function: Any, classes: Any = None) -> Uncertainty:
        """`function` gives `coef_` and `intercept_`, which have a row for each of any `classes`."""
        numbered = [f"x{column}" for column in range(self.n_features_in_)]
        columns = list(getattr(self, "feature_names_in_", numbered))
        prefixes = [""] if classes is None else [f"{label}: " for label in classes]
        names = [prefix + name for prefix in prefixes for name in columns]
        names += [prefix + "intercept" for prefix in prefixes]
        return found.of(lambda p: dict(zip(("coef", "intercept"), function(p))), names)

    def _linear(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "coef_")
        return validate_data(self, X, reset=False, **_TABLE) @ self.coef_.T + self.intercept_


class GDRegressor(RegressorMixin, _LinearModel):
    """Minimizes half the mean squared error, plus `l1 * sum(|coef|) + l2 * sum(coef**2) / 2`.

    With the defaults it finds the exact least-squares solution.

    Args:
        batch_size: None for all rows (32 in `partial_fit`), 1, or any mini-batch size.
        learning_rate: A number or an optax schedule, for the standardised problem.
        optimizer: An optax transformation or factory.
        epochs: The most epochs for `fit`.
        l1: The strength of the lasso penalty.
        l2: The strength of the ridge penalty.
        fit_intercept: Whether to fit an intercept, which is never penalised.
        shuffle: Whether to shuffle mini-batches.
        random_state: The seed of the shuffle.

    Attributes:
        coef_: The coefficients.
        intercept_: The intercept.
        result_: The [`Result`][jaxgd.Result] of the standardised problem.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit from scratch."""
        return self._fit(X, y, sample_weight, first=True, partial=False)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Take one epoch over these rows. The first call's rows set the standardisation."""
        return self._fit(X, y, sample_weight, first=not hasattr(self, "coef_"), partial=True)

    def predict(self, X: Any) -> np.ndarray:
        """The fitted values."""
        return self._linear(X)

    def uncertainty(
        self, X: Any, y: Any, sample_weight: Any = None, *, kind: Any = None, clusters: Any = None
    ) -> Uncertainty:
        """The table of `coef_` and `intercept_`, given what `fit` was given.

        `kind` and `clusters` are as for [`uncertainty`][jaxgd.uncertainty]. The default is
        `"residual"`, as in ordinary least squares; with `l2` or clusters it is `"sandwich"`.
        """
        check_is_fitted(self, "coef_")
        X, y = validate_data(self, X, y, reset=False, y_numeric=True, **_TABLE)
        centre, unit = float(self._targets.centre), float(self._targets.spread)
        kind = kind or ("sandwich" if self.l2 or clusters is not None else "residual")
        weights, targets = _checked_weights(sample_weight, y), (y.astype(float) - centre) / unit
        if kind == "likelihood":
            raise ValueError("A squared error has no known variance. Use 'residual' or 'sandwich'.")
        found, in_user_units = self._uncertainty(X, targets, weights, kind, clusters, unit)

        def reported(p: Any) -> tuple[jax.Array, jax.Array]:
            coef, intercept = in_user_units(p)
            return coef, intercept + centre

        return self._table(found, reported)

    def _row_loss(self, linear: jax.Array, y: jax.Array) -> jax.Array:
        return losses.half_mean_squared_error(linear, y)

    def _fit(self, X: Any, y: Any, sample_weight: Any, first: bool, partial: bool) -> Self:
        X, y = validate_data(self, X, y, reset=first, y_numeric=True, **_TABLE)
        weights = _checked_weights(sample_weight, y)
        if first:
            self._begin(X, weights, ())
            self._targets = Scaling.of(y, weights, self.fit_intercept)
        centre, unit = float(self._targets.centre), float(self._targets.spread)
        self._descend(X, (y.astype(float) - centre) / unit, weights, unit, partial)
        self.intercept_ += centre
        return self


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class GDClassifier(ClassifierMixin, _LinearModel):
    """Binary or multinomial logistic regression: the mean log loss, plus any penalties.

    It has the arguments and attributes of [`GDRegressor`][jaxgd.estimators.GDRegressor].

    Args:
        class_weight: A weight for each label, or `"balanced"`.
    """

    class_weight: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit from scratch."""
        return self._fit(X, y, sample_weight, None, first=True, partial=False)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Take one epoch over these rows. The first call must list all the `classes`."""
        first = not hasattr(self, "coef_")
        if first and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if (
            not first
            and classes is not None
            and not np.array_equal(np.unique(classes), self.classes_)
        ):
            raise ValueError(f"classes is {classes!r}, but was {self.classes_!r} at first.")
        if self.class_weight == "balanced":
            raise ValueError(
                "partial_fit cannot count classes, so give class_weight as a dictionary."
            )
        return self._fit(X, y, sample_weight, classes, first=first, partial=True)

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits: one for each row with two classes, and otherwise one for each class."""
        logits = self._linear(X)
        return logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of each class's probability."""
        return special.log_softmax(self._class_logits(X), axis=1)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label."""
        best = self._class_logits(X).argmax(1)
        return self.classes_[best]

    def uncertainty(
        self, X: Any, y: Any, sample_weight: Any = None, *, kind: Any = None, clusters: Any = None
    ) -> Uncertainty:
        """The table of `coef_` and `intercept_`, given what `fit` was given.

        `kind` and `clusters` are as for [`uncertainty`][jaxgd.uncertainty]. The default is
        `"likelihood"`; with `l2`, `class_weight` or clusters it is `"sandwich"`.
        """
        check_is_fitted(self, "coef_")
        X, y = validate_data(self, X, y, reset=False, **_TABLE)
        if len(unknown := np.setdiff1d(y, self.classes_)):
            raise ValueError(f"y has the label {unknown[0]}, which is not among classes.")
        if kind == "residual":
            raise ValueError("A log loss has no residuals. Use 'likelihood' or 'sandwich'.")
        is_plain = not self.l2 and self.class_weight is None and clusters is None
        kind = kind or ("likelihood" if is_plain else "sandwich")
        labels, weights = self.classes_.searchsorted(y), self._weights(y, sample_weight, False)
        found, in_user_units = self._uncertainty(X, labels, weights, kind, clusters, 1.0)
        reported = lambda p: self._by_class(*in_user_units(p))
        return self._table(found, reported, None if len(self.classes_) == 2 else self.classes_)

    def _class_logits(self, X: Any) -> np.ndarray:
        logits = self._linear(X)
        return np.c_[np.zeros(len(logits)), logits] if len(self.classes_) == 2 else logits

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, classes: Any, first: bool, partial: bool
    ) -> Self:
        X, y = validate_data(self, X, y, reset=first, **_TABLE)
        check_classification_targets(y)
        known = np.unique(y if classes is None else classes) if first else self.classes_
        if len(known) < 2:
            raise ValueError(f"y has only one class, {known[0]}, and a classifier needs two.")
        if partial and len(unknown := np.setdiff1d(y, known)):
            raise ValueError(f"y has the label {unknown[0]}, which is not among classes.")
        self.classes_: np.ndarray = known
        labels, weights = known.searchsorted(y), self._weights(y, sample_weight, partial)
        binary = len(known) == 2
        if first:
            # Without a penalty the first class's logit can be zero, which makes the answer unique.
            self._begin(X, weights, () if binary else (len(known) - (not (self.l1 or self.l2)),))

        watches = self.batch_size is None and not (self.l1 or self.l2)
        rule = stop.converged() | stop.target_loss(_SEPARATED) if watches else stop.converged()
        self._descend(X, labels, weights, 1.0, partial, stop=rule)
        if self.result_.status == Status.STOPPED:
            message = (
                "The classes are separable, so the coefficients have no limit. Set l2 above 0."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=outside_level())
        self.coef_, self.intercept_ = self._by_class(self.coef_, self.intercept_)
        return self

    def _weights(self, y: np.ndarray, sample_weight: Any, partial: bool) -> np.ndarray | None:
        weights, known = _checked_weights(sample_weight, y), self.classes_
        if self.class_weight is None:
            return weights
        seen = {"y": known} if partial else {"y": y, "sample_weight": weights}
        by_class = compute_class_weight(self.class_weight, classes=known, **seen)
        return by_class[known.searchsorted(y)] * (1 if weights is None else weights)

    @property
    def _pinned(self) -> int:
        """Classes, of three or more, whose logit is held at zero."""
        return len(self.classes_) - len(self._params["b"])

    def _row_loss(self, linear: jax.Array, y: jax.Array) -> jax.Array:
        if len(self.classes_) == 2:
            return _log_loss(linear, y)
        return losses.categorical_cross_entropy(jnp.pad(linear, (self._pinned, 0)), y)

    def _by_class(self, coef: Any, intercept: Any) -> tuple[Any, Any]:
        """Adding the same to every class changes nothing, so this picks the centred answer."""
        xp = namespace(coef, intercept)
        if len(self.classes_) == 2:
            return xp.atleast_2d(coef), xp.atleast_1d(intercept)
        coef = xp.pad(coef, ((self._pinned, 0), (0, 0)))
        intercept = xp.pad(intercept, (self._pinned, 0))
        return coef if self.l1 else coef - coef.mean(0)[None], intercept - intercept.mean()


def _log_loss(logit: jax.Array, label: jax.Array) -> jax.Array:
    """For labels of 0 or 1, which take half the work of `losses.binary_cross_entropy`."""
    return jax.nn.softplus((1 - 2 * label) * logit)


def _padded(X: Any, y: np.ndarray, weights: np.ndarray | None) -> tuple[Any, Any, np.ndarray]:
    """Repeats rows at no weight, so that tables of about one size share a compiled program."""
    places = np.arange(2 ** max(len(y) - 1, 255).bit_length())
    rows = places % len(y)
    return X[rows], y[rows], (places < len(y)) * (1.0 if weights is None else weights[rows])


def _checked_weights(sample_weight: Any, y: np.ndarray) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    check_consistent_length(weights, y)
    if weights.ndim != 1 or weights.min() < 0 or not weights.any():
        raise ValueError(
            "sample_weight must be a vector of weights, none negative and not all zero."
        )
    return weights

"""Finding the estimator that reads the input columns, inside those that hand them on unchanged."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

_INNER: dict[str, Callable[[Any], Any]] = {
    "Pipeline": lambda model: next((s for _, s in model.steps if not isinstance(s, str | None)), None),
    "TransformedTargetRegressor": lambda model: model.regressor_,
    "CalibratedClassifierCV": lambda model: model.calibrated_classifiers_[0].estimator,
    "FrozenEstimator": lambda model: model.estimator,
    **dict.fromkeys(
        [
            *("MultiOutputRegressor", "MultiOutputClassifier", "OneVsRestClassifier"),
            *("VotingRegressor", "VotingClassifier", "StackingRegressor", "StackingClassifier"),
        ],
        lambda model: model.estimators_[0],
    ),
}


@cache
def _getter(kind: type) -> Callable[[Any], Any] | None:
    for base in kind.__mro__:
        if base.__name__.endswith("SearchCV"):  # the searches of other libraries follow scikit-learn's
            return lambda model: model.best_estimator_
        if base.__module__.startswith("sklearn.") and base.__name__ in _INNER:
            return _INNER[base.__name__]
    return None


def unwrap(model: Any) -> Any:
    """The estimator to which a fitted wrapper hands its input, else None."""
    kind: type = type(model)
    try:
        return getter(model) if (getter := _getter(kind)) else None
    except AttributeError:  # not fitted
        return None


def first_reader(model: Any) -> Any:
    return model if (inner := unwrap(model)) is None else first_reader(inner)

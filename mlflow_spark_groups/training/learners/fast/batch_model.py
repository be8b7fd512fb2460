"""Many groups' models as one estimator, whose fitted attributes are `PerGroup` where the groups differ."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, clone

from mlflow_spark_groups.frameworks.known_attributes import known_names
from mlflow_spark_groups.training.learners.fast.shortcut import copy_with
from mlflow_spark_groups.training.learners.fast.stack import Stack


class PerGroup(NamedTuple):
    values: np.ndarray  # the groups are along the first axis
    scalar: type | None = None  # the type of one group's value, if that is a single number

    @classmethod
    def like(cls, example: Any, values: np.ndarray) -> PerGroup:
        """With the type of a real model's attribute, which differs between releases of scikit-learn."""
        if isinstance(example, np.ndarray):
            return cls(values.astype(example.dtype, copy=False))
        return cls(values.astype(type(example), copy=False), type(example))

    def of(self, group: int) -> Any:
        return self.scalar(self.values[group]) if self.scalar else self.values[group]


def replaced(model: Any, change: Callable[[PerGroup], Any]) -> Any:
    """A copy of the model with each `PerGroup` changed. What holds none may be shared with the copy."""
    kind = type(model)
    if kind is PerGroup:
        return change(model)
    if kind is list or kind is tuple:
        return kind([replaced(part, change) for part in model])
    if kind is dict:
        return {name: replaced(part, change) for name, part in model.items()}
    if isinstance(model, BaseEstimator):
        parts = ((name, part) for name, part in vars(model).items() if name[-1] == "_" or name == "steps")
        return copy_with(model, **{name: replaced(part, change) for name, part in parts})
    return model


def subset(model: Any, groups: np.ndarray) -> Any:
    return replaced(model, lambda part: PerGroup(part.values[groups], part.scalar))


def member(model: Any, group: int) -> Any:
    """One group's own estimator."""
    return replaced(model, lambda part: part.of(group))


def is_plain(estimator: Any, *kinds: type) -> bool:
    """Whether this is one of these very classes, with known parameters and no callbacks or output settings."""
    return (
        type(estimator) in kinds
        and vars(estimator).keys() <= known_names(estimator)
        and not any(name[0] == "_" for name in vars(estimator))
    )


def quiet_fit(estimator: Any, X: Any = None, y: Any = None) -> Any:
    """A real fit, by default on made-up rows, to copy the attributes from that no group's rows change."""
    if X is None:
        X, y = np.random.default_rng(0).normal(size=(12, 2)), np.arange(12) % 2
    with warnings.catch_warnings(action="ignore"):
        return clone(estimator).fit(X, y)


def fitted_on(stack: Stack, template: Any, arrays: Mapping[str, np.ndarray], **shared: Any) -> Any:
    """The template as if fitted on each group, with attributes by group and attributes that all share."""
    if stack.features:
        shared["feature_names_in_"] = np.array([feature.name for feature in stack.features], object)
    by_group = {name: PerGroup.like(getattr(template, name), values) for name, values in arrays.items()}
    return copy_with(template, n_features_in_=len(stack.X), **by_group, **shared)


def linear_predictions(model: Any, stack: Stack) -> np.ndarray:
    predictions = np.einsum("fr,fr->r", stack.X, stack.spread(model.coef_.values))
    return predictions + stack.spread(model.intercept_.values) if model.fit_intercept else predictions

"""An estimator's own ``fit`` on one group, with text as categories and rows to stop early on, where it needs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.frameworks.base import Sample
from mlflow_spark_groups.frameworks.wrappers import first_reader
from mlflow_spark_groups.training import estimators

VALIDATION_PART = 10  # early stopping gets the last of this many parts


def stops_early(estimator: Any) -> bool:
    """Whether it is a booster that needs rows to stop on, alone, in a search, or last in a pipeline."""
    if isinstance(estimator, Pipeline):
        return stops_early(estimator.steps[-1][1])
    booster = _searched(estimator)
    return frameworks.of(booster).stops_early(booster)


def _searched(estimator: Any) -> Any:
    return estimator.estimator if isinstance(estimator, GridSearchCV | RandomizedSearchCV) else estimator


class Fitter:
    """Made in the task that uses it, since it holds the estimator to that task's cores."""

    def __init__(self, estimator: Any, features: Sequence[Column]) -> None:
        self._estimator = estimators.fresh(estimator)
        for part in estimators.parts(self._estimator):
            frameworks.of(part).limit_threads(part)
        self._reader, self._stops_early = estimators.category_reader(estimator), stops_early(estimator)
        self._text = [column.name for column in features if column.type == "string"]

    def fit(self, X: pd.DataFrame, y: pd.Series | pd.DataFrame | None, weights: np.ndarray | None) -> Any:
        model, reader = estimators.fresh(self._estimator), self._reader
        if reader is not None:
            X = frameworks.of(reader).with_categories(reader, X, self._text)
        if self._stops_early:
            _fit_and_stop(model, *_split(Sample(X, y, weights), bool(estimators.classifies(model))))
        else:
            _fit(model, Sample(X, y, weights))
        if reader is not None:
            fitted = first_reader(model)
            frameworks.of(fitted).record_categories(fitted, X, self._text)
        return model


def _fit(model: Any, sample: Sample, **arguments: Any) -> None:
    if sample.weights is not None:
        arguments[estimators.weight_parameter(model)] = sample.weights
    model.fit(*((sample.X,) if sample.y is None else (sample.X, sample.y)), **arguments)


def _split(sample: Sample, classifies: bool) -> tuple[Sample, Sample]:
    """The rows to fit on and those to stop on."""
    X, y, weights = sample
    is_last = np.arange(len(X)) >= len(X) * (VALIDATION_PART - 1) // VALIDATION_PART
    if classifies and y.ndim == 1:  # a class that comes only at the end must still be learnt
        is_last &= y.isin(y[~is_last]).to_numpy()
    if is_last.all() or not is_last.any():  # too few rows to set any apart
        return sample, sample
    first, last = (Sample(X[m], y[m], None if weights is None else weights[m]) for m in (~is_last, is_last))
    return first, last


def _fit_and_stop(model: Any, training: Sample, validation: Sample) -> None:
    if not isinstance(model, Pipeline):
        booster = _searched(model)
        _fit(model, training, **frameworks.of(booster).validation_arguments(booster, validation))
        return
    if len(model) > 1:  # the booster needs the validation rows as its earlier steps give them
        steps = model[:-1]
        training = training._replace(X=steps.fit_transform(training.X, training.y))
        validation = validation._replace(X=steps.transform(validation.X))
        model.steps = [*steps.steps, model.steps[-1]]
    _fit_and_stop(model[-1], training, validation)

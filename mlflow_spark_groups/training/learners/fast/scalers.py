"""The standard, min-max and max-abs scalers, for many groups at once.

Each does scikit-learn's operations in scikit-learn's order, so that the next step gets the same bits.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler

from mlflow_spark_groups.training.learners.fast.batch import Batch
from mlflow_spark_groups.training.learners.fast.batch_model import fitted_on, is_plain, quiet_fit
from mlflow_spark_groups.training.learners.fast.stack import Stack

EPSILON = np.finfo(np.float64).eps


def _nonzero(scale: np.ndarray) -> np.ndarray:
    return np.where(scale < 10 * EPSILON, 1.0, scale)


def _standard(scaler: Any, stack: Stack) -> dict[str, np.ndarray]:
    count = stack.sizes[:, None].astype(np.float64)
    mean = stack.sum(stack.X) / count
    if not scaler.with_std:
        return {"mean_": mean} if scaler.with_mean else {}
    deviations = stack.spread(mean)
    drift = stack.sum(np.subtract(stack.X, deviations, out=deviations))
    variance = (stack.sum(np.square(deviations, out=deviations)) - drift**2 / count) / count
    is_constant = variance <= count * EPSILON * variance + (count * mean * EPSILON) ** 2
    return {"mean_": mean, "var_": variance, "scale_": np.sqrt(np.where(is_constant, 1.0, variance))}


def _min_max(scaler: Any, stack: Stack) -> dict[str, np.ndarray]:
    low, high = stack.reduce(np.minimum, stack.X), stack.reduce(np.maximum, stack.X)
    bottom, top = scaler.feature_range
    scale = (top - bottom) / _nonzero(high - low)
    extremes = {"data_min_": low, "data_max_": high, "data_range_": high - low}
    return {"scale_": scale, "min_": bottom - low * scale, **extremes}


def _max_abs(scaler: Any, stack: Stack) -> dict[str, np.ndarray]:
    largest = stack.reduce(np.maximum, np.abs(stack.X))
    return {"max_abs_": largest, "scale_": _nonzero(largest)}


_STATISTICS = {StandardScaler: _standard, MinMaxScaler: _min_max, MaxAbsScaler: _max_abs}


def knows(estimator: Any) -> bool:
    return is_plain(estimator, *_STATISTICS)


class Transformer:
    def __init__(self, estimator: Any) -> None:
        self._template = quiet_fit(estimator)

    def fit(self, stack: Stack) -> Iterator[Batch]:
        if stack.is_double and stack.layout == "F":  # NumPy sums an array of rows in another order
            arrays = _STATISTICS[type(self._template)](self._template, stack) | {
                "n_samples_seen_": stack.sizes
            }
            yield np.arange(len(stack)), fitted_on(stack, self._template, arrays)

    def transform(self, model: Any, stack: Stack) -> Stack:
        X = stack.X
        if type(model) is MinMaxScaler:
            X = X * stack.spread(model.scale_.values) + stack.spread(model.min_.values)
        else:
            if getattr(model, "with_mean", False):
                means = stack.spread(model.mean_.values)
                X = np.subtract(X, means, out=means)
            if model.scale_ is not None:
                scales = stack.spread(model.scale_.values)
                X = np.divide(X, scales, out=scales)
        if getattr(model, "clip", False):
            X = X.clip(*getattr(model, "feature_range", (-1, 1)))
        return stack.transformed(X)

"""Fitting on a bare array and naming the columns afterwards: checking a frame can cost more than a fit."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
from sklearn import config_context

from mlflow_spark_groups.frameworks.arrays import ignores_names, reader_of_names


def knows(estimator: Any) -> bool:
    return ignores_names(estimator)


class Shortcut:
    def __init__(self, estimator: Any, pattern: Any) -> None:
        self._unfitted, self._names = pickle.dumps(estimator), pattern.feature_names_in_

    def __call__(self, X: np.ndarray, y: np.ndarray) -> Any:
        model = pickle.loads(self._unfitted)  # bytes made here; several times quicker than `clone`
        with config_context(skip_parameter_validation=True):  # the first fit checked them
            model.fit(X, y)
        reader_of_names(model).feature_names_in_ = self._names.copy()
        return model

"""Fitting on a bare array and naming the columns afterwards: checking a frame can cost more than a fit."""

from __future__ import annotations

import pickle
from functools import cached_property
from typing import Any

import numpy as np
from sklearn import config_context

from mlflow_spark_groups.frameworks.arrays import ignores_names, reader_of_names
from mlflow_spark_groups.frameworks.known import has_known_parameters


def knows(estimator: Any) -> bool:
    return ignores_names(estimator) and has_known_parameters(estimator)


class Shortcut:
    def __init__(self, estimator: Any, pattern: Any) -> None:
        self._estimator, self._pattern = estimator, pattern

    @cached_property
    def _unfitted(self) -> bytes:
        """Made by the first call, since an exception there only leaves the group to ``fit``."""
        return pickle.dumps(self._estimator)

    @cached_property
    def _names(self) -> np.ndarray:
        return self._pattern.feature_names_in_

    def __call__(self, X: np.ndarray, y: np.ndarray) -> Any:
        model = pickle.loads(self._unfitted)  # bytes made here; several times quicker than `clone`
        with config_context(skip_parameter_validation=True):  # the first fit checked them
            model.fit(X, y)
        reader_of_names(model).feature_names_in_ = self._names.copy()
        return model

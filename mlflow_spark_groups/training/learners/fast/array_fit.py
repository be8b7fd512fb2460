"""Fitting on a bare array and naming the columns afterwards: checking a frame can cost more than a fit."""

from __future__ import annotations

import pickle
from functools import cached_property
from typing import Any

import numpy as np
from sklearn import config_context

from mlflow_spark_groups.frameworks.bare_arrays import ignores_names, reader_of_names
from mlflow_spark_groups.frameworks.known_attributes import has_known_parameters
from mlflow_spark_groups.training.learners.fast.shortcut import ShortcutLearner


def knows(estimator: Any) -> bool:
    return ignores_names(estimator) and has_known_parameters(estimator)


class Learner(ShortcutLearner):
    @cached_property
    def _unfitted(self) -> bytes:
        return pickle.dumps(self.estimator)

    def shortcut(self, X: np.ndarray, y: np.ndarray) -> object:
        model = pickle.loads(self._unfitted)  # bytes made here; several times quicker than `clone`
        with config_context(skip_parameter_validation=True):  # the first fit checked them
            model.fit(X, y)
        if hasattr(reader := reader_of_names(self.template), "feature_names_in_"):  # a later step has none
            reader_of_names(model).feature_names_in_ = reader.feature_names_in_.copy()
        return model

"""Gradient boosting by the estimator's own ``fit``, with one tree builder for all its stages.

``fit`` makes, checks and sets up a new tree estimator at every stage, which takes half of a small fit's time.
"""

from __future__ import annotations

import pickle
from functools import cached_property
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor

from mlflow_spark_groups.frameworks.known_attributes import require_known
from mlflow_spark_groups.training.learners.fast.ensembles import is_plain
from mlflow_spark_groups.training.learners.fast.shortcut import ShortcutLearner


def knows(estimator: Any) -> bool:
    return (
        type(estimator) in (GradientBoostingRegressor, GradientBoostingClassifier)
        and is_plain(estimator, "init", "min_weight_fraction_leaf", "warm_start", "verbose")
        and estimator.loss != "huber"  # which changes its loss at every stage
    )


class Learner(ShortcutLearner):
    @cached_property
    def _unfitted(self) -> bytes:
        require_known(self.template.estimators_[0, 0])  # its attributes are copied to every tree
        return pickle.dumps(self.estimator)

    def shortcut(self, X: np.ndarray, y: np.ndarray) -> object:
        model = pickle.loads(self._unfitted)  # bytes made here; several times quicker than `clone`
        model._fit_stage = _Stages(model, self.template.estimators_[0, 0]).fit
        with config_context(skip_parameter_validation=True):  # the first fit checked them
            model.fit(X, y)
        del model._fit_stage
        if hasattr(self.template, "feature_names_in_"):
            model.feature_names_in_ = self.template.feature_names_in_.copy()
        return model


class _Stages:
    def __init__(self, model: Any, like: Any) -> None:
        from mlflow_spark_groups.internals import trees

        self._model, self._like, self._trees = model, like, trees

    def fit(
        self,
        stage: int,
        X: np.ndarray,
        y: np.ndarray,
        scores: np.ndarray,
        weights: np.ndarray,
        in_bag: np.ndarray,
        random: np.random.RandomState,
        X_csc: None,
        X_csr: None,
    ) -> np.ndarray:
        """Add a tree for each score, and give the new scores."""
        model, loss = self._model, self._model._loss
        if not stage:
            self._grower = self._trees.Grower(self._like, X, random)
        residuals = -loss.gradient(y, scores).reshape(len(y), -1)
        weights = weights * in_bag if model.subsample < 1 else weights
        for k, column in enumerate(residuals.T):
            tree = self._grower.grow(np.ascontiguousarray(column[:, None], np.float64), weights, random)
            truth = (y == k).astype(np.float64) if loss.is_multiclass else y
            self._trees.update_leaves(
                loss, tree.tree_, X, truth, column, scores, weights, in_bag, model.learning_rate, k
            )
            model.estimators_[stage, k] = tree
        return scores

"""A `Fitter` for an estimator inside a pipeline or a search that is fitted group by group, such as a forest."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from mlflow_spark_groups.training.learners import fast
from mlflow_spark_groups.training.learners.fast import array_fit
from mlflow_spark_groups.training.learners.fast.batch import Batch, BatchLearner, Fitter
from mlflow_spark_groups.training.learners.fast.batch_model import PerGroup
from mlflow_spark_groups.training.learners.fast.shortcut import ShortcutLearner, same
from mlflow_spark_groups.training.learners.fast.stack import Stack


def has_fitter(estimator: Any) -> bool:
    return bool(fast.find("Fitter", estimator) or fast.find("Learner", estimator))


def fitter_for(estimator: Any, learner: BatchLearner) -> Fitter:
    return (fast.find("Fitter", estimator) or OneByOne)(estimator, learner)


class OneByOne:
    """Uses the estimator's shortcut if it has one, with a template for each number of columns."""

    def __init__(self, estimator: Any, learner: BatchLearner) -> None:
        self._estimator, self._unfitted, self._outer = estimator, pickle.dumps(estimator), learner
        self._kind = fast.find("Learner", estimator)
        self._learners: dict[int, ShortcutLearner] = {}
        self.saved_fits = (
            0 if self._kind is array_fit.Learner else getattr(estimator, "n_estimators", None) or 1
        )

    def fit(self, stack: Stack) -> Iterator[Batch]:
        if stack.dtype == object:
            return
        models = np.full(len(stack), None, object)
        for group in range(len(stack)):
            with suppress(ValueError):  # the whole estimator's `fit` then gives the error
                models[group] = self._fit_group(stack, group)
        groups = np.flatnonzero([model is not None for model in models])
        yield groups, PerGroup(models[groups])

    def _fit_group(self, stack: Stack, group: int) -> Any:
        width, is_dense = len(stack.X), stack.layout != "sparse"
        if is_dense and width in self._learners and (quick := self._shortcut(stack, group)) is not None:
            return quick
        model = pickle.loads(self._unfitted)  # bytes made here; several times quicker than `clone`
        model.fit(stack.given(group), stack.y[stack.spans[group]].copy())
        if is_dense and self._kind and width not in self._learners:
            self._learners[width] = self._kind(self._estimator, self._outer.job, self._outer.encoder)
            self._learners[width].template = model
            # The job's check sees only the models that are kept, and a search discards most.
            if len(self._learners) == 1 and (quick := self._shortcut(stack, group)) is not None:
                self._kind = self._kind if same(quick, model) else None
        return model

    def _shortcut(self, stack: Stack, group: int) -> Any:
        if self._kind is None:
            return None
        span = stack.spans[group]
        X = stack.X[:, span].T.astype(stack.dtype, order="C" if stack.layout == "C" else "F")
        try:
            return self._learners[len(stack.X)].shortcut(X, stack.y[span].copy())
        except Exception:
            return None

    def predict(self, model: PerGroup, stack: Stack) -> np.ndarray:
        return np.concatenate([one.predict(stack.given(group)) for group, one in enumerate(model.values)])

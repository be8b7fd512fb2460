"""A pipeline whose steps are all fast. Each step is fitted on the batches that the step before it gives."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.pipeline import Pipeline

from mlflow_spark_groups.training.learners import fast
from mlflow_spark_groups.training.learners.fast import batch
from mlflow_spark_groups.training.learners.fast.batch import Batch, BatchLearner
from mlflow_spark_groups.training.learners.fast.batch_model import is_plain, subset
from mlflow_spark_groups.training.learners.fast.one_by_one import OneByOne, fitter_for, has_fitter
from mlflow_spark_groups.training.learners.fast.shortcut import copy_with
from mlflow_spark_groups.training.learners.fast.stack import Stack


def knows(estimator: Any) -> bool:
    return (
        is_plain(estimator, Pipeline)
        and not (estimator.memory or estimator.verbose)
        and get_config()["transform_output"] == "default"
        and bool(estimator.steps)
        and all(fast.find("Transformer", step) for _, step in estimator.steps[:-1])
        and has_fitter(estimator.steps[-1][1])
    )


class Fitter:
    def __init__(self, estimator: Any, learner: BatchLearner) -> None:
        *steps, last = (step for _, step in estimator.steps)
        self._estimator, self._names = estimator, [name for name, _ in estimator.steps]
        self._transformers: list[batch.Transformer] = [fast.find("Transformer", step)(step) for step in steps]
        self._for_dense, self._for_sparse = fitter_for(last, learner), OneByOne(last, learner)
        self.saved_fits = len(steps) + self._for_dense.saved_fits

    def _last(self, stack: Stack) -> batch.Fitter:
        return self._for_sparse if stack.layout == "sparse" else self._for_dense

    def fit(self, stack: Stack) -> Iterator[Batch]:
        for groups, steps in self._fit_from(0, stack):
            yield groups, copy_with(self._estimator, steps=list(zip(self._names, steps, strict=True)))

    def _fit_from(self, place: int, stack: Stack) -> Iterator[Batch]:
        """Each batch's model is a list of the steps from this place on."""
        if place == len(self._transformers):
            yield from ((groups, [model]) for groups, model in self._last(stack).fit(stack))
            return
        transformer = self._transformers[place]
        for groups, step in transformer.fit(stack):
            if len((transformed := transformer.transform(step, stack.select(groups))).X):
                for members, rest in self._fit_from(place + 1, transformed):
                    yield (
                        groups[members],
                        [step if len(members) == len(groups) else subset(step, members), *rest],
                    )

    def predict(self, model: Any, stack: Stack) -> np.ndarray:
        for transformer, (_, step) in zip(self._transformers, model.steps, strict=False):
            stack = transformer.transform(step, stack)
        if not (is_refused := np.isnan(stack.X).any(axis=0)).any():
            return self._last(stack).predict(model.steps[-1][1], stack)
        stack = stack.transformed(np.nan_to_num(stack.X), stack.layout)
        return np.where(is_refused, np.array(None), self._last(stack).predict(model.steps[-1][1], stack))

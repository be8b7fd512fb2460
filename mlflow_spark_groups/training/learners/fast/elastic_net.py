"""Lasso and elastic net: groups are centred together, then each goes straight to the coordinate descent."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.linear_model import ElasticNet, Lasso, enet_path

from mlflow_spark_groups.training.learners.fast.batch import Batch
from mlflow_spark_groups.training.learners.fast.batch_model import (
    fitted_on,
    is_plain,
    linear_predictions,
    quiet_fit,
)
from mlflow_spark_groups.training.learners.fast.stack import Stack


def knows(estimator: Any) -> bool:
    return (
        is_plain(estimator, ElasticNet, Lasso)
        and estimator.precompute is False
        and estimator.alpha != 0  # which `fit` warns of
        and (estimator.selection == "cyclic" or isinstance(estimator.random_state, int))
    )


class Fitter:
    saved_fits = 1
    predict = staticmethod(linear_predictions)

    def __init__(self, estimator: Any, learner: object) -> None:
        self._template, self._random = quiet_fit(estimator), np.random.RandomState(0)
        settings = ("l1_ratio", "precompute", "positive", "tol", "max_iter", "selection")
        self._path = partial(
            inspect.unwrap(enet_path),  # the wrapper only checks parameters, as the template's fit did
            alphas=[estimator.alpha],
            return_n_iter=True,
            check_input=False,
            random_state=self._random,
            **{name: getattr(estimator, name) for name in settings},
        )

    def fit(self, stack: Stack) -> Iterator[Batch]:
        if not (stack.is_double and stack.has_double_target):
            return
        model = self._template
        centred, means, level = stack.centred() if model.fit_intercept else (stack, 0.0, 0.0)
        y, results = centred.y.astype(np.float64), []
        for span in stack.spans:
            if model.selection == "random":
                self._random.seed(model.random_state)
            results.append(self._path(np.asfortranarray(centred.X[:, span].T), y[span])[1:])
        weights, gaps, iterations = (np.array(part)[..., 0] for part in zip(*results, strict=True))
        arrays = {"coef_": weights, "dual_gap_": gaps, "n_iter_": iterations}
        if model.fit_intercept:
            arrays["intercept_"] = level - (means * weights).sum(axis=1)
        groups = np.flatnonzero(np.isfinite(weights).all(axis=1))
        yield groups, fitted_on(stack, model, {name: values[groups] for name, values in arrays.items()})

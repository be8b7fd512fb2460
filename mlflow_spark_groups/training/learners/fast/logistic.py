"""Logistic regression: each group goes straight to SciPy's L-BFGS-B, with scikit-learn's loss and settings.

The solver magnifies rounding on a badly scaled problem, so the objective keeps scikit-learn's order of operations.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from mlflow_spark_groups.internals.losses import log_loss
from mlflow_spark_groups.training.learners.fast.batch import Batch
from mlflow_spark_groups.training.learners.fast.batch_model import fitted_on, is_plain, quiet_fit
from mlflow_spark_groups.training.learners.fast.stack import Stack

# Releases differ in which of these they have, and in how they spell a default.
_KNOWN_VALUES = {
    "solver": ("lbfgs", "auto"),
    "penalty": ("l2", None, "deprecated"),
    "l1_ratio": (None, 0),
    "multi_class": ("auto", "deprecated"),
    "class_weight": (None, "balanced"),
    "verbose": (0,),
}


def knows(estimator: Any) -> bool:
    return is_plain(estimator, LogisticRegression) and all(
        getattr(estimator, name, values[0]) in values for name, values in _KNOWN_VALUES.items()
    )


class Fitter:
    saved_fits = 1

    def __init__(self, estimator: Any, learner: object) -> None:
        self._template, self._loss = quiet_fit(estimator), cache(log_loss)
        self._options = {
            "maxiter": estimator.max_iter,
            "maxls": 50,
            "gtol": estimator.tol,
            "ftol": 64 * np.finfo(float).eps,
        }

    def fit(self, stack: Stack) -> Iterator[Batch]:
        if not stack.is_double or pd.api.types.infer_dtype(stack.y) not in (
            "string",
            "integer",
            "boolean",
            "floating",
        ):
            return
        codes, labels = pd.factorize(stack.y, sort=True)
        if (labels.dtype.kind == "f" and (labels % 1).any()) or (
            labels.dtype == object and type(labels[0]) is not str
        ):
            return  # `fit` refuses these as classes
        by_classes, width = defaultdict(list), len(stack.X)
        for group, span in enumerate(stack.spans):
            classes = np.unique(codes[span])
            if len(classes) > 1:
                X, y = np.ascontiguousarray(stack.X[:, span].T), classes.searchsorted(codes[span])
                by_classes[tuple(classes.tolist())].append((group, *self._solve(X, y, len(classes))))
        for present, results in by_classes.items():
            groups, solutions, iterations = map(np.array, zip(*results, strict=True))
            weights = solutions.reshape(len(groups), -1, 1 if len(present) == 2 else len(present)).swapaxes(
                1, 2
            )
            arrays = {
                "coef_": np.ascontiguousarray(weights[:, :, :width]),
                "intercept_": weights[:, :, width:].sum(axis=2),  # zeros if there is none
                "n_iter_": iterations[:, None],
            }
            yield groups, fitted_on(stack, self._template, arrays, classes_=labels[list(present)])

    def _penalty(self, total_weight: float) -> float:
        model = self._template
        if getattr(model, "penalty", "l2") is None:
            return 0.0
        return model.alpha / total_weight if model.C == "deprecated" else 1.0 / (model.C * total_weight)

    def _solve(self, X: np.ndarray, codes: np.ndarray, classes: int) -> tuple[np.ndarray, int]:
        """The weights, feature by feature with the intercepts last, and the number of iterations."""
        model, (rows, width) = self._template, X.shape
        row_weights = (rows / (classes * np.bincount(codes)))[codes] if model.class_weight else None
        total = float(rows if row_weights is None else row_weights.sum())
        y, penalty, has_intercept = codes.astype(np.float64), self._penalty(total), model.fit_intercept
        pointwise, add = self._loss(classes).loss_gradient, np.add.reduce
        shape = (width + has_intercept,) if classes == 2 else (width + has_intercept, classes)

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            solution, gradient = flat.reshape(shape), np.empty(shape)
            weights = solution[:width]
            losses, slopes = pointwise(
                y, X @ weights + (solution[width] if has_intercept else 0.0), row_weights
            )
            slopes /= total
            gradient[:width] = (slopes.T @ X).T + penalty * weights
            if has_intercept:
                gradient[width] = add(slopes)
            weights = weights.ravel()
            return add(losses) / total + 0.5 * penalty * (weights @ weights), gradient.ravel()

        result = minimize(
            objective, np.zeros(shape).ravel(), method="L-BFGS-B", jac=True, options=self._options
        )
        if result.status:
            warnings.warn(
                f"lbfgs failed to converge: {result.message}. Raise max_iter, or scale the features.",
                ConvergenceWarning,
                stacklevel=1,
            )
        return result.x, min(result.nit, model.max_iter)

    def predict(self, model: Any, stack: Stack) -> np.ndarray:
        parts = zip(stack.spans, model.coef_.values, model.intercept_.values, strict=True)
        scores = np.concatenate([stack.X[:, span].T @ weights.T + base for span, weights, base in parts])
        return model.classes_[
            (scores[:, 0] > 0).astype(int) if scores.shape[1] == 1 else scores.argmax(axis=1)
        ]

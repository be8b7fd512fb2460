"""scikit-learn's linear regressors and classifiers as heads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mlflow_spark_groups.compiled.program import Builder, Columns, Head, Link, NotCompilable, Require

_REGRESSORS = """
    LinearRegression Ridge RidgeCV Lasso LassoCV ElasticNet ElasticNetCV Lars LarsCV LassoLars LassoLarsCV
    LassoLarsIC MultiTaskLasso MultiTaskElasticNet HuberRegressor QuantileRegressor TheilSenRegressor
    BayesianRidge ARDRegression OrthogonalMatchingPursuit SGDRegressor LinearSVR
""".split()


def _head(model: Any, builder: Builder, columns: Columns, link: Link, classes: tuple[Any, ...] = ()) -> Head:
    if not isinstance(model.coef_, np.ndarray):
        raise NotCompilable(f"{type(model).__name__} has sparse coefficients")
    builder.require(columns, Require.FINITE)
    weights = model.coef_.reshape(-1, len(columns))
    base = np.broadcast_to(np.asarray(model.intercept_, np.float64), len(weights))
    # A sum in another order differs by a few roundings of its terms. For float32 models the promised
    # tolerance is wider in step, except where a label hangs on it.
    slack = 1e-6 if classes and weights.dtype == np.float32 else 1e-15
    return Head(columns, base, weights, link, classes, slack=slack)


def _regressor(model: Any, builder: Builder, columns: Columns) -> Head:
    return _head(model, builder, columns, Link.IDENTITY)


def _log_link(model: Any, builder: Builder, columns: Columns) -> Head:
    return _head(model, builder, columns, Link.EXP)


def _logistic(model: Any, builder: Builder, columns: Columns) -> Head:
    classes, scheme = tuple(model.classes_.tolist()), getattr(model, "multi_class", "auto")
    if len(classes) == 2:
        if scheme == "multinomial":
            raise NotCompilable("LogisticRegression has multi_class='multinomial' and two classes")
        link = Link.LOGISTIC
    elif scheme == "ovr" or (scheme != "multinomial" and model.solver == "liblinear"):
        link = Link.ONE_VS_REST
    else:
        link = Link.SOFTMAX
    return _head(model, builder, columns, link, classes)


def _labels_only(model: Any, builder: Builder, columns: Columns) -> Head:
    if len(model.classes_) < 2:
        raise NotCompilable(f"{type(model).__name__} saw one class")
    classes, link = tuple(model.classes_.tolist()), Link.VOTE
    if getattr(model, "loss", None) == "log_loss":
        link = Link.LOGISTIC if len(classes) == 2 else Link.ONE_VS_REST
    return _head(model, builder, columns, link, classes)


HEADS: dict[str, Callable[[Any, Builder, Columns], Head]] = {
    **dict.fromkeys(_REGRESSORS, _regressor),
    **dict.fromkeys(["PoissonRegressor", "GammaRegressor"], _log_link),
    **dict.fromkeys(["LogisticRegression", "LogisticRegressionCV"], _logistic),
    **dict.fromkeys(["RidgeClassifier", "LinearSVC", "SGDClassifier", "Perceptron"], _labels_only),
}

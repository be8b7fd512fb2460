"""scikit-learn's linear regressors and classifiers as heads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mlflow_spark_groups.compiled.program import Builder, Head, Link, NotCompilable, Require
from mlflow_spark_groups.frameworks.base import Table
from mlflow_spark_groups.frameworks.sklearn.step_inputs import numbers

_REGRESSORS = """
    LinearRegression Ridge RidgeCV Lasso LassoCV ElasticNet ElasticNetCV Lars LarsCV LassoLars LassoLarsCV
    LassoLarsIC MultiTaskLasso MultiTaskElasticNet HuberRegressor QuantileRegressor TheilSenRegressor
    BayesianRidge ARDRegression OrthogonalMatchingPursuit SGDRegressor LinearSVR
""".split()  # noqa: SIM905


def slack_of(weights: np.ndarray, gives_labels: bool = False) -> float:
    """A sum in another order differs by a few roundings of its terms.

    A float32 model's numbers have a tolerance 10,000 times as wide, and its labels have none.
    """
    return 1e-15 if weights.dtype != np.float32 else 1e-6 if gives_labels else 1e-11


def _head(model: Any, builder: Builder, table: Table, link: Link, classes: tuple[Any, ...] = ()) -> Head:
    if not isinstance(model.coef_, np.ndarray):
        raise NotCompilable(f"{type(model).__name__} has sparse coefficients")
    columns = numbers(model, table)
    builder.require(columns, Require.FINITE)
    weights = model.coef_.reshape(-1, len(columns))
    base = np.broadcast_to(np.asarray(model.intercept_, np.float64), len(weights))
    return Head(columns, base, weights, link, classes, slack=slack_of(weights, bool(classes)))


def _regressor(model: Any, builder: Builder, table: Table) -> Head:
    return _head(model, builder, table, Link.IDENTITY)


def _generalized(model: Any, builder: Builder, table: Table) -> Head:
    links = {"LogLink": Link.EXP, "IdentityLink": Link.IDENTITY}
    return _head(model, builder, table, links[type(model._base_loss.link).__name__])


def _logistic(model: Any, builder: Builder, table: Table) -> Head:
    classes = tuple(model.classes_.tolist())
    scheme = getattr(model, "multi_class", "auto")
    if len(classes) == 2:
        if scheme == "multinomial":
            raise NotCompilable("LogisticRegression has multi_class='multinomial' and two classes")
        link = Link.LOGISTIC
    elif scheme == "ovr" or (scheme != "multinomial" and model.solver == "liblinear"):
        link = Link.ONE_VS_REST
    else:
        link = Link.SOFTMAX
    return _head(model, builder, table, link, classes)


def _labels_only(model: Any, builder: Builder, table: Table) -> Head:
    if len(model.classes_) < 2:
        raise NotCompilable(f"{type(model).__name__} saw one class")
    if hasattr(model, "_label_binarizer") and model._label_binarizer.y_type_.startswith("multilabel"):
        raise NotCompilable(f"{type(model).__name__} has several targets")
    classes, link = tuple(model.classes_.tolist()), Link.VOTE
    if getattr(model, "loss", None) == "log_loss":
        link = Link.LOGISTIC if len(classes) == 2 else Link.ONE_VS_REST
    return _head(model, builder, table, link, classes)


HEADS: dict[str, Callable[[Any, Builder, Table], Head]] = {
    **dict.fromkeys(_REGRESSORS, _regressor),
    **dict.fromkeys(["PoissonRegressor", "GammaRegressor", "TweedieRegressor"], _generalized),
    **dict.fromkeys(["LogisticRegression", "LogisticRegressionCV"], _logistic),
    **dict.fromkeys(
        ["RidgeClassifier", "RidgeClassifierCV", "LinearSVC", "SGDClassifier", "Perceptron"], _labels_only
    ),
}

"""scikit-learn's outlier, cluster and transformer models as heads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mlflow_spark_groups.compiled.program import Builder, Head, Link, NotCompilable, Op, Require
from mlflow_spark_groups.frameworks.base import Form, Table
from mlflow_spark_groups.frameworks.sklearn import scalers
from mlflow_spark_groups.frameworks.sklearn.linear import slack_of
from mlflow_spark_groups.frameworks.sklearn.step_inputs import numbers
from mlflow_spark_groups.frameworks.sklearn.trees import join_trees


def _isolation_forest(model: Any, builder: Builder, table: Table) -> Head:
    if (rows := model._max_samples) < 2:
        raise NotCompilable("IsolationForest grew its trees on one row")
    columns, trees = builder.add(Op.TO_FLOAT32, numbers(model, table)), join_trees(model.estimators_)
    if Form.SPARSE in table.form:  # trees have no rule for a NaN there
        builder.require(columns, Require.NOT_NAN)
    feature = trees.feature
    if model._max_features != len(columns):  # each tree numbers its own sample of the features
        tree = np.repeat(np.arange(len(trees.sizes)), trees.sizes)
        feature = np.where(
            feature < 0, -1, np.array(model.estimators_features_)[tree, np.maximum(feature, 0)]
        )
    depths = np.concatenate(model._decision_path_lengths) + np.concatenate(
        model._average_path_length_per_tree
    )
    trees = trees._replace(feature=feature, values=depths[:, None] - 1.0)
    # The mean depth at which a search of a binary tree of so many rows fails.
    usual_depth = (
        1.0 if rows == 2 else 2.0 * (np.log(rows - 1.0) + np.euler_gamma) - 2.0 * (rows - 1.0) / rows
    )
    divisor = len(trees.sizes) * usual_depth
    return Head(columns, np.zeros(1), trees, Link.ISOLATION, divisor=divisor, cutoff=float(model.offset_))


def _k_means(model: Any, builder: Builder, table: Table) -> Head:
    builder.require(columns := numbers(model, table), Require.FINITE)
    centres = model.cluster_centers_.astype(np.float64)
    slack = slack_of(model.cluster_centers_, gives_labels=True)
    return Head(columns, -np.square(centres).sum(axis=1) / 2, centres, Link.NEAREST, slack=slack)


def _pca(model: Any, builder: Builder, table: Table) -> Head:
    if not len(axes := model.components_):
        raise NotCompilable("PCA has no components")
    builder.require(columns := numbers(model, table), Require.FINITE)
    spread = np.ones(len(axes))
    if model.whiten:
        spread = np.maximum(np.sqrt(model.explained_variance_), np.finfo(model.explained_variance_.dtype).eps)
    shift, spread = (model.mean_[None] @ axes.T)[0], spread.astype(np.float64)
    return Head(columns, -shift / spread, axes / spread[:, None], Link.PROJECTION, slack=slack_of(axes))


def _scaler(model: Any, builder: Builder, table: Table) -> Head:
    if Form.SPARSE in table.form:
        raise NotCompilable(f"{type(model).__name__} gives a sparse matrix")
    columns = scalers.STEPS[type(model).__name__](model, builder, table).columns
    return Head(columns, np.zeros(len(columns)), np.zeros((len(columns), 0)), Link.SOURCES)


HEADS: dict[str, Callable[[Any, Builder, Table], Head]] = {
    "IsolationForest": _isolation_forest,
    "KMeans": _k_means,
    "MiniBatchKMeans": _k_means,
    "PCA": _pca,
    **dict.fromkeys(scalers.STEPS, _scaler),
}

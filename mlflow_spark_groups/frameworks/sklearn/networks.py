"""scikit-learn's multi-layer perceptron as steps and a head."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mlflow_spark_groups.compiled.program import Builder, Head, Link, NotCompilable, Op, Require
from mlflow_spark_groups.frameworks.base import Table
from mlflow_spark_groups.frameworks.sklearn.linear import slack_of
from mlflow_spark_groups.frameworks.sklearn.step_inputs import numbers

MOST_WEIGHTS = 1 << 14  # with more, the model's own matrix products are quicker for all but a few rows
_ACTIVATIONS = {"identity": None, "relu": Op.RELU, "tanh": Op.TANH, "logistic": Op.SIGMOID}
_LINKS = {"identity": Link.IDENTITY, "exp": Link.EXP}


def _regressor(model: Any, builder: Builder, table: Table) -> Head:
    if sum(weights.size for weights in model.coefs_) > MOST_WEIGHTS:
        raise NotCompilable(f"MLPRegressor has over {MOST_WEIGHTS:,} weights, so its own predict is quicker")
    builder.require(columns := numbers(model, table), Require.FINITE)
    *hidden, (last, base) = zip(model.coefs_, model.intercepts_, strict=True)
    for weights, biases in hidden:
        columns = builder.add(Op.DENSE, columns, np.column_stack([biases, weights.T]).ravel(), len(biases))
        if activation := _ACTIVATIONS[model.activation]:
            columns = builder.add(activation, columns)
    slack = slack_of(last) * len(model.coefs_)  # each layer rounds
    return Head(columns, base.astype(np.float64), last.T, _LINKS[model.out_activation_], slack=slack)


HEADS: dict[str, Callable[[Any, Builder, Table], Head]] = {"MLPRegressor": _regressor}

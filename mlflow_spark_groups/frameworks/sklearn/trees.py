"""scikit-learn's trees and forests as heads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from sklearn.utils import get_tags

from mlflow_spark_groups.compiled.program import (
    Builder,
    Columns,
    Head,
    Link,
    NotCompilable,
    Op,
    Require,
    Trees,
)
from mlflow_spark_groups.frameworks.base import Form, Table
from mlflow_spark_groups.frameworks.known_attributes import require_known, require_names
from mlflow_spark_groups.frameworks.sklearn.serialization import NODE_FIELDS
from mlflow_spark_groups.frameworks.sklearn.step_inputs import numbers

_STATE = {"max_depth", "node_count", "nodes", "values"}


def join_trees(estimators: Sequence[Any]) -> Trees:
    """The nodes of fitted tree estimators, all adding to the first score."""
    states = [estimator.tree_.__getstate__() for estimator in estimators]
    nodes = np.frombuffer(b"".join(state["nodes"] for state in states), states[0]["nodes"].dtype)
    require_known(first := estimators[0])
    require_names("a tree", states[0], _STATE)
    require_names("a tree's node", fields := nodes.dtype.names or (), NODE_FIELDS)
    if getattr(first, "is_categorical_", None) is not None:
        raise NotCompilable("the trees have categorical features")
    if "split_kind" in fields and nodes["split_kind"][nodes["left_child"] >= 0].any():
        raise NotCompilable("a tree has a split that is not a threshold")
    return Trees(
        sizes=np.array([state["node_count"] for state in states]),
        outputs=np.zeros(len(states), np.int64),
        feature=nodes["feature"],
        threshold=nodes["threshold"],
        left=nodes["left_child"],
        right=nodes["right_child"],
        missing_left=nodes["missing_go_to_left"],
        values=np.concatenate([state["values"] for state in states]).reshape(len(nodes), -1),
    )


def as_float32(builder: Builder, columns: Columns, takes_nan: bool) -> Columns:
    """Trees compare in float32, and refuse what overflows it."""
    rounded = builder.add(Op.TO_FLOAT32, columns)
    builder.require(rounded, Require.NOT_INFINITE if takes_nan else Require.FINITE)
    return rounded


@cache
def _takes_nan(kind: type, criterion: str | None, splitter: str) -> bool:
    return bool(get_tags(kind(criterion=criterion, splitter=splitter)).input_tags.allow_nan)


def _forest(model: Any, builder: Builder, table: Table) -> Head:
    members = getattr(model, "estimators_", [model])
    first, is_classifier = members[0], hasattr(model, "classes_")
    if is_classifier and model.n_outputs_ > 1:
        raise NotCompilable(f"{type(model).__name__} has several targets")
    criterion = first.criterion if isinstance(first.criterion, str) else None
    kind: type = type(first)
    takes_nan = first.monotonic_cst is None and _takes_nan(kind, criterion, first.splitter)
    takes_nan &= Form.SPARSE not in table.form
    trees = join_trees(members)
    return Head(
        as_float32(builder, numbers(model, table), takes_nan),
        np.zeros(trees.values.shape[1]),
        trees,
        Link.SHARES if is_classifier else Link.IDENTITY,
        tuple(model.classes_.tolist()) if is_classifier else (),
        divisor=len(members),
    )


HEADS: dict[str, Callable[[Any, Builder, Table], Head]] = {
    family + task: _forest
    for family in ("DecisionTree", "ExtraTree", "RandomForest", "ExtraTrees")
    for task in ("Regressor", "Classifier")
}

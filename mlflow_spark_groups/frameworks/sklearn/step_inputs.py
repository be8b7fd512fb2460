"""Checks on the columns that a pipeline's step receives."""

from __future__ import annotations

from typing import Any

from mlflow_spark_groups.compiled.program import Builder, Columns, NotCompilable, Require
from mlflow_spark_groups.frameworks.base import Form, Table
from mlflow_spark_groups.frameworks.known_attributes import require_known


class FilledText(int):
    """A column of text whose nulls stand for ``word``. The encoder that reads it applies the fill."""

    word: str


def check_fit(step: Any, table: Table) -> None:
    """Make sure that a step was fitted on these columns, in this order, and holds nothing unknown."""
    require_known(step)
    name, fitted = type(step).__name__, getattr(step, "feature_names_in_", None)
    if not hasattr(step, "n_features_in_"):
        raise NotCompilable(f"{name} is not fitted")
    if step.n_features_in_ != len(table.columns):
        raise NotCompilable(f"{name} was fitted on another number of features")
    if table.names is not None and fitted is not None and tuple(fitted) != table.names:
        raise NotCompilable(f"{name} names its columns otherwise")


def numbers(step: Any, table: Table) -> Columns:
    """The columns, for a step that reads them as numbers."""
    if FilledText in map(type, table.columns):
        raise NotCompilable(f"{type(step).__name__} reads imputed text that no encoder has turned to numbers")
    return table.columns


def operands(step: Any, builder: Builder, table: Table) -> Columns:
    """The columns, for a step whose arithmetic is in float32 if its array is."""
    form = table.form
    if Form.DOUBLES not in form:
        if Form.SINGLES in form:
            raise NotCompilable(f"{type(step).__name__} follows an encoder with dtype=float32")
        if Form.MIXED in form:
            builder.require(range(builder.inputs), Require.NOT_FLOAT32)
    return numbers(step, table)

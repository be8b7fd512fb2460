"""What is known of the array that one step of a pipeline hands to the next."""

from __future__ import annotations

from enum import Flag, auto
from typing import Any

from mlflow_spark_groups.compiled.program import Builder, Columns, NotCompilable, Require
from mlflow_spark_groups.frameworks.base import Table
from mlflow_spark_groups.frameworks.known import require_known


class Form(Flag):
    """Traits of an array that change what the next step computes from the same values."""

    PLAIN = 0
    SPARSE = auto()
    STORED_ZEROS = auto()  # sparse, but a zero may be stored rather than left out
    FLOATS = auto()  # not integers, whatever the inputs are
    DOUBLES = auto()  # has a float64 column, whatever the inputs are
    SINGLES = auto()  # has a float32 column, whatever the inputs are
    MIXED = auto()  # its dtype comes from NumPy's and pandas' rules for joining columns


class Output(Table):
    """A step's result. Later steps select from it by position, so it needs no names."""

    form: Form


class FilledText(int):
    """A column of text whose nulls stand for ``word``. The encoder that reads it applies the fill."""

    word: str


def output(columns: Columns, form: Form) -> Table:
    table = Output(columns, None)
    table.form = form
    return table


def form_of(table: Table) -> Form:
    return table.form if isinstance(table, Output) else Form.PLAIN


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
    form = form_of(table)
    if Form.DOUBLES not in form:
        if Form.SINGLES in form:
            raise NotCompilable(f"{type(step).__name__} follows an encoder with dtype=float32")
        if Form.MIXED in form:
            builder.require(range(builder.inputs), Require.NOT_FLOAT32)
    return numbers(step, table)

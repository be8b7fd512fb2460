"""Which array columns an estimator gets as one column per element."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

from mlflow_spark_groups.columns.column import Column, names

# Their estimators take a table of scalars.
_TABULAR = ("sklearn", "lightgbm", "xgboost", "catboost")


def _library(estimator: Any) -> str:
    return type(estimator).__module__.partition(".")[0]


def _picked(selection: Any) -> list[Any]:
    return list(selection) if isinstance(selection, list | tuple) else [selection]


def first_steps(estimator: Any) -> Iterator[Any]:
    """The estimators that get the frame of features as it is."""
    if isinstance(estimator, Pipeline):
        yield from first_steps(next(step for _, step in estimator.steps if step not in (None, "passthrough")))
    elif isinstance(estimator, FeatureUnion):
        yield from (first for _, step in estimator.transformer_list for first in first_steps(step))
    elif (
        _library(estimator) == "sklearn"
        and (inner := getattr(estimator, "estimator", getattr(estimator, "regressor", None))) is not None
    ):
        yield from first_steps(inner)  # a search or another wrapper
    else:
        yield estimator


def picked_names(estimator: Any) -> Iterator[str]:
    """The columns that a leading ``ColumnTransformer`` picks by name."""
    for step in first_steps(estimator):
        for *_, selection in step.transformers if isinstance(step, ColumnTransformer) else ():
            yield from (name for name in _picked(selection) if isinstance(name, str))


def takes_cells(estimator: Any, name: str) -> bool:
    """Whether code of the user's is the first to read the column, and so expects an array in each row."""

    def is_users(step: Any) -> bool:
        if isinstance(step, ColumnTransformer):
            readers = [part for _, part, selection in step.transformers if name in _picked(selection)]
            return any(takes_cells(part, name) for part in readers or [step.remainder])
        if isinstance(step, FunctionTransformer):
            return step.func is not None and not isinstance(step.func, np.ufunc)
        return not isinstance(step, str) and _library(step) not in _TABULAR

    return any(map(is_users, first_steps(estimator)))


def pick_parts(estimator: Any, column: Column) -> None:
    """Make a leading ``ColumnTransformer`` that picks a spread column by name pick its parts."""

    def parts(selection: Any) -> Any:
        if column.name not in _picked(selection):
            return selection
        return [
            part
            for name in _picked(selection)
            for part in (names(column.parts) if name == column.name else [name])
        ]

    for step in first_steps(estimator):
        if isinstance(step, ColumnTransformer):
            step.transformers = [
                (label, part, parts(selection)) for label, part, selection in step.transformers
            ]

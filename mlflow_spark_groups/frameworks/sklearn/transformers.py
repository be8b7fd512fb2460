"""scikit-learn's scalers and imputer as steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from sklearn.preprocessing import StandardScaler

from mlflow_spark_groups.compiled.program import Builder, Columns, NotCompilable, Op, Require, Rounding
from mlflow_spark_groups.frameworks.base import Table


@cache
def _standard_rounding() -> Rounding:
    """Newer releases round the mean to float32 before they subtract it from float32 input."""
    scaler = StandardScaler(with_std=False).fit([[1 + 2.0**-30]])
    return (
        Rounding.RESULT if np.asarray(scaler.transform(np.ones((1, 1), np.float32))).item() else Rounding.BOTH
    )


def _standard(scaler: Any, builder: Builder, columns: Columns) -> Columns:
    if scaler.with_mean:
        columns = builder.add(Op.SUBTRACT, columns, scaler.mean_, _standard_rounding())
    return (
        builder.add(Op.DIVIDE, columns, scaler.scale_, _standard_rounding()) if scaler.with_std else columns
    )


def _robust(scaler: Any, builder: Builder, columns: Columns) -> Columns:
    if scaler.with_centering:
        columns = builder.add(Op.SUBTRACT, columns, scaler.center_, Rounding.RESULT)
    return builder.add(Op.DIVIDE, columns, scaler.scale_, Rounding.RESULT) if scaler.with_scaling else columns


def _clip(builder: Builder, columns: Columns, low: float, high: float) -> Columns:
    return builder.add(Op.AT_MOST, builder.add(Op.AT_LEAST, columns, low, Rounding.BOTH), high, Rounding.BOTH)


def _min_max(scaler: Any, builder: Builder, columns: Columns) -> Columns:
    columns = builder.add(Op.MULTIPLY, columns, scaler.scale_, Rounding.RESULT)
    columns = builder.add(Op.ADD, columns, scaler.min_, Rounding.RESULT)
    return _clip(builder, columns, *scaler.feature_range) if scaler.clip else columns


def _max_abs(scaler: Any, builder: Builder, columns: Columns) -> Columns:
    columns = builder.add(Op.DIVIDE, columns, scaler.scale_, Rounding.RESULT)
    return _clip(builder, columns, -1, 1) if getattr(scaler, "clip", False) else columns


def _imputer(imputer: Any, builder: Builder, columns: Columns) -> Columns:
    marker, fills = imputer.missing_values, imputer.statistics_
    if not (isinstance(marker, float) and np.isnan(marker)):
        raise NotCompilable(f"SimpleImputer has missing_values={marker!r}")
    if any(isinstance(fill, str) for fill in fills):
        raise NotCompilable("SimpleImputer fills in text")
    fills = np.asarray(fills, np.float64)
    kept = np.flatnonzero(~np.isnan(fills) | imputer.keep_empty_features)
    fills = fills[kept].astype(getattr(imputer, "_fill_dtype", np.float64))
    filled = builder.add(Op.FILL, [columns[i] for i in kept], fills, Rounding.RESULT)
    if imputer.add_indicator:
        return filled + builder.add(Op.IS_MISSING, [columns[i] for i in imputer.indicator_.features_])
    return filled


_NUMERIC: dict[str, Callable[[Any, Builder, Columns], Columns]] = {
    "StandardScaler": _standard,
    "RobustScaler": _robust,
    "MinMaxScaler": _min_max,
    "MaxAbsScaler": _max_abs,
    "SimpleImputer": _imputer,
}


def compile_transformer(step: Any, builder: Builder, table: Table) -> Table:
    if step is None or step == "passthrough":
        return table
    kind = type(step)
    if not kind.__module__.startswith("sklearn.") or kind.__name__ not in _NUMERIC:
        raise NotCompilable(f"{kind.__name__} has no compiled form")
    if step.n_features_in_ != len(table.columns):
        raise NotCompilable(f"{kind.__name__} was fitted on another number of features")
    builder.require(table.columns, Require.NOT_INFINITE)
    return Table(_NUMERIC[kind.__name__](step, builder, table.columns), None)

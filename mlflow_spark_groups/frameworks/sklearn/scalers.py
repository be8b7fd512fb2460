"""scikit-learn's scalers as steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

from mlflow_spark_groups.compiled.program import Builder, Columns, Op, Require, Rounding
from mlflow_spark_groups.frameworks.base import Form, Table
from mlflow_spark_groups.frameworks.sklearn.step_inputs import operands


@cache
def _standard_rounding() -> Rounding:
    """Newer releases round the mean to float32 before they subtract it from float32 input."""
    scaler = StandardScaler(with_std=False).set_output(transform="default").fit([[1 + 2.0**-30]])
    return Rounding.RESULT if scaler.transform(np.ones((1, 1), np.float32)).item() else Rounding.BOTH


def _divide(builder: Builder, columns: Columns, scale: Any, rounding: Rounding, sparse: bool) -> Columns:
    if sparse:  # the reciprocal can differ in the last bit, which a tree's threshold sees
        return builder.add(Op.MULTIPLY, columns, 1 / scale, Rounding.RESULT)
    return builder.add(Op.DIVIDE, columns, scale, rounding)


def _clip(builder: Builder, columns: Columns, low: float, high: float) -> Columns:
    return builder.add(Op.AT_MOST, builder.add(Op.AT_LEAST, columns, low, Rounding.BOTH), high, Rounding.BOTH)


def _standard(scaler: StandardScaler, builder: Builder, columns: Columns, sparse: bool) -> Columns:
    rounding = _standard_rounding()
    if scaler.with_mean:
        columns = builder.add(Op.SUBTRACT, columns, scaler.mean_, rounding)
    return _divide(builder, columns, scaler.scale_, rounding, sparse) if scaler.with_std else columns


def _robust(scaler: RobustScaler, builder: Builder, columns: Columns, sparse: bool) -> Columns:
    if scaler.with_centering and not sparse:
        columns = builder.add(Op.SUBTRACT, columns, scaler.center_, Rounding.RESULT)
    if scaler.with_scaling:
        columns = _divide(builder, columns, scaler.scale_, Rounding.RESULT, sparse)
    return columns


def _min_max(scaler: MinMaxScaler, builder: Builder, columns: Columns, sparse: bool) -> Columns:
    columns = builder.add(Op.MULTIPLY, columns, scaler.scale_, Rounding.RESULT)
    columns = builder.add(Op.ADD, columns, scaler.min_, Rounding.RESULT)
    return _clip(builder, columns, *scaler.feature_range) if scaler.clip else columns


def _max_abs(scaler: MaxAbsScaler, builder: Builder, columns: Columns, sparse: bool) -> Columns:
    columns = _divide(builder, columns, scaler.scale_, Rounding.RESULT, sparse)
    return _clip(builder, columns, -1, 1) if getattr(scaler, "clip", False) else columns


def _scale(arithmetic: Callable[..., Columns], scaler: Any, builder: Builder, table: Table) -> Table:
    form, columns = table.form, operands(scaler, builder, table)
    sparse = Form.SPARSE in form
    builder.require(columns, Require.NOT_INFINITE)
    form = form & (Form.SPARSE | Form.DOUBLES) | Form.FLOATS | (Form.STORED_ZEROS if sparse else Form.PLAIN)
    return Table(arithmetic(scaler, builder, columns, sparse), None, form)


STEPS: dict[str, Callable[[Any, Builder, Table], Table]] = {
    "StandardScaler": partial(_scale, _standard),
    "RobustScaler": partial(_scale, _robust),
    "MinMaxScaler": partial(_scale, _min_max),
    "MaxAbsScaler": partial(_scale, _max_abs),
}

"""Rows as models see them, which is the same in training and in every way of scoring."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.compiled import vectors
from mlflow_spark_groups.compiled.inputs import Inputs, read_columns
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.internals.frames import column_values
from mlflow_spark_groups.pack.columns import Column

_NULLABLE = (pd.arrays.IntegerArray, pd.arrays.BooleanArray)
_NUMBERS = ("integer", "floating", "mixed-integer-float", "boolean", "decimal")


def odd_nulls(values: Any) -> list[int]:
    """Where text is None or pd.NA. scikit-learn takes those for values, and only NaN for a missing one."""
    if values.dtype.kind not in "OU":
        return []
    return [row for row in np.flatnonzero(pd.isna(values)).tolist() if not isinstance(values[row], float)]


def conform(values: Any, column: Column) -> Any:
    """Undo what differs between the ways in which one trained type reaches pandas."""
    if column.type == "double" and values.dtype.kind == "f":
        return values
    if isinstance(values, _NULLABLE) and not column.loose:  # as Spark 4 sends integers
        return (
            values.to_numpy(np.float64, na_value=np.nan)
            if values.isna().any()
            else values.to_numpy(values.dtype.type)
        )
    if column.type == "category":
        return values if isinstance(values, pd.Categorical) else pd.Categorical(values)
    if column.type == "instant" and getattr(values.dtype, "tz", None):
        return values.tz_convert(column.zone)
    if column.type == "string":
        return (
            np.where(pd.isna(values), np.nan, np.asarray(values, object))
            if len(odd_nulls(values))
            else values
        )
    if column.type in ("array", "date", "timestamp", "instant") or values.dtype != object:
        return values
    if column.type == "any" and pd.api.types.infer_dtype(values) not in _NUMBERS:
        return values
    missing = pd.isna(values)
    numbers = np.where(missing, np.nan, values)
    if text := [value for value in numbers if isinstance(value, str)]:
        raise InputError(f"Column {column.name!r} holds text, such as {text[0]!r}. Cast it to {column.type}.")
    return numbers.astype(np.float64)


def to_frame(table: pa.Table, columns: Sequence[Column]) -> pd.DataFrame:
    frame = table.to_pandas(split_blocks=True, use_threads=False)
    for column in columns:
        values = column_values(frame, frame.columns.get_loc(column.name))
        if (conformed := conform(values, column)) is not values:
            frame[column.name] = conformed
    return frame


def with_numpy_cells(frame: pd.DataFrame) -> pd.DataFrame:
    for name, dtype in frame.dtypes.items():
        if isinstance(dtype, pd.ArrowDtype) and vectors.is_list(dtype.pyarrow_dtype):
            frame[name] = pa.array(frame[name]).to_numpy(zero_copy_only=False)
    return frame


def stacked(values: Any, name: str) -> Any:
    """A column of arrays as one array. Where they differ or are not numbers, each model judges its own."""
    try:
        return values if values.dtype.kind in "fiub" else vectors.stack(values, name)
    except InputError:
        return values


def program_inputs(values: Sequence[Any], features: Sequence[Column], rows: int) -> Inputs:
    scalars: list[Any] = []
    for own, column in zip(values, features, strict=True):
        if column.width:
            scalars.extend(vectors.stack(own, column.name, [column.width]).T)
        else:
            scalars.append(own)
    return read_columns(scalars, rows)

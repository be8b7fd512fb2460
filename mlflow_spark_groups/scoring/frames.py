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
from mlflow_spark_groups.pack.columns import Column


def conform(values: Any, column: Column) -> Any:
    """Undo what differs between the ways in which one trained type reaches pandas."""
    if column.type == "category":
        return values if isinstance(values, pd.Categorical) else pd.Categorical(values)
    if column.type == "instant" and getattr(values.dtype, "tz", None):
        return values.tz_convert(column.zone)
    if column.type in ("any", "array", "date", "timestamp", "instant") or values.dtype != object:
        return values
    missing = pd.isna(values)
    if column.type == "string":  # scikit-learn takes None for a value, and NaN for a missing one
        return np.where(missing, np.nan, values) if missing.any() else values
    numbers = np.where(missing, np.nan, values)
    if text := [value for value in numbers if isinstance(value, str)]:
        raise InputError(f"Column {column.name!r} holds text, such as {text[0]!r}. Cast it to {column.type}.")
    return numbers.astype(np.float64)


def to_frame(table: pa.Table, columns: Sequence[Column]) -> pd.DataFrame:
    frame = table.to_pandas(split_blocks=True, use_threads=False)
    for column in columns:
        if column.type == "instant" or frame[column.name].dtype == object:
            series = frame[column.name]
            frame[column.name] = conform(
                series.array if column.type == "instant" else series.to_numpy(), column
            )
    return frame


def program_inputs(values: Sequence[Any], features: Sequence[Column], rows: int) -> Inputs:
    scalars: list[Any] = []
    for own, column in zip(values, features, strict=True):
        if column.width:
            scalars.extend(vectors.stack(own, column.name, [column.width]).T)
        else:
            scalars.append(own)
    return read_columns(scalars, rows)

"""A function of pandas frames as a Spark column, with keys that arrive exactly as they are.

A scalar UDF sends Python only the columns that it reads, works on streams, and leaves the other columns
in the JVM. Spark would turn an integer column with a null into floats, and strip a timestamp's zone, so
those travel as a number and a null flag.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.pack.columns import Column, names
from mlflow_spark_groups.spark import frames, shipping

# Spark's batches are merged up to here, so that each model is visited less often.
MERGED_ROWS, MERGED_BYTES = 1 << 17, 32 << 20
_OBJECT_BYTES = 1024  # a guess at an array or a text in a cell


def call(
    df: Any,
    task: shipping.Task,
    inputs: Sequence[Column],
    keys: Sequence[Column],
    result_type: str,
    pinned: bool,
) -> Any:
    """The column that ``task`` makes: it maps frames of ``inputs`` to Arrow arrays of as many rows in all."""
    from pyspark.sql import functions as F

    arguments, forms = [], []
    for name in names(inputs):
        kind, column = frames.arrow_type(df, name), frames.value_column(df, name)
        form = "plain"
        if pa.types.is_timestamp(kind) and kind.tz:
            form, column = "instant", F.unix_micros(column)
        elif name in names(keys) and pa.types.is_int64(kind) and df.schema[name].nullable:
            form = "integer"
        arguments += [column] if form == "plain" else [F.coalesce(column, F.lit(0)), column.isNull()]
        forms.append((name, form))
    is_struct = result_type.startswith("struct")
    function = shipping.ship(partial(_run, task, forms, is_struct))
    function.__name__ = "mlflow_spark_groups"
    function.__annotations__ = {
        "batches": Iterator[tuple[pd.Series, ...]],
        "return": Iterator[pd.DataFrame] if is_struct else Iterator[pd.Series],
    }
    udf = F.pandas_udf(function, result_type)
    return (udf.asNondeterministic() if pinned else udf)(*arguments)


def _run(
    task: shipping.Task, forms: list[tuple[str, str]], is_struct: bool, batches: Iterator[Any]
) -> Iterator[Any]:
    for result in task(_frame(forms, columns) for columns in _merged(batches)):
        if is_struct:
            fields = zip(result.type, result.flatten(), strict=True)
            yield pd.DataFrame({field.name: _series(values) for field, values in fields})
        else:
            yield _series(result)


def _series(values: pa.Array) -> pd.Series:
    return pd.Series(pd.arrays.ArrowExtensionArray(values))


def _merged(batches: Iterator[Any]) -> Iterator[Sequence[pd.Series]]:
    waiting, rows = [], 0
    for batch in batches:
        columns = batch if isinstance(batch, tuple) else (batch,)
        waiting.append(columns)
        rows += len(columns[0])
        row_bytes = sum(_OBJECT_BYTES if column.dtype == object else 8 for column in columns)
        if rows >= MERGED_ROWS or rows * row_bytes >= MERGED_BYTES:
            yield [pd.concat(parts, ignore_index=True) for parts in zip(*waiting, strict=True)]
            waiting, rows = [], 0
    if rows:
        yield [pd.concat(parts, ignore_index=True) for parts in zip(*waiting, strict=True)]


def _frame(forms: list[tuple[str, str]], columns: Sequence[pd.Series]) -> pd.DataFrame:
    given, data = iter(columns), {}
    for name, form in forms:
        values: Any = next(given)
        if form != "plain":
            numbers, null = values.to_numpy(np.int64), next(given).to_numpy(bool)
            if form == "instant":
                values = pa.array(numbers, pa.timestamp("us", "UTC"), mask=null).to_pandas()
            else:
                values = pd.arrays.IntegerArray(numbers, null) if null.any() else numbers
        data[name] = values
    return pd.DataFrame(data, copy=False)

"""A function of Arrow tables as a Spark column, with values that arrive exactly as they are.

A scalar UDF sends Python only the columns that it reads, works on streams, and leaves the other columns
in the JVM. From Spark 4.1 it can take Arrow arrays. Before that it takes pandas, where an integer column with
a null would become floats and a timestamp lose its zone, so those travel as a number and a null flag.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.columns.group_batches import joined
from mlflow_spark_groups.engines.spark import dataframes, shipping

if TYPE_CHECKING:
    from pyspark.sql import Column as SparkColumn
    from pyspark.sql import DataFrame

MERGED_ROWS = 1 << 17  # Spark's batches are joined up to here, so that each model is visited less often


def call(df: DataFrame, task: shipping.Task, inputs: list[str], result_type: str) -> SparkColumn:
    """The column that ``task`` makes: it maps tables of ``inputs`` to Arrow arrays of as many rows in all."""
    from pyspark.sql import functions as F

    version = tuple(map(int, df.sparkSession.version.split(".")[:2]))
    takes_arrow = hasattr(F, "arrow_udf") and version >= (4, 1)
    arguments, flagged = list[object](), {}
    kinds = {name: dataframes.arrow_type(df, name) for name in inputs}
    for name, kind in kinds.items():
        column, is_instant = dataframes.value_argument(df, name), pa.types.is_timestamp(kind) and kind.tz
        if not takes_arrow and (is_instant or pa.types.is_integer(kind)):
            flagged[name], column = kind, dataframes.column(name)
            arguments += [
                F.coalesce(F.unix_micros(column) if is_instant else column, F.lit(0)),
                column.isNull(),
            ]
        else:
            arguments.append(column)
    if takes_arrow:
        function = shipping.ship(partial(_on_arrow, task, kinds), reports_errors=False)
        make, given, result = "arrow_udf", pa.Array, pa.Array
    else:
        function = shipping.ship(partial(_on_pandas, task, kinds, flagged), reports_errors=False)
        make = "pandas_udf"
        given = pd.Series
        result = pd.DataFrame if result_type.startswith("struct") else pd.Series
    function.__name__ = "mlflow_spark_groups"
    function.__annotations__ = {"batches": Iterator[tuple[given, ...]], "return": Iterator[result]}  # type: ignore[valid-type]
    # Under a deterministic function Spark may drop a sort, and may move a filter on the result below a join,
    # where the function would meet rows that are not in its input.
    return getattr(F, make)(function, result_type).asNondeterministic()(*arguments)


def _on_arrow(
    task: shipping.Task, kinds: dict[str, pa.DataType], batches: Iterator[Any]
) -> Iterator[pa.Array]:
    named = (dataframes.named(batch if isinstance(batch, tuple) else [batch], kinds) for batch in batches)
    return task(joined(named, MERGED_ROWS))


def _on_pandas(
    task: shipping.Task,
    kinds: dict[str, pa.DataType],
    flagged: dict[str, pa.DataType],
    batches: Iterator[Any],
) -> Iterator[Any]:
    def restore(columns: Iterator[Any]) -> Iterator[Any]:
        for name in kinds:
            values = next(columns)
            if name in flagged:
                yield pa.array(values.to_numpy(np.int64), flagged[name], mask=next(columns).to_numpy(bool))
            else:
                yield pa.array(
                    values.to_dict("records") if isinstance(values, pd.DataFrame) else values,
                    from_pandas=True,
                )

    arrays = (tuple(restore(iter(batch if isinstance(batch, tuple) else (batch,)))) for batch in batches)
    for result in _on_arrow(task, kinds, arrays):
        if pa.types.is_struct(result.type):
            fields = zip(result.type, result.flatten(), strict=True)
            yield pd.DataFrame({field.name: _series(values) for field, values in fields})
        else:
            yield _series(result)


def _series(values: pa.Array) -> pd.Series:
    if pa.types.is_nested(values.type):  # Spark converts these cell by cell, and knows only None as a null
        return pd.Series(values.to_pylist(), dtype=object)
    return pd.Series(pd.arrays.ArrowExtensionArray(values))

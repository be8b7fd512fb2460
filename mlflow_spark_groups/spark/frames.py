"""The columns of a Spark DataFrame, whatever their names."""

from __future__ import annotations

from typing import Any

import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack.columns import quoted


def is_spark(df: Any) -> bool:
    """True for a Spark DataFrame and False for a pandas one."""
    if isinstance(df, pd.DataFrame):
        return False
    if type(df).__module__.startswith("pyspark.sql") and hasattr(df, "mapInArrow"):
        return True
    raise InputError(f"Expected a Spark or pandas DataFrame, but got {type(df).__name__}. Convert it to one.")


def column(name: str) -> Any:
    from pyspark.sql import functions as F

    return F.col(quoted(name))


def _is_vector(df: Any, name: str) -> bool:
    return type(df.schema[name].dataType).__name__ == "VectorUDT"


def arrow_type(df: Any, name: str) -> pa.DataType:
    from pyspark.sql.pandas.types import to_arrow_type

    declared = df.schema[name].dataType
    if _is_vector(df, name):
        return pa.list_(pa.float64())
    if declared.typeName() == "timestamp":
        return pa.timestamp("us", df.sparkSession.conf.get("spark.sql.session.timeZone"))
    try:
        return to_arrow_type(declared)
    except (TypeError, AssertionError) as error:
        raise InputError(
            f"Column {name!r} has the type {declared.simpleString()}, which models cannot be given. Cast it."
        ) from error


def value_column(df: Any, name: str) -> Any:
    """The column in a form that Arrow carries."""
    if _is_vector(df, name):
        from pyspark.ml.functions import vector_to_array

        return vector_to_array(column(name))
    return column(name)


def value_argument(df: Any, name: str) -> Any:
    """`value_column`, as a name where that will do: PySpark 4 takes 5 ms to make a Column."""
    return value_column(df, name) if _is_vector(df, name) else quoted(name)


def key_column(df: Any, name: str) -> Any:
    """The column in a form in which Spark's idea of equal keys is ours."""
    from pyspark.sql import functions as F

    kind, key = arrow_type(df, name), column(name)
    if pa.types.is_floating(kind):
        # NaN is null; -0.0 is 0.0.
        return F.when(~F.isnan(key), key + F.lit(0).cast(df.schema[name].dataType))
    return key.cast("string") if pa.types.is_string(kind) else key  # the cast drops a collation

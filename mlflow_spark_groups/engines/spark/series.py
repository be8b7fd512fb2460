"""Spark queries on groups that are time series."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

from mlflow_spark_groups.engines.spark import dataframes

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def longest(df: DataFrame, keys: list[str], time: str, count: int, periods: int) -> list[pa.Array]:
    from pyspark.sql import functions as F

    kind, times = dataframes.arrow_type(df, time), dataframes.column(time)
    if getattr(kind, "tz", None):  # `collect` would give the driver's local time, in which an hour repeats
        times = F.unix_micros(times)
    latest = F.slice(F.sort_array(F.collect_set(times), asc=False), 1, periods).alias("times")
    by_key = df.groupBy([dataframes.key_column(df, key).alias(f"key{i}") for i, key in enumerate(keys)])
    found = (
        by_key.agg(latest).select("times").orderBy(F.size("times").desc(), F.xxhash64("times")).take(count)
    )
    return [pa.array(row["times"], kind) for row in found]


def means(df: DataFrame, keys: list[str], time: str, target: str, features: list[str]) -> DataFrame:
    from pyspark.sql import functions as F

    numbers = {name: dataframes.column(name).cast("double") for name in (*features, target)}
    finite = {name: F.when(F.abs(number) < float("inf"), number) for name, number in numbers.items()}
    rows = df.where(finite[target].isNotNull() & dataframes.column(time).isNotNull())
    by_period = rows.groupBy([dataframes.key_column(df, name).alias(name) for name in (*keys, time)])
    return by_period.agg(*(F.avg(number).alias(name) for name, number in finite.items()))

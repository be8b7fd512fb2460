"""Reducing each partition to one small Python value, in one pass and with nothing cached."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from mlflow_spark_groups.columns.group_batches import joined
from mlflow_spark_groups.engines.engine import Result
from mlflow_spark_groups.engines.spark import dataframes, shipping
from mlflow_spark_groups.engines.spark.udfs import MERGED_ROWS

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Summarise = Callable[[Iterator[pa.Table]], Result]


def collect(df: DataFrame, summarise: Summarise[Result], inputs: Iterable[str]) -> Iterator[Result]:
    """What ``summarise`` makes of each partition, which it gets as tables of ``inputs``."""
    kinds = {name: dataframes.arrow_type(df, name) for name in inputs}
    # Columns go by position, since mapInArrow fails on a name with a dot.
    rows = df.select([dataframes.value_argument(df, name) for name in kinds])
    rows = rows.toDF(*(f"c{i}" for i in range(len(kinds))))
    with shipping.plain_errors():
        results = rows.mapInArrow(shipping.ship(partial(_run, summarise, kinds)), "body binary").collect()
    return (pickle.loads(body) for (body,) in results)


def _run(
    summarise: Summarise[Result], kinds: dict[str, pa.DataType], batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    tables = joined((dataframes.named(batch.columns, kinds) for batch in batches), MERGED_ROWS)
    yield pa.record_batch({"body": pa.array([pickle.dumps(summarise(tables))], pa.binary())})

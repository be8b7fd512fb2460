"""The engine for a Spark DataFrame. Executors do the work and upload its files; the driver gets the results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from mlflow_spark_groups.columns.column import Column, is_number, names
from mlflow_spark_groups.engines.engine import NO_ROWS, Grouping, GroupWork, Result, Source, TaskLink
from mlflow_spark_groups.engines.spark import dataframes, pack_copies, partitioning, tasks
from mlflow_spark_groups.engines.spark.shipping import plain_errors
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.shards import Put
from mlflow_spark_groups.storage.store import Store

if TYPE_CHECKING:
    from pyspark.sql import Column as SparkColumn
    from pyspark.sql import DataFrame

THINNED_FROM = 20  # a fallback with this many times its sample's rows is thinned before the shuffle


class SparkEngine:
    keeps_order = False

    def __init__(self, df: DataFrame) -> None:
        if df.isStreaming:
            raise InputError("The data is a stream, which has no end to train on. Read it as a batch.")
        self.df, self.columns, self.ignores_case = df, df.columns, dataframes.ignores_case(df)

    def read(self, names: list[str], keys: list[str]) -> dict[str, tuple[pa.DataType, object]]:
        self._types = {name: dataframes.arrow_type(self.df, name) for name in names}
        return {name: (kind, None) for name, kind in self._types.items()}

    def array_length(self, name: str) -> int | None:
        from pyspark.sql import functions as F

        values = dataframes.value_column(self.df, name)
        found = self.df.where(values.isNotNull()).select(F.size(values)).first()
        return found[0] if found else None

    def is_binary(self, name: str) -> bool:
        kind = self._types[name]
        if pa.types.is_boolean(kind) or not is_number(kind):
            return pa.types.is_boolean(kind)
        return self.df.where(~dataframes.key_column(self.df, name).isin(0, 1)).select().isEmpty()

    def distinct_keys(self, keys: list[Column]) -> list[pa.Array]:
        rows = self.df.select([dataframes.collectable_key(self.df, key) for key in keys]).distinct().collect()
        return [dataframes.collected_key([row[i] for row in rows], key) for i, key in enumerate(keys)]

    def share(self, pack: Pack) -> Source:
        return pack_copies.for_executors(self.df.sparkSession, pack)

    def map_groups(
        self, work: GroupWork[Result], grouping: Grouping, store: Store, label: str | None
    ) -> list[Result]:
        from pyspark.sql import functions as F

        # Columns go by position, since mapInArrow fails on a name with a dot. The keys come first.
        key_names, limit = names(grouping.keys), grouping.max_rows
        picked = [
            (dataframes.key_column if name in key_names else dataframes.value_argument)(self.df, name)
            for name in self._types
        ]
        rows = self.df.select(picked).toDF(*(f"c{i}" for i in range(len(picked))))
        keys = [F.col(f"c{i}") for i in range(grouping.depth)]
        with plain_errors():
            balanced, total = partitioning.balance(rows, keys)
            if not total:
                raise InputError(NO_ROWS)
            if len(keys) < len(key_names) and limit and total > THINNED_FROM * limit:
                balanced, total = partitioning.balance(
                    _thin(rows, grouping, THINNED_FROM * limit // 10), keys
                )
            # Sorting by a hash first puts groups in no meaningful order. On one integer the hash is one to one,
            # so it can stand alone, and Spark then sorts by radix.
            if len(keys) == 1 and pa.types.is_integer(self._types[key_names[0]]):
                order = [F.when(keys[0].isNotNull(), F.xxhash64(keys[0].cast("long")))]
            else:
                order = [F.xxhash64(*keys), *keys] if keys else []
            order += [_row_hash(rows)] if limit else []  # a sample is drawn by position
            arranged = balanced.sortWithinPartitions(*order) if order else balanced.coalesce(1)
            return tasks.run(arranged, partial(_on_groups, work, self._types), store, label, total)

    def map_parts(
        self, work: Callable[[pa.Table, Put], Result], table: pa.Table, store: Store, label: str | None
    ) -> list[Result]:
        size = -(-len(table) // partitioning.cores(self.df.sparkSession))
        # A slice would be pickled with the buffers of the whole table, and `take` copies.
        parts = [
            table.take(pa.array(range(at, min(at + size, len(table))))) for at in range(0, len(table), size)
        ]
        numbers = self.df.sparkSession.range(len(parts), numPartitions=len(parts))
        with plain_errors():
            return tasks.run(numbers, partial(_on_part, work, parts), store, label, len(table))


def _on_groups(
    work: GroupWork[Result], types: dict[str, pa.DataType], batches: Iterable[pa.RecordBatch], link: TaskLink
) -> Result:
    return work((dataframes.named(batch.columns, types) for batch in batches), link)


def _on_part(
    work: Callable[[pa.Table, Put], Result],
    parts: list[pa.Table],
    batches: Iterator[pa.RecordBatch],
    link: TaskLink,
) -> Result:
    return work(parts[next(batches)["id"][0].as_py()], link.put)


def _row_hash(rows: DataFrame) -> SparkColumn:
    from pyspark.sql import functions as F

    # The flags tell (null, 1) from (1, null), since Spark's hash skips nulls.
    return F.expr(f"xxhash64({', '.join(f'{name}, isnull({name})' for name in rows.columns)})")


def _thin(rows: DataFrame, grouping: Grouping, wanted: int) -> DataFrame:
    """About ``wanted`` rows of each prefix, the same on every run, so that no task gets all the data."""
    from pyspark.sql import Window
    from pyspark.sql import functions as F

    keys = [F.col(f"c{i}") for i in range(len(grouping.keys))]
    place = F.row_number().over(Window.partitionBy(*keys).orderBy(_row_hash(rows)))
    lot = F.xxhash64(F.lit(grouping.seed), *keys, place).alias("lot")
    prefix = F.xxhash64(F.lit(0), *keys[: grouping.depth]).alias("prefix")
    drawn = rows.select("*", prefix, lot).join(rows.groupBy(prefix).count(), "prefix")
    return drawn.where(F.pmod("lot", F.col("count")) < wanted).select(rows.columns)

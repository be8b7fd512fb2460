"""The engine for a Spark DataFrame. Executors do the work and upload its files; the driver gets the results."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from mlflow_spark_groups.columns.column import Column, is_number
from mlflow_spark_groups.engines.engine import (
    NO_ROWS,
    Grouping,
    GroupWork,
    Marker,
    Pass,
    Result,
    Source,
    TaskLink,
)
from mlflow_spark_groups.engines.spark import dataframes, pack_copies, partitioning, series, shipping, tasks
from mlflow_spark_groups.engines.spark.shipping import plain_errors
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.shards import Put
from mlflow_spark_groups.storage.store import Store

if TYPE_CHECKING:
    from pyspark.sql import Column as SparkColumn
    from pyspark.sql import DataFrame

Deal = Callable[["DataFrame"], "DataFrame"]
THINNED_FROM = 20  # a fallback with this many times its sample's rows is thinned before the shuffle


class SparkEngine:
    keeps_order = False

    def __init__(self, df: DataFrame) -> None:
        if df.isStreaming:
            raise InputError("The data is a stream, which has no end to train on. Read it as a batch.")
        self.df, self.columns, self.ignores_case = df, df.columns, dataframes.ignores_case(df)

    def read(self, names: list[str], keys: list[str]) -> dict[str, tuple[pa.DataType, object]]:
        self._types = {name: dataframes.arrow_type(self.df, name) for name in names}
        self._keys, self._deals = keys, dict[int, tuple[Deal, int]]()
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

    def labels(self, name: str, most: int) -> list[Any] | None:
        found = (
            self.df.select(dataframes.key_column(self.df, name))
            .toDF("label")
            .dropna()
            .distinct()
            .take(most + 1)
        )
        return [label for (label,) in found] if len(found) <= most else None

    def count_groups(self, keys: list[Column]) -> int:
        from pyspark.sql import functions as F

        hashes = F.xxhash64(F.lit(0), *(dataframes.key_column(self.df, key.name) for key in keys))
        return int(self.df.select(F.approx_count_distinct(hashes)).collect()[0][0])

    def distinct_keys(self, keys: list[Column]) -> list[pa.Array]:
        rows = self.df.select([dataframes.collectable_key(self.df, key) for key in keys]).distinct().collect()
        return [dataframes.collected_key([row[i] for row in rows], key) for i, key in enumerate(keys)]

    def longest_series(self, keys: list[Column], time: str, count: int, periods: int) -> list[pa.Array]:
        with plain_errors():
            found = series.longest(self.df, [key.name for key in keys], time, count, periods)
        if not found:
            raise InputError(NO_ROWS)
        return found

    def means(self, keys: list[Column], time: str, target: str, features: list[str]) -> SparkEngine:
        prefix = [key.name for key in keys]
        engine = SparkEngine(series.means(self.df, prefix, time, target, features))
        engine.read([*prefix, time, *features, target], prefix)
        return engine

    def share(self, pack: Pack) -> Source:
        return pack_copies.for_executors(self.df.sparkSession, pack)

    def by_group(self, work: GroupWork[Any], grouping: Grouping, label: str | None) -> Pass:
        depth, limit, marker = grouping.depth, grouping.max_rows, grouping.marker
        rows, types = self._rows, self._types
        with plain_errors():
            deal, total = self._deal(len(self._keys))
            if marker:
                task = shipping.ship(partial(_on_marker, marker, types))
                arranged = self._sorted(deal(rows), len(self._keys), marker.max_rows)
                rows = arranged.mapInArrow(task, copy.deepcopy(rows.schema).add("mark", "short"))
                types = types | {marker.column: pa.int16()}
            if depth < len(self._keys) and limit and total > THINNED_FROM * limit:
                thin = partial(
                    _thin, counted=self._rows, grouping=grouping, wanted=THINNED_FROM * limit // 10
                )
                rows, (deal, total) = thin(rows), partitioning.balance(thin(self._rows), _first(depth))
            elif depth:
                deal = self._deal(depth)[0]
            else:  # one task, and nothing to count
                deal = methodcaller("repartition", 1)
            return Pass(
                self._sorted(deal(rows), depth, limit), total, partial(_on_groups, work, types), label
            )

    def run(self, passes: Sequence[Pass], store: Store) -> Iterator[list[Any]]:
        with plain_errors():
            return iter(tasks.run(passes, store))

    @cached_property
    def _rows(self) -> DataFrame:
        """Columns go by position, since mapInArrow fails on a name with a dot. The keys come first."""
        picked = [
            (dataframes.key_column if name in self._keys else dataframes.value_argument)(self.df, name)
            for name in self._types
        ]
        return self.df.select(picked).toDF(*(f"c{i}" for i in range(len(picked))))

    def _deal(self, depth: int) -> tuple[Deal, int]:
        """How the groups of a level are dealt to tasks, and the number of rows."""
        if depth not in self._deals:
            self._deals[depth] = partitioning.balance(self._rows, _first(depth))
        if not self._deals[depth][1]:
            raise InputError(NO_ROWS)
        return self._deals[depth]

    def _sorted(self, rows: DataFrame, depth: int, max_rows: int | None) -> DataFrame:
        from pyspark.sql import functions as F

        keys = _first(depth)
        # Sorting by a hash first puts groups in no meaningful order. On one integer the hash is one to one,
        # so it can stand alone, and Spark then sorts by radix.
        if depth == 1 and pa.types.is_integer(self._types[self._keys[0]]):
            order = [F.when(keys[0].isNotNull(), F.xxhash64(keys[0].cast("long")))]
        else:
            order = [F.xxhash64(*keys), *keys] if keys else []
        order += [_row_hash(rows)] if max_rows else []  # a sample is drawn by position
        return rows.sortWithinPartitions(*order) if order else rows.coalesce(1)

    def map_parts(
        self, work: Callable[[pa.Table, Put], Result], table: pa.Table, store: Store, label: str | None
    ) -> list[Result]:
        size = -(-len(table) // partitioning.cores(self.df.sparkSession))
        # A slice would be pickled with the buffers of the whole table, and `take` copies.
        parts = [
            table.take(pa.array(range(at, min(at + size, len(table))))) for at in range(0, len(table), size)
        ]
        numbers = self.df.sparkSession.range(len(parts), numPartitions=len(parts))
        return next(self.run([Pass(numbers, len(table), partial(_on_part, work, parts), label)], store))


def _on_groups(
    work: GroupWork[Result], types: dict[str, pa.DataType], batches: Iterable[pa.RecordBatch], link: TaskLink
) -> Result:
    return work((dataframes.named(batch.columns, types) for batch in batches), link)


def _on_marker(
    marker: Marker, types: dict[str, pa.DataType], batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    if (first := next(batches, None)) is not None:
        schema = first.schema.append(pa.field("mark", pa.int16()))
        named = (dataframes.named(batch.columns, types) for batch in chain([first], batches))
        for marked in marker.mark(named):
            yield pa.RecordBatch.from_arrays(marked.columns, schema=schema)


def _first(count: int) -> list[SparkColumn]:
    from pyspark.sql import functions as F

    return [F.col(f"c{i}") for i in range(count)]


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


def _thin(rows: DataFrame, counted: DataFrame, grouping: Grouping, wanted: int) -> DataFrame:
    """About ``wanted`` rows of each prefix, the same on every run, so that no task gets all the data."""
    from pyspark.sql import Window
    from pyspark.sql import functions as F

    keys = _first(len(grouping.keys))
    place = F.row_number().over(Window.partitionBy(*keys).orderBy(_row_hash(rows)))
    lot = F.xxhash64(F.lit(grouping.seed), *keys, place).alias("lot")
    prefix = F.xxhash64(F.lit(0), *keys[: grouping.depth]).alias("prefix")
    drawn = rows.select("*", prefix, lot).join(counted.groupBy(prefix).count(), "prefix")
    return drawn.where(F.pmod("lot", F.col("count")) < wanted).select(rows.columns)

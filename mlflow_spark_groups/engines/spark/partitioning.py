"""How many tasks a job gets, and which groups go to each.

Partition counts are always explicit: adaptive execution sizes tasks by bytes, and would merge hours of
fitting into one task.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyspark.sql import Column as SparkColumn
    from pyspark.sql import DataFrame, SparkSession

ROWS_PER_TASK = 2_000_000
BUCKETS_PER_TASK, FEWEST_BUCKETS = 8, 1024


def context(spark: SparkSession) -> Any:
    """The SparkContext, or None on Spark Connect."""
    return None if ".connect." in type(spark).__module__ else spark.sparkContext


def is_local(spark: SparkSession) -> bool:
    return context(spark) is not None and context(spark).master.split("[")[0] == "local"


def cores(spark: SparkSession) -> int:
    from pyspark.sql import functions as F

    if context(spark) is None:
        # Spark 3.5 counts in a NumPy integer, which its own repartition refuses.
        return int(spark.range(1 << 16).select(F.spark_partition_id()).distinct().count())
    present = context(spark).defaultParallelism
    if str(spark.conf.get("spark.dynamicAllocation.enabled", "false")).lower() == "true":
        return max(present, 100)  # waiting tasks are what make the cluster grow
    return present


def to_partitions(df: DataFrame, item: SparkColumn, partition_of: Sequence[int]) -> DataFrame:
    """Repartition so that a row goes to partition ``partition_of[item]``; ``item`` is an integer column.

    Spark only partitions by a hash, so each partition is named by a number that hashes to it.
    """
    from pyspark.sql import functions as F
    from sklearn.utils import murmurhash3_32

    count, labels = max(partition_of) + 1, dict[int, int]()
    for label in itertools.takewhile(lambda _: len(labels) < count, itertools.count()):
        labels.setdefault(murmurhash3_32(label, seed=42) % count, label)
    # One text literal, because a literal per element costs a call into the JVM each.
    table = F.split(F.lit(",".join(str(labels[partition]) for partition in partition_of)), ",").cast(
        "array<int>"
    )
    return df.repartition(count, F.get(table, item))


def balance(df: DataFrame, keys: Sequence[SparkColumn]) -> tuple[Callable[[DataFrame], DataFrame], int]:
    """How to repartition whole groups into tasks of about equal rows, largest first, and the row count."""
    from pyspark.sql import functions as F

    least = 2 * cores(df.sparkSession)
    buckets = max(FEWEST_BUCKETS, BUCKETS_PER_TASK * least)
    bucket = F.pmod(F.hash(*keys), F.lit(buckets)) if keys else F.lit(0)
    sizes = df.groupBy(bucket.alias("bucket")).count().collect()
    total = sum(size for _, size in sizes)
    tasks = [(0, task) for task in range(max(1, min(len(sizes), max(least, total // ROWS_PER_TASK))))]
    task_of = [0] * buckets
    for number, size in sorted(sizes, key=lambda row: (-row[1], row[0])):
        load, task_of[number] = tasks[0]
        heapq.heapreplace(tasks, (load + size, task_of[number]))
    return partial(to_partitions, item=bucket, partition_of=task_of), total

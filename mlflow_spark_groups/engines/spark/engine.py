"""Training on a Spark DataFrame. Executors fit and upload; the driver hears only what they made."""

from __future__ import annotations

import pickle
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import Column, is_number, names
from mlflow_spark_groups.engines.spark import dataframes, pack_copies, partitioning, shipping
from mlflow_spark_groups.engines.spark.progress import task_progress
from mlflow_spark_groups.errors import AccessError, InputError, TrainingError
from mlflow_spark_groups.pack import carry as carrying
from mlflow_spark_groups.pack import groups_table
from mlflow_spark_groups.pack.builder import Part, Shard
from mlflow_spark_groups.pack.manifest import SHARDS
from mlflow_spark_groups.storage.store import Store
from mlflow_spark_groups.training.job import NO_ROWS, Job, Roles
from mlflow_spark_groups.training.task import fit_stream

THINNED_FROM = 20  # a fallback with this many times its sample's rows is thinned before the shuffle
_MESSAGES = "shard string, body binary"
Work = Callable[[Iterator[pa.RecordBatch]], Iterator[Shard | Part]]


def prepare(df: Any, roles: Roles) -> tuple[Any, pa.Schema, dict[str, Any]]:
    if df.isStreaming:
        raise InputError("The data is a stream, which has no end to train on. Read it as a batch.")
    return df, pa.schema([(name, dataframes.arrow_type(df, name)) for name in roles.used]), {}


def array_length(df: Any, name: str) -> int | None:
    from pyspark.sql import functions as F

    values = dataframes.value_column(df, name)
    found = df.where(values.isNotNull()).select(F.size(values)).first()
    return found and found[0]


def is_binary(df: Any, target: str) -> bool:
    kind = dataframes.arrow_type(df, target)
    if pa.types.is_boolean(kind) or not is_number(kind):
        return pa.types.is_boolean(kind)
    return df.where(~dataframes.key_column(df, target).isin(0, 1)).select().isEmpty()


def distinct_keys(df: Any, keys: list[Column]) -> list[pa.Array]:
    from pyspark.sql import functions as F

    # Python would get timestamps in the driver's local time, which repeats an hour.
    columns = [dataframes.key_column(df, key.name) for key in keys]
    exact = [F.unix_micros(c) if key.type == "instant" else c for c, key in zip(columns, keys, strict=True)]
    rows = df.select(exact).distinct().collect()
    return [
        keyed.canonical(pa.array([row[i] for row in rows], key.arrow if key.type == "instant" else None), key)
        for i, key in enumerate(keys)
    ]


def fit_level(df: Any, job: Job, level: int) -> list[Part]:
    from pyspark.sql import functions as F

    # Columns go by position, since mapInArrow fails on a name with a dot.
    key_names, all_names = names(job.spec.keys), names(job.columns)
    picked = [
        (dataframes.key_column if name in key_names else dataframes.value_argument)(df, name)
        for name in all_names
    ]
    rows = df.select(picked).toDF(*(f"c{i}" for i in range(len(picked))))
    keys, limit = [F.col(f"c{i}") for i in range(level)], job.max_rows(level)
    with shipping.plain_errors():
        balanced, total = partitioning.balance(rows, keys)
        if not total:
            raise InputError(NO_ROWS)
        if level < len(key_names) and limit and total > THINNED_FROM * limit:
            balanced, _ = partitioning.balance(
                _thin(rows, len(key_names), level, THINNED_FROM * limit // 10, job), keys
            )
        # Sorting by a hash first puts groups in no meaningful order. On one integer the hash is one to one,
        # so it can stand alone, and Spark then sorts by radix.
        if level == 1 and pa.types.is_integer(dataframes.arrow_type(df, key_names[0])):
            order = [F.when(keys[0].isNotNull(), F.xxhash64(keys[0].cast("long")))]
        else:
            order = [F.xxhash64(*keys), *keys] if keys else []
        order += [_row_hash(rows)] if limit else []  # a sample is drawn by position
        work = partial(_fit, job, level, {name: dataframes.arrow_type(df, name) for name in all_names})
        return _run(
            balanced.sortWithinPartitions(*order) if order else balanced.coalesce(1),
            work,
            job,
            job.label(level),
        )


def _row_hash(rows: Any) -> Any:
    from pyspark.sql import functions as F

    # The flags tell (null, 1) from (1, null), since Spark's hash skips nulls.
    return F.expr(f"xxhash64({', '.join(f'{name}, isnull({name})' for name in rows.columns)})")


def _thin(rows: Any, key_count: int, level: int, wanted: int, job: Job) -> Any:
    """About ``wanted`` rows of each prefix, the same on every run, so that no task gets all the data."""
    from pyspark.sql import Window
    from pyspark.sql import functions as F

    keys = [F.col(f"c{i}") for i in range(key_count)]
    lot = F.xxhash64(
        F.lit(job.options.seed), *keys, F.row_number().over(Window.partitionBy(keys).orderBy(_row_hash(rows)))
    )
    prefix = F.xxhash64(F.lit(0), *keys[:level]).alias("prefix")
    drawn = rows.select("*", prefix, lot.alias("lot")).join(rows.groupBy(prefix).count(), "prefix")
    return drawn.where(F.pmod("lot", F.col("count")) < wanted).select(rows.columns)


def _fit(
    job: Job, level: int, kinds: dict[str, pa.DataType], batches: Iterator[pa.RecordBatch]
) -> Iterator[Shard | Part]:
    named = (dataframes.named(batch.columns, kinds) for batch in batches)
    return fit_stream(named, job, level, keep_order=False)


def carry(df: Any, job: Job, records: pa.Table) -> list[Part]:
    """Copy the entries of the base that ``records`` point to, on the executors."""
    assert job.base is not None
    spark, entries = df.sparkSession, records["entry"].to_numpy()
    wanted = np.flatnonzero(entries >= 0)
    wanted = wanted[np.argsort(entries[wanted])]
    tasks = max(1, min(len(job.base.pack.block_starts) - 1, partitioning.cores(spark)))
    shares = np.array_split(wanted, tasks)
    work = partial(_carry, job.base, [entries[share] for share in shares])
    with shipping.plain_errors():
        parts = _run(spark.range(tasks, numPartitions=tasks), work, job, "Carrying over")
    for part, share in zip(parts, shares, strict=True):
        part.records = [groups_table.replace(records.take(share), entry=np.arange(len(share)))]
    return [*parts, Part(records=[records.filter(entries < 0)])]


def _carry(
    base: pack_copies.Source, shares: list[np.ndarray], batches: Iterator[pa.RecordBatch]
) -> Iterator[Shard | Part]:
    for batch in batches:
        for task in batch["id"].to_pylist():
            yield from carrying.carry(base.open(), pa.table({"entry": shares[task]}))


def _run(df: Any, work: Work, job: Job, label: str) -> list[Part]:
    """Run ``work`` on each partition. Shards that executors cannot upload come here, one at a time."""
    from pyspark import StorageLevel
    from pyspark.sql import functions as F

    assert job.store is not None
    beacon = f"{SHARDS}/{uuid.uuid4().hex}.beacon"  # proves that an executor sees this very folder
    job.store.put(beacon, b"1")
    task = shipping.ship(partial(_deliver, work, job.store, beacon), job.user_code)
    messages = df.mapInArrow(task, _MESSAGES).persist(StorageLevel.DISK_ONLY)
    try:
        with task_progress(df.sparkSession, label, job.progress):
            notices = messages.select("shard", F.when(F.isnull("shard"), F.col("body"))).collect()
        parts = [pickle.loads(body) for shard, body in notices if shard is None]
        if mistake := next((part for part in parts if isinstance(part, InputError)), None):
            raise mistake
        if undelivered := [shard for shard, _ in notices if shard]:
            _relay(messages, undelivered, job.store)
        return parts
    finally:
        messages.unpersist()


def _relay(messages: Any, shards: list[str], store: Store) -> None:
    from pyspark.sql import functions as F

    number = F.array_position(F.split(F.lit(",".join(shards)), ","), F.col("shard")).cast("int") - 1
    arrived = 0
    for name, body in partitioning.to_partitions(
        messages.where(number >= 0), number, range(len(shards))
    ).toLocalIterator():
        store.put(name, body)
        arrived += 1
    if arrived < len(shards):
        raise TrainingError(
            "An executor was lost with models that it could not upload itself. Run the job again."
        )


def _deliver(
    work: Work, store: Store, beacon: str, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    def message(shard: str | None, body: bytes) -> pa.RecordBatch:
        return pa.record_batch(
            {"shard": pa.array([shard], pa.string()), "body": pa.array([body], pa.binary())}
        )

    reachable: bool | None = None
    try:
        for item in work(batches):
            if isinstance(item, Part):
                item.records = [groups_table.join(item.records).combine_chunks()] if item.records else []
                yield message(None, pickle.dumps(item))
                continue
            reachable = pack_copies.can_read(store, beacon) if reachable is None else reachable
            try:
                if reachable:
                    store.put(*item)
            except AccessError:
                reachable = False
            if not reachable:
                yield message(*item)
    except InputError as mistake:  # a retry would only repeat it
        yield message(None, pickle.dumps(mistake))
    for _ in batches:  # Spark ends a worker that leaves input unread, and the next task would start cold
        pass

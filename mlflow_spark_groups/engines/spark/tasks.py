"""Running work that writes files on each partition. What an executor cannot upload goes through the driver."""

from __future__ import annotations

import logging
import pickle
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from mlflow_spark_groups.engines.engine import GroupWork, Pass, TaskLink
from mlflow_spark_groups.engines.spark import crashes, pack_copies, partitioning, shipping
from mlflow_spark_groups.engines.spark.progress import Reporter, task_progress
from mlflow_spark_groups.errors import AccessError, InputError, TrainingError
from mlflow_spark_groups.internals import workers
from mlflow_spark_groups.pack.manifest import SHARDS
from mlflow_spark_groups.storage.store import Store

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

logger = logging.getLogger(__name__)


def run(passes: Sequence[Pass], store: Store) -> list[list[Any]]:
    """One Spark job for all passes. It starts with the last, which as a rule has the fewest and longest tasks."""
    from pyspark import StorageLevel
    from pyspark.errors import PySparkException

    job = uuid.uuid4().hex
    store.put(_marker(job), b"1")
    spark, rows = passes[0].rows.sparkSession, sum(each.size for each in passes)
    with task_progress(spark, passes[0].label, rows) as reporter, ExitStack() as cleanup:
        # A message is a file that was not uploaded or, with no name, a task's result.
        parts = [
            each.rows.mapInArrow(
                shipping.ship(partial(_run_task, each.work, number, store, job, reporter)),
                "name string, body binary",
            )
            for number, each in enumerate(passes)
        ]
        messages = reduce(lambda later, earlier: later.union(earlier), reversed(parts))
        try:
            cleanup.callback(messages.persist(StorageLevel.DISK_ONLY).unpersist)
            gather = _collect
        except PySparkException:  # Databricks serverless refuses to cache
            gather = _stream
        results = gather(messages, store)
    by_pass = [[result for own, result in results if own == number] for number in range(len(passes))]
    for mistake in (result for found in by_pass for result in found if isinstance(result, InputError)):
        raise mistake
    return by_pass


def _marker(job: str) -> str:
    """Reading this file proves that an executor sees the very folder that the driver does."""
    return f"{SHARDS}/{job}.marker"


def _collect(messages: DataFrame, store: Store) -> list[Any]:
    from pyspark.sql import functions as F

    notices = crashes.retried(
        lambda: messages.select("name", F.when(F.isnull("name"), F.col("body"))).collect()
    )
    results = [pickle.loads(body) for name, body in notices if name is None]
    if undelivered := [name for name, _ in notices if name]:
        _relay(messages, undelivered, store)
    return results


def _stream(messages: DataFrame, store: Store) -> list[Any]:
    """Without a cache the tasks run for each reading, so their files and results are read in one pass."""

    def read() -> list[Any]:
        results = []
        for name, body in messages.select("*").toLocalIterator(prefetchPartitions=True):
            if name:
                store.put(name, body)
            else:
                results.append(pickle.loads(body))
        return results

    return crashes.retried(read)


def _relay(messages: DataFrame, names: list[str], store: Store) -> None:
    from pyspark.sql import functions as F

    logger.info("Executors cannot write to %s, so the driver uploads %d files for them.", store, len(names))
    number = F.array_position(F.split(F.lit(",".join(names)), ","), F.col("name")).cast("int") - 1
    arrived = 0
    for name, body in partitioning.to_partitions(
        messages.where(number >= 0), number, range(len(names))
    ).toLocalIterator():
        store.put(name, body)
        arrived += 1
    if arrived < len(names):
        raise TrainingError(
            "An executor was lost with models that it could not upload itself. Run the job again."
        )


def _run_task(
    work: GroupWork[Any],
    number: int,
    store: Store,
    job: str,
    reporter: Reporter,
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    def message(name: str | None, body: bytes) -> pa.RecordBatch:
        return pa.record_batch({"name": pa.array([name], pa.string()), "body": pa.array([body], pa.binary())})

    reachable: bool | None = None
    waiting: dict[str, Path] = {}

    def put(name: str, data: bytes) -> None:
        nonlocal reachable
        reachable = pack_copies.can_read(store, _marker(job)) if reachable is None else reachable
        try:
            if reachable:
                return store.put(name, data)
        except AccessError:
            reachable = False
        waiting[name] = Path(scratch, str(len(waiting)))
        waiting[name].write_bytes(data)

    with TemporaryDirectory() as scratch:
        try:
            with crashes.watched(job) as follows_crash:
                on_progress = partial(reporter.send, workers.task_context().partitionId())
                result: object = work(batches, TaskLink(put, on_progress, follows_crash))
        except InputError as mistake:  # a retry would only repeat it
            result = mistake
        for name, path in waiting.items():
            yield message(name, path.read_bytes())
    yield message(None, pickle.dumps((number, result)))
    for _ in batches:  # Spark ends a worker that leaves input unread, and the next task would start cold
        pass

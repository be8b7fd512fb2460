"""Running work that writes files on each partition. What an executor cannot upload goes through the driver."""

from __future__ import annotations

import logging
import pickle
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import pyarrow as pa

from mlflow_spark_groups.engines.engine import Result
from mlflow_spark_groups.engines.spark import pack_copies, partitioning, shipping
from mlflow_spark_groups.engines.spark.progress import task_progress
from mlflow_spark_groups.errors import AccessError, InputError, TrainingError
from mlflow_spark_groups.pack.manifest import SHARDS
from mlflow_spark_groups.pack.shards import Put
from mlflow_spark_groups.storage.store import Store

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Work = Callable[[Iterator[pa.RecordBatch], Put], Result]
logger = logging.getLogger(__name__)


def run(df: DataFrame, work: Work[Result], store: Store, label: str | None) -> list[Result]:
    from pyspark import StorageLevel
    from pyspark.sql import functions as F

    marker = f"{SHARDS}/{uuid.uuid4().hex}.marker"  # reading it proves that an executor sees this very folder
    store.put(marker, b"1")
    task = shipping.ship(partial(_run_task, work, store, marker))
    # A message is a file that was not uploaded or, with no name, a task's result.
    messages = df.mapInArrow(task, "name string, body binary").persist(StorageLevel.DISK_ONLY)
    try:
        with task_progress(df.sparkSession, label):
            notices = messages.select("name", F.when(F.isnull("name"), F.col("body"))).collect()
        results = [pickle.loads(body) for name, body in notices if name is None]
        if mistake := next((result for result in results if isinstance(result, InputError)), None):
            raise mistake
        if undelivered := [name for name, _ in notices if name]:
            _relay(messages, undelivered, store)
        return results
    finally:
        messages.unpersist()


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
    work: Work[Result], store: Store, marker: str, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    def message(name: str | None, body: bytes) -> pa.RecordBatch:
        return pa.record_batch({"name": pa.array([name], pa.string()), "body": pa.array([body], pa.binary())})

    reachable: bool | None = None
    waiting: dict[str, Path] = {}

    def put(name: str, data: bytes) -> None:
        nonlocal reachable
        reachable = pack_copies.can_read(store, marker) if reachable is None else reachable
        try:
            if reachable:
                return store.put(name, data)
        except AccessError:
            reachable = False
        waiting[name] = Path(scratch, str(len(waiting)))
        waiting[name].write_bytes(data)

    with TemporaryDirectory() as scratch:
        try:
            result: object = work(batches, put)
        except InputError as mistake:  # a retry would only repeat it
            result = mistake
        for name, path in waiting.items():
            yield message(name, path.read_bytes())
    yield message(None, pickle.dumps(result))
    for _ in batches:  # Spark ends a worker that leaves input unread, and the next task would start cold
        pass

"""Getting a pack to the executors: they read its store if they can, and are sent a copy if not."""

from __future__ import annotations

import atexit
import logging
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from mlflow_spark_groups.engines.engine import Source
from mlflow_spark_groups.engines.spark import partitioning, shipping
from mlflow_spark_groups.errors import GroupsError
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.storage.store import Store

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# A folder that some executors see may be missing on those that join later, so a pack this small is sent anyway.
ALWAYS_SENT = 256 << 20
logger = logging.getLogger(__name__)
_sources: weakref.WeakKeyDictionary[Any, dict[str, Source]] = weakref.WeakKeyDictionary()


def for_executors(spark: SparkSession, pack: Pack) -> Source:
    known = _sources.setdefault(spark, {})
    if pack.identity not in known:
        known[pack.identity] = Source(pack, None if _reachable(spark, pack) else _send(spark, pack))
    return known[pack.identity]


def _reachable(spark: SparkSession, pack: Pack) -> bool:
    if pack.store.local_path is not None:
        if partitioning.is_local(spark):
            return True
        if sum(shard.size for shard in pack.manifest.shards) <= ALWAYS_SENT:
            return False
    tasks = partitioning.cores(spark)
    probe = shipping.ship(partial(_probe, pack.store, pack.manifest.files[0].name))
    with shipping.plain_errors():
        return all(
            row.id
            for row in spark.range(tasks, numPartitions=tasks).mapInArrow(probe, "id boolean").collect()
        )


def can_read(store: Store, name: str) -> bool:
    try:
        return len(store.read(name, 0, 1)) == 1
    except (GroupsError, ImportError):
        return False


def _probe(store: Store, name: str, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for _ in batches:
        yield pa.record_batch({"id": [can_read(store, name)]})


def _send(spark: SparkSession, pack: Pack) -> str:
    logger.info("Executors cannot read %s, so Spark sends them a copy.", pack.store)
    scratch, name = Path(tempfile.mkdtemp(prefix="pack-")), f"pack-{uuid.uuid4().hex}"
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)  # Spark serves the file from here
    for file in (*pack.manifest.files, *pack.manifest.shards):
        (scratch / name / file.name).parent.mkdir(parents=True, exist_ok=True)
        pack.store.download(file.name, scratch / name / file.name)
    archive = shutil.make_archive(str(scratch / name), "zip", scratch / name)
    shutil.rmtree(scratch / name)
    if context := partitioning.context(spark):
        context.addArchive(f"{archive}#{name}")
    else:
        spark.addArtifacts(f"{archive}#{name}", archive=True)
    return name

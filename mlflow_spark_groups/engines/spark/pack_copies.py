"""Getting a pack to the executors: they read its store if they can, and are sent a copy if not."""

from __future__ import annotations

import atexit
import logging
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from mlflow_spark_groups.engines.engine import Source
from mlflow_spark_groups.engines.spark import partitioning, shipping
from mlflow_spark_groups.errors import GroupsError, MissingFileError
from mlflow_spark_groups.internals import databricks
from mlflow_spark_groups.pack import cache
from mlflow_spark_groups.pack.edited import EditedPack
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.storage.store import Store

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# A folder that some executors see may be missing on those that join later, so a pack this small is sent anyway.
ALWAYS_SENT = 256 << 20
SURELY_CACHED = 64 << 20  # any worker that can import the libraries has room for this much
logger = logging.getLogger(__name__)
_sources: weakref.WeakKeyDictionary[Any, dict[str, Source]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class SentCopy(Source):
    """A pack that executors read from an archive, which Spark has unpacked into a folder named ``copy``."""

    copy: str

    def open(self) -> Pack:
        return Pack(Store(_unpacked(self.copy)), self.pack.manifest, self.pack.identity)


@dataclass(frozen=True)
class EditedSource(Source):
    """An edited pack travels with the task, and each stored pack behind it is reached or sent as it would be alone."""

    pack: EditedPack
    stored: list[Source]

    def open(self) -> Pack:
        return self.pack.reading(source.open() for source in self.stored)


def for_executors(spark: SparkSession, pack: Pack) -> Source:
    if isinstance(pack, EditedPack):
        return EditedSource(pack, [for_executors(spark, share.pack) for share in pack.shares])
    known = _sources.setdefault(spark, {})
    if pack.identity not in known:
        known[pack.identity] = Source(pack) if _reachable(spark, pack) else SentCopy(pack, _send(spark, pack))
    return known[pack.identity]


def fits_in_cache(spark: SparkSession, size: int) -> bool:
    """Whether a worker can keep this many bytes of models. Its memory may be unlike the driver's."""
    if size <= SURELY_CACHED or partitioning.is_local(spark):
        return size <= cache.memory_limit()
    with shipping.plain_errors():
        (row,) = spark.range(1, numPartitions=1).mapInArrow(shipping.ship(_cache_size), "id long").collect()
    return size <= row.id


def _cache_size(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for _ in batches:
        yield pa.record_batch({"id": [cache.memory_limit()]})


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
    context = partitioning.context(spark)
    archive = shutil.make_archive(str(scratch / name), "zip" if context else "gztar", scratch / name)
    shutil.rmtree(scratch / name)
    if context:
        context.addArchive(f"{archive}#{name}")
        return name
    # MLflow sends models to Databricks in this form: a tar.gz with no "#name", which unpacks under its file name.
    spark.addArtifacts(archive, archive=True)
    return Path(archive).name


def _unpacked(name: str) -> Path:
    """On an executor, the folder of an archive that the driver has sent."""
    folders = databricks.archive_folders()
    with suppress(ImportError, AssertionError, TypeError):  # a sandbox may lack SparkFiles, or not set it up
        from pyspark import SparkFiles

        folders.append(Path(SparkFiles.getRootDirectory()))
    folders.append(Path.cwd())
    for folder in folders:
        with suppress(PermissionError):
            if (folder / name).is_dir():
                return folder / name
    raise MissingFileError(
        f"Spark was given a copy of the pack, but has not unpacked {name} in any of "
        f"{', '.join(map(str, folders))}. Put the pack in a store that the executors can read."
    )

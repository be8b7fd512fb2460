"""Listing the groups of a level on the driver, for Spark ML to fit a few at a time across the cluster."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
from pyspark import inheritable_thread_target
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from mlflow_spark_groups.columns.group_batches import Chunk
from mlflow_spark_groups.columns.order import sortable
from mlflow_spark_groups.engines.engine import NO_ROWS, TaskLink
from mlflow_spark_groups.engines.progress import Progress
from mlflow_spark_groups.engines.spark import dataframes
from mlflow_spark_groups.engines.spark.shipping import plain_errors
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.frameworks.sparkml.fitting import TRUTH, WEIGHT, feature
from mlflow_spark_groups.storage.store import Store
from mlflow_spark_groups.training.isolation import InProcess
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.learners.sparkml import ClusterRows
from mlflow_spark_groups.training.selection import Selection, select
from mlflow_spark_groups.training.task import Level, Task
from mlflow_spark_groups.training.task_result import TaskResult

AT_ONCE = 4  # groups; Spark ML leaves the cluster idle between its many short jobs
MOST_GROUPS = 10_000


def fit_on_cluster(df: DataFrame, level: Level, store: Store) -> TaskResult:
    job, most = level.job, level.job.max_rows(level.depth)
    with ExitStack() as cleanup, plain_errors():
        bar = cleanup.enter_context(Progress(level.label, 1))
        fitter = InProcess(level.piece_fitter)  # which refuses an estimator that cannot be packed
        task = Task(level, TaskLink(store.put, bar.advance), fitter)
        rows = _used_columns(df, job, level.depth).persist()
        cleanup.callback(rows.unpersist)
        key_names = [f"__key{i}" for i in range(level.depth)]
        # A key goes back to Spark as Spark's own text for it, since Python's values do not all survive the trip.
        texts = [F.col(name).cast("string") for name in key_names]
        counted = rows.groupBy(*key_names).agg(F.count("*").alias("rows"), F.count(TRUTH).alias("labelled"))
        found = (
            counted.where("rows > 0")
            .select(F.array(*texts), "rows", "labelled", *key_names)
            .take(MOST_GROUPS + 1)
        )
        if not found:
            raise InputError(NO_ROWS)
        if len(found) > MOST_GROUPS:
            raise InputError(
                f"The data has more than {MOST_GROUPS:,} groups, and Spark ML takes seconds for each. "
                "Use a scikit-learn estimator."
            )
        identities, counts, labelled, *values = zip(*found, strict=True)
        keys = [
            dataframes.collected_key(column, key) for column, key in zip(values, job.spec.keys, strict=False)
        ]
        chunk = Chunk(
            keys, np.array(counts), np.array(labelled), np.minimum(labelled, most or labelled), None
        )
        bar.total = sum(counts)

        def fit(group: int) -> Selection:
            members = rows.where(F.col(TRUTH).isNotNull())
            for text, value in zip(texts, identities[group], strict=True):
                members = members.where(text.eqNullSafe(value))
            with ExitStack() as caches:
                given = ClusterRows(job, members.drop(*key_names), chunk.labelled[[group]], caches)
                return select(level.learners(), given.sample(most), job, level.is_fallback)

        pool = ThreadPoolExecutor(AT_ONCE)
        cleanup.callback(pool.shutdown, cancel_futures=True)
        due = task.due_groups(chunk, np.full(len(found), -1))  # no fingerprint is kept, so none matches
        for group, selection in zip(due, pool.map(inheritable_thread_target(fit), due), strict=True):
            task.store(chunk, np.array([group]), selection, None)
        return task.finish()


def _used_columns(df: DataFrame, job: Job, depth: int) -> DataFrame:
    spec = job.spec
    columns = {feature(i): dataframes.value_column(df, column.name) for i, column in enumerate(spec.features)}
    columns[TRUTH] = dataframes.key_column(df, spec.targets[0])  # which makes NaN null
    columns |= {WEIGHT: dataframes.column(job.weight).cast("double")} if job.weight else {}
    columns |= {f"__order{i}": dataframes.column(column.name) for i, column in enumerate(spec.order_by)}
    columns |= {f"__key{i}": dataframes.collectable_key(df, key) for i, key in enumerate(spec.keys[:depth])}
    if spec.order_by and spec.order_by[0].type == "string":  # this raises if the text would sort wrongly
        texts = df.select(columns["__order0"]).distinct().take(MOST_GROUPS)
        sortable(pa.array([text for (text,) in texts], pa.string()), spec.order_by[0].name, is_first=True)
    return df.select([column.alias(name) for name, column in columns.items()])

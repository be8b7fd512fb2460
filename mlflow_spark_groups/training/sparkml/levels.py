"""The groups of one level, each fitted by the whole cluster, as shards and records."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import inheritable_thread_target
from pyspark.sql import functions as F
from tqdm.auto import tqdm

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.chunks import Chunk
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.columns.order import sortable
from mlflow_spark_groups.engines.spark import dataframes, shipping
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.frameworks.sparkml.fitting import TRUTH, WEIGHT, feature
from mlflow_spark_groups.pack import groups_table
from mlflow_spark_groups.pack.builder import Part, Shard, ShardWriter
from mlflow_spark_groups.scoring.predictor import PREDICTION
from mlflow_spark_groups.training import retraining
from mlflow_spark_groups.training.job import NO_ROWS, Job
from mlflow_spark_groups.training.learners.estimator import describe_error
from mlflow_spark_groups.training.sparkml.group import Group, Rows, recipes_of

AT_ONCE = 4  # groups; Spark ML leaves the cluster idle between its many short jobs
MOST_GROUPS = 10_000


def select(df: Any, job: Job, level: int) -> Any:
    columns = {feature(i): dataframes.value_column(df, own.name) for i, own in enumerate(job.spec.features)}
    columns[TRUTH] = dataframes.key_column(df, job.spec.targets[0])  # which makes NaN null
    columns |= {WEIGHT: dataframes.column(job.weight).cast("double")} if job.weight else {}
    columns |= {f"__order{i}": dataframes.column(name) for i, name in enumerate(job.order_by)}
    if job.order_by and job.spec.order_by[0].type == "string":  # raises if the text would sort wrongly
        texts = df.select(columns["__order0"]).distinct().take(MOST_GROUPS)
        sortable(pa.array([text for (text,) in texts], pa.string()), job.order_by[0], is_first=True)
    for i, key in enumerate(job.spec.keys[:level]):
        value = dataframes.key_column(df, key.name)
        columns[f"__key{i}"] = F.unix_micros(value) if key.type == "instant" else value
    return df.select([column.alias(name) for name, column in columns.items()])


def fit_groups(rows: Any, job: Job, level: int) -> Iterator[Shard | Part]:
    key_names = [f"__key{i}" for i in range(level)]
    # A key goes back to Spark as Spark's own text for it, since Python's values do not all survive the trip.
    texts = [F.col(name).cast("string") for name in key_names]
    counted = rows.groupBy(key_names).agg(F.count("*").alias("rows"), F.count(TRUTH).alias("labelled"))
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
        keyed.canonical(pa.array(own, key.arrow if key.type == "instant" else None), key)
        for own, key in zip(values, job.spec.keys, strict=False)
    ]
    chunk = Chunk(
        keys=keys, rows=np.array(counts), labelled=np.array(labelled), sizes=np.array(labelled), table=None
    )
    # No fingerprint is kept, so none matches.
    origins = retraining.origins(job, chunk, np.full(len(found), -1))
    recipes, part = recipes_of(job), Part(method="predict")
    writer = ShardWriter(part, job.spec.scoring_only)

    def fit(group: int) -> tuple[entries.Entry | None, dict[str, Any]]:
        if origins[group] != retraining.FITTED:
            return None, {"status": "ok"}
        if not labelled[group]:
            return None, {
                "status": "failed",
                "error": f"No row has a value for the target {job.spec.targets[0]}.",
            }
        own = rows.where(F.col(TRUTH).isNotNull())
        for text, value in zip(texts, identities[group], strict=True):
            own = own.where(text.eqNullSafe(value))
        try:
            with ExitStack() as caches, shipping.plain_errors():
                return Group(job, level, recipes, caches).fit(Rows(own.drop(*key_names), labelled[group]))
        except Exception as error:
            return None, {"status": "failed", "error": describe_error(error)}

    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        results = pool.map(inheritable_thread_target(fit), range(len(found)))
        shown = tqdm(results, job.label(level), len(found), unit="group", disable=not job.progress)
        for group, (entry, facts) in enumerate(shown):
            facts |= {"rows": counts[group], "unlabelled_rows": counts[group] - labelled[group]}
            facts |= {"origin": origins[group], "entry": writer.count if entry else -1}
            part.records.append(
                groups_table.records(job.spec.keys, [key[group : group + 1] for key in keys], 1, **facts)
            )
            if entry:
                part.classes.update(entry.classes)
                part.outputs = [] if entry.classes else [Column(PREDICTION, "double")]
                yield from writer.add(entries.to_table([entry]))
    finally:
        pool.shutdown(cancel_futures=True)
    yield from writer.close()
    yield part

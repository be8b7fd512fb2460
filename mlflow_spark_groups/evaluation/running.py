"""Running a trial on a pandas or a Spark DataFrame. On Spark, only tallies reach the driver."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.columns.names import locate
from mlflow_spark_groups.engines.engine import NO_ROWS, Source
from mlflow_spark_groups.engines.spark import dataframes, pack_copies, partitioning, summaries
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.evaluation.tally import Tally, merge
from mlflow_spark_groups.evaluation.trial import Trial
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring import transform

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

TASKS_PER_CORE = 4
# Without a shuffle, each task may send the driver a tally of every key. Beyond this many in all, rows are
# shuffled, so that each key is sent once.
MOST_PARTIAL_SUMS = 2_000_000


def run(trial: Trial, packs: Sequence[Pack], df: Any) -> Tally:
    """The tally of all rows, in the order of the keys."""
    for pack in packs:
        trial.check_pack(pack.spec)
    if dataframes.is_spark(df):
        tally = _on_spark(trial, packs, df)
    else:
        locate(trial.columns, list(df.columns))
        tally = trial.tally(packs, df) if len(df) else None
    if tally is None:
        raise InputError(NO_ROWS)
    return tally.in_order()


def _on_spark(trial: Trial, packs: Sequence[Pack], df: DataFrame) -> Tally | None:
    if df.isStreaming:
        raise InputError("The data is a stream, which has no end. Measure each batch inside foreachBatch.")
    locate(trial.columns, df.columns, dataframes.ignores_case(df))
    packs = [transform.for_spark(pack, df) for pack in packs]
    for pack in packs:
        trial.check_types(pack.spec, {name: dataframes.arrow_type(df, name) for name in trial.columns})
    sources = [replace(pack_copies.for_executors(df.sparkSession, pack), pack=pack) for pack in packs]
    leader = _leader(sources, len(trial.keys))
    tasks = TASKS_PER_CORE * partitioning.cores(df.sparkSession)
    whole = bool(trial.of_whole_groups) or any(map(transform.needs_whole_groups, packs))
    whole |= leader.pack.manifest.group_rows * tasks > MOST_PARTIAL_SUMS
    arranged = transform.arrange(leader, df, whole)
    inputs = [name for pack in packs for name in names(pack.spec.inputs)] + trial.columns
    task = partial(_tally_partition, trial, sources, leader.pack if whole else None)
    rows = df.coalesce(tasks) if arranged is df else arranged
    return merge(filter(None, summaries.collect(rows, task, inputs)))


def _leader(sources: Sequence[Source], key_count: int) -> Source:
    """The pack that rows are arranged for. Its groups must hold whole groups of the other, if that needs them."""

    def rank(source: Source) -> tuple[int, bool, int]:
        pack, counts = source.pack, source.pack.manifest.counts
        precedence = 1 if len(pack.spec.keys) == key_count else 2 if transform.needs_whole_groups(pack) else 0
        return (
            precedence,
            counts["entries"] - counts["compiled"] > transform.FEW_MODELS,
            counts["unpacked_bytes"],
        )

    return max(sources, key=rank)


def _tally_partition(
    trial: Trial, sources: Sequence[Source], cut_for: Pack | None, batches: Iterator[pa.Table]
) -> Tally | None:
    packs = [source.open() for source in sources]
    tables = transform.in_whole_groups(cut_for, batches) if cut_for else batches
    return merge(trial.tally(packs, table) for table in tables if len(table))

"""The driver's side of a job: the groups and each level of fallbacks, then what stays of the base."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.engines.engine import Engine, Grouping, Pass
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack import groups_table
from mlflow_spark_groups.pack.builder import PackBuilder
from mlflow_spark_groups.pack.groups_table import METRIC
from mlflow_spark_groups.pack.index import KeyIndex, keys_of
from mlflow_spark_groups.pack.manifest import Spec
from mlflow_spark_groups.pack.traits import Dependence
from mlflow_spark_groups.storage.store import Store
from mlflow_spark_groups.training import calibration, parents, summary
from mlflow_spark_groups.training.checkpoint import Checkpoint
from mlflow_spark_groups.training.encoder import Withdrawn
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.retraining import Base
from mlflow_spark_groups.training.task import Level
from mlflow_spark_groups.training.task_result import TaskResult

logger = logging.getLogger(__name__)


def fit_levels(
    engine: Engine,
    job: Job,
    base: Base | None,
    store: Store,
    checkpoint: Checkpoint | None,
    withdrawn: Withdrawn = frozenset(),
) -> tuple[PackBuilder, Spec, dict[str, float]]:
    """Store all the pack's shards. Gives the builder, the spec to commit it with, and any `coverage` measured."""
    key_count, has_fallbacks = len(job.spec.keys), job.fallback or bool(base and base.has_fallbacks)
    withdrawn |= checkpoint.withdrawn if checkpoint else frozenset()
    builder, results = PackBuilder(store.put, job.spec.scoring_only).close(), list[TaskResult]()
    depths, together = list(range(key_count, -1, -1)) if has_fallbacks else [key_count], list[int]()
    for depth in depths:
        if (
            has_fallbacks
            and job.spec.order_by
            and (job.spec.whole_groups or builder.traits.dependence == Dependence.ORDER)
        ):
            raise InputError(
                "The models read their rows as one series, and a fallback would be fitted on many groups' series "
                "mixed together. Leave out fallback."
            )
        if depth not in together:
            # The groups decide which of a base's fallbacks stay, so there the fallbacks wait for them.
            together = [depth] if base and depth == key_count else depths[key_count - depth :]
            levels = [
                Level(
                    job,
                    d,
                    withdrawn,
                    base,
                    checkpoint.level(engine, d, withdrawn, store) if checkpoint else None,
                )
                for d in together
            ]
            running = _run(engine, levels, store)
        for result in next(running):
            if result.failed_check:
                candidate, shortcut, reason = result.failed_check
                logger.warning(
                    "Starting again without the %s of %s: %s", shortcut, candidate or "the estimator", reason
                )
                if checkpoint:
                    checkpoint.withdraw((candidate, shortcut))
                return fit_levels(engine, job, base, store, checkpoint, withdrawn | {(candidate, shortcut)})
            builder.join(result.builder)
            results.append(result)
        builder.read_records(store)
        records = groups_table.join(
            [*builder.records, *(table for result in results for table in result.skipped)]
        )
        if depth == key_count:
            base = base and base.after_groups(records)
            summary.judge(
                job, records, any(result.gave_up for result in results), bool(base and not base.difference)
            )
    if builder.traits.dependence == Dependence.ORDER and not (
        job.spec.order_by or job.spec.whole_groups or job.keeps_order
    ):
        raise InputError(
            "The models' predictions depend on the order of their rows, and a Spark DataFrame has none. Pass order_by."
        )

    records = _with_fallback_totals(records, key_count) if has_fallbacks else records
    spec = job.spec
    if job.options.holds_out and spec.targets:
        is_classifier = bool(builder.traits.classes) or METRIC + "accuracy" in records.column_names
        spec = replace(spec, select=job.metrics.select_for(is_classifier))
    held = [table for result in results for table in result.held]
    trials = [result.trials for result in results if result.trials]
    measured = parents.measure(engine, Level(job, key_count, withdrawn), trials, store, spec.select)
    builder.records = [records := parents.add_metrics(records, measured, key_count)]
    from_base = base.carry(engine, builder, store, job.progress) if base else records[:0]
    earlier = base.source.pack.spec if base and len(from_base) else None
    spec, figures = calibration.calibrate(builder, job, spec, held, measured, earlier)
    summary.warn_once(job, records, from_base, len(base.frozen) if base else 0, results, spec.select)
    if not (
        spec.has_predict or spec.whole_groups or spec.freq or builder.traits.dependence == Dependence.ORDER
    ):
        # Scoring does not ask for an order that made no difference, but uses it if it could.
        spec = replace(spec, order_by=[], optional_order=spec.order_by if builder.traits.dependence else [])
    return builder, spec, figures


def _run(engine: Engine, levels: list[Level], store: Store) -> Iterator[list[TaskResult]]:
    if (job := levels[0].job).fits_on_jvm:
        from mlflow_spark_groups.training.sparkml_groups import fit_on_cluster

        yield from ([fit_on_cluster(engine.df, level, store)] for level in levels)
        return
    passes = [_pass(engine, level) for level in levels]
    for level, results in zip(levels, engine.run(passes, store), strict=True):
        if level.saved and (ids := [ids for result in results for ids in result.resumed]):
            results += level.saved.restore(engine, np.concatenate(ids), job, store)
        yield results


def _pass(engine: Engine, level: Level) -> Pass:
    job, spec = level.job, level.job.spec
    marker = parents.marker(job) if level.is_fallback and job.has_parents else None
    grouping = Grouping(spec.keys, level.depth, job.max_rows(level.depth), job.options.seed, marker)
    if job.forecasting and level.is_fallback:
        engine = engine.means(
            spec.keys[: level.depth], spec.order_by[0].name, spec.targets[0], names(spec.features)
        )
    return engine.by_group(level.fit, grouping, level.label)


def _with_fallback_totals(records: pa.Table, key_count: int) -> pa.Table:
    """A fallback's task may have seen only a sample of its rows, so count them from its groups."""
    members = records.filter(records["level"].to_numpy() == key_count)
    owners = np.ravel(KeyIndex(records, key_count).match(keys_of(members, key_count), len(members)))
    totals = {}
    for name in ("rows", "unlabelled_rows"):
        counts = np.tile(members[name].fill_null(0), key_count + 1)
        totals[name] = np.bincount(owners + 1, counts, len(records) + 1)[1:].astype(np.int64)
    return groups_table.replace(records, **totals)

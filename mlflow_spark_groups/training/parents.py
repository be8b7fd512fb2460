"""Measuring the fallbacks on their groups' held-out rows, which they have not seen.

A fallback is split as its groups are: `marker` gives each row its own group's fold. Its model of each fold goes into a
pack of trials, and one more pass over the groups scores their held-out rows from that.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.columns.group_batches import Chunk
from mlflow_spark_groups.engines.engine import Engine, Grouping, Marker, Source, TaskLink
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.evaluation.metrics import Predictions
from mlflow_spark_groups.evaluation.standing import GLOBAL, PARENT
from mlflow_spark_groups.pack import groups_table
from mlflow_spark_groups.pack.builder import PackBuilder
from mlflow_spark_groups.pack.groups_table import METRIC
from mlflow_spark_groups.pack.index import KeyIndex, key_names, keys_of
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.traits import PROBA
from mlflow_spark_groups.scoring.predictor import point_outputs
from mlflow_spark_groups.scoring.routing import score_by
from mlflow_spark_groups.storage.store import Store
from mlflow_spark_groups.training import held_out
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.retraining import FITTED
from mlflow_spark_groups.training.rows import FOLD, Rows
from mlflow_spark_groups.training.task import Level
from mlflow_spark_groups.training.task_result import TRIAL_FOLDER


def marker(job: Job) -> Marker:
    level = Level(job, len(job.spec.keys), frozenset())
    return Marker(partial(_mark, level), FOLD, job.options.max_rows)


def _mark(level: Level, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for chunk in level.chunks(batches):
        rows = level.rows_of(chunk)[0]
        yield from rows.table.append_column(FOLD, pa.array(rows.fold_of_rows)).to_batches()


def measure(
    engine: Engine, level: Level, trials: Sequence[PackBuilder], store: Store, select: str
) -> pa.Table | None:
    """A row for each group: its keys, its fingerprint, its parents' metrics, and each level's kept predictions."""
    if not trials:
        return None
    job, scratch = level.job, Store(f"{store.uri.rstrip('/')}/{TRIAL_FOLDER}")
    builder = PackBuilder(scratch.put, job.spec.scoring_only).close()
    try:
        for part in trials:
            builder.join(part)
        pack = builder.commit(scratch, job.spec, job.calling.functions, {})[0]
        if not (point := _point(pack)):
            return None
        work = partial(_measure_groups, level, engine.share(pack), point, select)
        grouping = Grouping(job.spec.keys, level.depth, job.options.max_rows, job.options.seed)
        label = "Measuring fallbacks" if job.progress else None
        (results,) = engine.run([engine.by_group(work, grouping, label)], store)
    finally:
        scratch.discard()
    tables = [table for result in results for table in result]
    return groups_table.join(tables) if tables else None


def _point(pack: Pack) -> list[int]:
    """The outputs that predict the targets. There are none if a model gave a frame, whose names are not kept."""
    outputs, targets = names(pack.spec.outputs), pack.spec.targets
    chosen = list(map(outputs.index, point_outputs(outputs, targets) or outputs))
    return chosen if sum(pack.spec.outputs[i].width or 1 for i in chosen) == len(targets) else []


def add_metrics(records: pa.Table, measured: pa.Table | None, key_count: int) -> pa.Table:
    if measured is None:
        return records
    found = KeyIndex(records, key_count).match(keys_of(measured, key_count), len(measured))[-1]
    known = records.select(["fingerprint", "origin", "status"]).take(pa.array(found, mask=found < 0))
    is_fitted = np.asarray(known["origin"]) == FITTED
    if (found < 0).any() or not known["fingerprint"].filter(is_fitted).equals(
        measured["fingerprint"].filter(is_fitted)
    ):
        raise InputError(
            "The data gave other rows when it was read again, so the fallbacks may have seen held-out rows. "
            "Write it to a table first, or make its filters and samples repeatable."
        )
    is_measured = is_fitted & (np.asarray(known["status"]) != "failed")
    columns = {
        name: np.full(len(records), np.nan) for name in measured.column_names if name.startswith(METRIC)
    }
    for name, values in columns.items():
        values[found[is_measured]] = measured[name].to_numpy()[is_measured]
    return groups_table.replace(records, **columns)


def _measure_groups(
    level: Level,
    source: Source,
    point: list[int],
    select: str,
    batches: Iterable[pa.RecordBatch],
    link: TaskLink,
) -> list[pa.Table]:
    pack, tables = source.open(), []
    for chunk in level.chunks(batches):
        rows, fingerprints = level.rows_of(chunk)
        if len(due := np.flatnonzero(chunk.sizes)):
            columns = dict(zip(key_names(level.depth), (key.take(due) for key in chunk.keys), strict=True))
            columns["fingerprint"] = fingerprints[due]
            tables.append(
                pa.table(columns | _against_parents(pack, point, select, rows.select(due), chunk, due))
            )
        link.on_progress(len(chunk.rows), int(chunk.rows.sum()))
    return tables


def _against_parents(
    pack: Pack, point: list[int], select: str, rows: Rows, chunk: Chunk, due: np.ndarray
) -> dict[str, Any]:
    job, columns, (index, entry_of_row) = rows.job, dict[str, Any](), pack.index()
    # In the order of `held_out.join`: by group, then by fold.
    owners = np.repeat(np.arange(len(rows)), rows.sizes)
    order = np.lexsort((rows.fold_of_rows, owners))
    order = order[rows.fold_of_rows[order] >= 0]
    owners, folds = owners[order], rows.fold_of_rows[order]
    held = Rows(job, rows.table.take(order), np.bincount(owners, minlength=len(rows)))
    for depth, found in enumerate(index.match([key.take(due) for key in chunk.keys], len(due))[:-1]):
        firsts = entry_of_row[found][owners]
        predictions = _predict(pack, point, held, np.where(firsts < 0, -1, firsts + folds))
        is_answered = ~np.isin(np.arange(len(rows)), list(predictions.errors))
        for name, values in job.metrics.measure(predictions, job.binary).items():
            nearer = np.where(is_answered, values, columns.get(METRIC + PARENT + name, np.nan))
            columns[METRIC + PARENT + name] = nearer
            if depth == 0 and name == select:
                columns[METRIC + GLOBAL + name] = nearer
        if job.kept_rows:
            columns[f"level{depth}"] = (held_out.values if depth else held_out.sample)(predictions, job)
    return columns


def _predict(pack: Pack, point: list[int], held: Rows, entries: np.ndarray) -> Predictions:
    """Unanswered rows have NaN, and their groups have an error."""
    job, spec, truth = held.job, pack.spec, held.truth
    scores = score_by(pack, held.table, entries, "predict" if spec.classes else spec.method)
    classify = bool(spec.classes or job.metrics.classifies) or spec.outputs[point[0]].type in (
        "string",
        "bool",
    )
    predicted, is_lost = (
        np.column_stack([scores.values[i] for i in point]).reshape(truth.shape),
        scores.levels < 0,
    )
    predicted = predicted.astype(object if classify else float)
    predicted[is_lost] = truth[is_lost] if classify else np.nan
    errors = dict.fromkeys(
        (held.starts.searchsorted(np.flatnonzero(is_lost), "right") - 1).tolist(), "unanswered"
    )
    found = Predictions(truth, predicted, classify, held.sizes, held.weights, errors)
    if not (spec.classes and job.classes):
        return found
    probabilities = np.zeros((len(truth), len(job.classes)))
    probabilities[:, list(map(job.classes.index, spec.classes))] = score_by(
        pack, held.table, entries, PROBA
    ).values[0]
    probabilities[is_lost] = np.nan
    return found._replace(probabilities=probabilities, classes=job.classes)

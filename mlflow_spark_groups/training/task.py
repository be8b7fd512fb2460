"""The one training function: a stream of rows sorted by key in, shards and records out."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.columns.chunks import Chunk, Slicer
from mlflow_spark_groups.errors import UnusableModelError
from mlflow_spark_groups.evaluation import metrics
from mlflow_spark_groups.pack import cache, groups_table
from mlflow_spark_groups.pack.builder import Part, Shard, ShardWriter
from mlflow_spark_groups.pack.manifest import WIDENED
from mlflow_spark_groups.training import learners as fast
from mlflow_spark_groups.training import retraining
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.learners.estimator import Fitted, Fitter, candidate_errors, labels_in
from mlflow_spark_groups.training.rows import Rows

PIECE_BYTES = 16 << 20  # of models held between two writes
Scores = dict[str, np.ndarray]


def fit_stream(
    batches: Iterable[pa.RecordBatch],
    job: Job,
    level: int,
    keep_order: bool,
    on_progress: Callable[[int], Any] = int,
) -> Iterator[Shard | Part]:
    """Fit a model for each value of the first ``level`` keys. Groups must come in no meaningful order."""
    task = _Task(job, level)
    slicer = Slicer(
        job.spec.keys[:level], job.spec.targets, job.max_rows(level), task.max_bytes, job.options.seed
    )
    for chunk in slicer.chunks(batches):
        yield from task.fit_chunk(chunk, keep_order, on_progress)
        if task.is_over:
            break
    yield from task.writer.close()
    yield task.part


class _Task:
    def __init__(self, job: Job, level: int) -> None:
        self.job, self.level, self.part = job, level, Part()
        self.writer = ShardWriter(self.part, job.spec.scoring_only)
        self.max_bytes = cache.megabytes("GROUP", 1024)
        self.fitters = [fast.fitter(estimator, job, self.part) for estimator in job.candidates.values()]
        self.is_fallback = level < len(job.spec.keys)
        self.piece_size, self.seen, self.failed = 1, 0, 0
        # Were at most `max_failed` of the groups to fail, this many would never all do so by chance.
        self.patience = (
            max(30, math.log(1e-12) / math.log(job.max_failed or 1e-12)) if job.max_failed < 1 else math.inf
        )

    @property
    def is_over(self) -> bool:
        """After a failed check the job starts again, so what this task would go on to fit is of no use."""
        return self.part.abandoned or bool(self.part.withdrawn)

    def fit_chunk(self, chunk: Chunk, keep_order: bool, on_progress: Callable[[int], Any]) -> Iterator[Shard]:
        rows, hashes = Rows(self.job, chunk.table, chunk.sizes).in_order(self.level, keep_order)
        fingerprints = (hashes + chunk.rows.astype(np.uint64) ^ np.uint64(self.job.digest)).view(np.int64)
        origins = retraining.origins(self.job, chunk, fingerprints)

        def record(members: np.ndarray, **values: Any) -> None:
            facts = {
                "rows": chunk.rows[members],
                "unlabelled_rows": (chunk.rows - chunk.labelled)[members],
                "sampled": ((chunk.sizes > 0) & (chunk.sizes < chunk.labelled))[members],
                "origin": origins[members],
                "entry": -1,
            }
            prefix = [column.take(members) for column in chunk.keys]
            self.part.records.append(
                groups_table.records(self.job.spec.keys, prefix, len(members), **facts | values)
            )
            self.seen += len(members)
            on_progress(int(chunk.rows[members].sum()))

        is_due = origins == retraining.FITTED
        if not is_due.all():
            record(np.flatnonzero(~is_due), status="ok")
        if (empty := np.flatnonzero(is_due & (chunk.sizes == 0))).size:
            record(empty, status="failed", error=[self._why_empty(count) for count in chunk.labelled[empty]])
            self.seen -= len(empty)  # they are not a random draw: they come ahead of their chunk
        due = np.flatnonzero(is_due & (chunk.sizes > 0))
        while len(due) and not self.is_over:
            members, due = due[: self.piece_size], due[self.piece_size :]
            with warnings.catch_warnings(record=True) as caught:
                fitted, values = self._fit_piece(rows.select(members))
            for warning in caught:
                self.part.warnings.setdefault(
                    warning.category.__name__, " ".join(str(warning.message).split())
                )
            is_ok = values["status"] == "ok"
            widened = {group: json.dumps(columns) for group, columns in fitted.widened.items() if columns}
            kept = fitted.table.append_column(
                WIDENED, pa.array(_column(widened, len(members)) or pa.nulls(len(members)), pa.string())
            )
            kept = kept if is_ok.all() else kept.filter(is_ok)
            entry = np.where(is_ok, self.writer.count + np.cumsum(is_ok) - 1, -1)
            record(members, entry=entry, fingerprint=fingerprints[members], **values)
            self.part.classes |= labels_in(kept)
            yield from self.writer.add(kept)
            self.failed += len(fitted.errors)
            self.part.abandoned = self.failed == self.seen >= self.patience and not self.is_fallback
            growth = 2 if self.failed == self.seen else 8
            self.piece_size = max(
                1, min(growth * self.piece_size, PIECE_BYTES * len(members) // fitted.table.nbytes)
            )

    def _why_empty(self, labelled: int) -> str:
        if not labelled:
            return f"No row has a value for the target {', '.join(self.job.spec.targets)}."
        return (
            f"The group is too large: its rows take more than {self.max_bytes >> 20} MB. Pass max_rows to fit on a "
            "sample, use a Spark ML estimator, or raise MLFLOW_SPARK_GROUPS_GROUP_MB."
        )

    def _fit_piece(self, rows: Rows) -> tuple[Fitted, dict[str, Any]]:
        job, count, options = self.job, len(rows), self.job.options
        training, judged = rows.split() if options.test_size else (rows, rows)
        wants_scores = job.spec.targets and (
            options.test_size or (options.train_metrics and not job.spec.has_predict)
        )
        attempts = [fitter.fit_for(training, judged if wants_scores else None) for fitter in self.fitters]
        all_scores = [
            _measure(fitter, attempt, judged)
            if wants_scores and (options.test_size or fitter.predicts_its_past)
            else {}
            for fitter, attempt in zip(self.fitters, attempts, strict=True)
        ]
        choice, scores = _choose(attempts, all_scores, count)
        pieces = [
            (attempt, np.where(choice == i, np.arange(count), -1)) for i, attempt in enumerate(attempts)
        ]
        fitted = Fitted.gather(pieces, count) if len(attempts) > 1 else attempts[0]

        status, errors = np.full(count, "ok", object), np.full(count, None, object)
        for group in {group for attempt in attempts for group in attempt.errors} if len(attempts) > 1 else ():
            pairs = zip(job.candidates, attempts, strict=True)
            errors[group] = candidate_errors(
                {name: a.errors[group] for name, a in pairs if group in a.errors}
            )
        if job.gate and not self.is_fallback:
            for group in np.flatnonzero(~np.broadcast_to(job.gate.passes(scores), count)).tolist():
                status[group] = "rejected"
                errors[group] = job.gate.reason(scores, group)
        status[list(fitted.errors)] = "failed"
        fit_rows = training.sizes
        if options.refit and options.test_size:
            again = (status == "ok") & (judged.sizes > 0)
            subsets = [
                (fitter, np.flatnonzero(again & (choice == i))) for i, fitter in enumerate(self.fitters)
            ]
            refits = [
                (fitter.fit_for(rows.select(members), None), members)
                for fitter, members in subsets
                if len(members)
            ]
            fitted = Fitted.gather([(fitted, np.arange(count)), *refits], count)
            fit_rows = np.where(again, rows.sizes, fit_rows)
        failed = list(fitted.errors)
        status[failed], errors[failed] = "failed", list(fitted.errors.values())

        prefix = options.metric_prefix
        return fitted, {
            "status": status,
            "error": errors,
            "fit_rows": fit_rows,
            "candidate": np.array(list(job.candidates), object)[choice],
            "params": _column(fitted.params, count),
            "not_compiled": _column(fitted.not_compiled, count),
            **{
                prefix + name: np.where(status == "failed", np.nan, values) for name, values in scores.items()
            },
        }


def _measure(fitter: Fitter, fitted: Fitted, rows: Rows) -> Scores:
    if rows.truth.ndim > 1 if fitter.classifies else rows.truth.dtype.kind not in "fiub":
        if fitter.job.options.test_size and len(fitted.errors) < len(rows):
            raise UnusableModelError(
                f"The models' predictions cannot be measured against {', '.join(fitter.job.spec.targets)}: metrics "
                "need numeric targets, or one target of labels that the models predict. Leave out test_size."
            )
        return {}
    predicted = fitter.predict(fitted, rows)
    return metrics.measure(
        rows.truth, predicted, bool(fitter.classifies), rows.sizes, rows.weights, fitter.job.binary
    )


def _choose(attempts: list[Fitted], all_scores: list[Scores], count: int) -> tuple[np.ndarray, Scores]:
    """Per group, the best candidate. The first wins ties."""
    if len(attempts) == 1:
        return np.zeros(count, np.intp), all_scores[0]
    merit, missing = np.empty((len(attempts), count)), np.full(count, np.nan)
    for own, attempt, scores in zip(merit, attempts, all_scores, strict=True):
        own[:] = metrics.merit(scores)
        own[list(attempt.errors)] = -np.inf
    choice = merit.argmax(axis=0)
    names = dict.fromkeys(name for scores in all_scores for name in scores)
    return choice, {
        name: np.array([s.get(name, missing) for s in all_scores])[choice, np.arange(count)] for name in names
    }


def _column(notes: dict[int, str], count: int) -> list[str | None] | None:
    return [notes.get(group) for group in range(count)] if notes else None

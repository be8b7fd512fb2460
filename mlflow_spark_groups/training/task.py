"""One task of a training job: rows sorted by key in, shards and records out."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.columns.group_batches import Chunk, Slicer
from mlflow_spark_groups.pack import cache, groups_table
from mlflow_spark_groups.pack.builder import PackBuilder
from mlflow_spark_groups.pack.shards import Put
from mlflow_spark_groups.training import learners, retraining
from mlflow_spark_groups.training.encoder import COMPILED_FORM, FAST_FIT, Encoder, FailedCheck
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.learners.protocol import NOTES, Learner
from mlflow_spark_groups.training.rows import Rows
from mlflow_spark_groups.training.selection import Selection, select

PIECE_BYTES = 16 << 20  # of models held between two writes
Withdrawn = frozenset[tuple[str | None, str]]  # a candidate, and the shortcut that failed its check


@dataclass(frozen=True)
class Level:
    """The work of fitting a model for each value of the first ``depth`` keys."""

    job: Job
    depth: int
    base: retraining.Base | None
    withdrawn: Withdrawn

    def learners(self) -> dict[str | None, Learner]:
        job, made = self.job, {}
        for name, candidate in job.candidates.items():
            encoder = Encoder(
                job.spec, job.calling, (name, COMPILED_FORM) not in self.withdrawn, job.float_target
            )
            made[name] = learners.learner_for(candidate, job, encoder, (name, FAST_FIT) not in self.withdrawn)
        return made

    def fit(
        self, batches: Iterable[pa.RecordBatch], put: Put, on_progress: Callable[[int], object]
    ) -> TaskResult:
        """Fit one task's groups, which must come in no meaningful order."""
        job, task = self.job, Task(self, put, on_progress)
        slicer = Slicer(
            job.spec.keys[: self.depth],
            job.spec.targets,
            job.max_rows(self.depth),
            task.max_bytes,
            job.options.seed,
        )
        try:
            for chunk in slicer.chunks(batches):
                task.fit_chunk(chunk)
                if task.result.gave_up:
                    break
        except FailedCheck as failure:
            task.result.failed_check = failure.args
        return task.finish()


@dataclass
class TaskResult:
    builder: PackBuilder
    skipped: list[pa.Table] = field(
        default_factory=list
    )  # records of the groups that were not fitted, and why
    warnings: dict[str, str] = field(default_factory=dict)  # of the fits, one per category
    gave_up: bool = False  # its first groups all failed, so it went no further
    failed_check: tuple[Any, ...] = ()  # the candidate, the shortcut, and how it differed


class Task:
    def __init__(self, level: Level, put: Put, on_progress: Callable[[int], object]) -> None:
        self.level, self.job, self._on_progress = level, level.job, on_progress
        self.result = TaskResult(PackBuilder(put, self.job.spec.scoring_only))
        self.max_bytes = cache.megabytes("GROUP", 1024)
        is_fallback = level.depth < len(self.job.spec.keys)
        self.gate = None if is_fallback else self.job.gate
        self._learners, self._piece_size = level.learners(), 1
        self._tried, self._all_failed = 0, True
        # If at most `max_failed` of the groups fail, this many in a row never do so by chance.
        chance = self.job.max_failed or 1e-12
        self._patience = math.inf if is_fallback or chance == 1 else max(30, math.log(1e-12, chance))

    def fit_chunk(self, chunk: Chunk) -> None:
        rows, hashes = Rows(self.job, chunk.table, chunk.sizes).in_order(self.level.depth)
        fingerprints = (hashes + chunk.rows.astype(np.uint64) ^ np.uint64(self.job.digest)).view(np.int64)
        due = self.due_groups(chunk, fingerprints)
        while len(due) and not self.result.gave_up:
            members, due = due[: self._piece_size], due[self._piece_size :]
            with warnings.catch_warnings(record=True) as caught:
                selection = select(self._learners, rows.select(members), self.job, self.gate)
            for warning in caught:
                self.result.warnings.setdefault(
                    warning.category.__name__, " ".join(str(warning.message).split())
                )
            self.store(chunk, members, selection, fingerprints[members])
            self._tried += len(members)
            self._all_failed &= bool((selection.columns["status"] == "failed").all())
            self.result.gave_up = self._all_failed and self._tried >= self._patience
            # Pieces grow until their models take PIECE_BYTES, and slowly while nothing but failures is seen.
            fitting = PIECE_BYTES * len(members) // selection.fitted.table.nbytes
            self._piece_size = max(1, min((2 if self._all_failed else 8) * self._piece_size, fitting))

    def due_groups(self, chunk: Chunk, fingerprints: np.ndarray) -> np.ndarray:
        """The groups of a chunk that are to be fitted. The others are recorded."""
        base = self.level.base
        origins = base.origins(chunk, fingerprints) if base else np.full(len(chunk.rows), retraining.FITTED)
        is_due = origins == retraining.FITTED
        if len(skipped := np.flatnonzero(~is_due)):
            self.result.skipped.append(self._records(chunk, skipped, status="ok", origin=origins[skipped]))
            self._all_failed = False
        if len(empty := np.flatnonzero(is_due & (chunk.sizes == 0))):
            errors = [self._why_empty(count) for count in chunk.labelled[empty]]
            self.result.builder.add_records(self._records(chunk, empty, status="failed", error=errors))
        return np.flatnonzero(is_due & (chunk.sizes > 0))

    def store(
        self, chunk: Chunk, members: np.ndarray, selection: Selection, fingerprints: np.ndarray | None
    ) -> None:
        builder, table = self.result.builder, selection.fitted.table
        is_ok, entry = selection.columns["status"] == "ok", np.full(len(members), -1)
        entry[is_ok] = builder.add_entries(
            (table if is_ok.all() else table.filter(is_ok)).drop_columns(list(NOTES))
        )
        notes = {name: table[name] for name in NOTES} | selection.columns
        builder.add_records(self._records(chunk, members, entry=entry, fingerprint=fingerprints, **notes))
        for learner in selection.winners:
            builder.traits |= learner.encoder.traits
            builder.needs |= learner.encoder.needs

    def _records(self, chunk: Chunk, members: np.ndarray, **columns: Any) -> pa.Table:
        self._on_progress(int(chunk.rows[members].sum()))
        defaults = {
            "rows": chunk.rows[members],
            "unlabelled_rows": (chunk.rows - chunk.labelled)[members],
            "sampled": ((chunk.sizes > 0) & (chunk.sizes < chunk.labelled))[members],
            "origin": retraining.FITTED,
            "entry": -1,
        }
        prefix = [column.take(members) for column in chunk.keys]
        return groups_table.records(self.job.spec.keys, prefix, len(members), **defaults | columns)

    def _why_empty(self, labelled: int) -> str:
        if not labelled:
            return f"No row has a value for the target {', '.join(self.job.spec.targets)}."
        return (
            f"The group is too large: its rows take more than {self.max_bytes >> 20} MB. Pass max_rows to fit on a "
            "sample, use a Spark ML estimator, or raise MLFLOW_SPARK_GROUPS_GROUP_MB."
        )

    def finish(self) -> TaskResult:
        self.result.builder.close()
        return self.result

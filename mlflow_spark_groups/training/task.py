"""One task of a training job: rows sorted by key in, shards and records out."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.columns.group_batches import Chunk, Slicer
from mlflow_spark_groups.engines.engine import TaskLink
from mlflow_spark_groups.pack import cache, groups_table
from mlflow_spark_groups.training import learners, retraining
from mlflow_spark_groups.training.checkpoint import Saved, Writer
from mlflow_spark_groups.training.encoder import COMPILED_FORM, FAST_FIT, Encoder, FailedCheck, Withdrawn
from mlflow_spark_groups.training.isolation import Crash, FitPool, InProcess
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.learners.protocol import NOTES, Learner
from mlflow_spark_groups.training.rows import Rows, group_ids
from mlflow_spark_groups.training.selection import Selection, select
from mlflow_spark_groups.training.series_batch import SeriesBatch
from mlflow_spark_groups.training.task_result import TaskResult

# Groups are fitted a piece at a time. Progress, checkpoints and the loss in a crash all go by pieces.
PIECE_BYTES = 16 << 20
PIECE_SECONDS = 2
GUARDED_PIECE_SECONDS = 0.1  # with a checkpoint or a child process


def _group_limit() -> int:
    return cache.megabytes("GROUP", 1024)


@dataclass(frozen=True)
class Level:
    """The work of fitting a model for each value of the first ``depth`` keys."""

    job: Job
    depth: int
    withdrawn: Withdrawn
    base: retraining.Base | None = None
    saved: Saved | None = None

    @property
    def is_fallback(self) -> bool:
        return self.depth < len(self.job.spec.keys)

    @property
    def label(self) -> str | None:
        """Of the progress bar, if there is one."""
        label = f"Fitting fallback level {self.depth}" if self.is_fallback else "Fitting groups"
        return label if self.job.progress else None

    def learners(self) -> dict[str | None, Learner]:
        job, made = self.job, {}
        for name, candidate in job.candidates.items():
            encoder = Encoder(
                job.spec, job.calling, (name, COMPILED_FORM) not in self.withdrawn, job.float_target
            )
            made[name] = learners.learner_for(candidate, job, encoder, (name, FAST_FIT) not in self.withdrawn)
        return made

    def piece_fitter(self) -> Callable[[pa.Table, np.ndarray], Selection]:
        job, made = self.job, self.learners()

        def fit_piece(table: pa.Table, sizes: np.ndarray) -> Selection:
            with warnings.catch_warnings(record=True) as caught:
                rows = Rows(job, table, sizes)
                rows = SeriesBatch(rows).usable_means() if job.forecasting and self.is_fallback else rows
                selection = select(made, rows, job, self.is_fallback)
                selection.columns.update(SeriesBatch(rows).records() if job.forecasting else {})
            texts = {each.category.__name__: " ".join(str(each.message).split()) for each in reversed(caught)}
            return selection._replace(warnings=texts)

        return fit_piece

    def chunks(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Chunk]:
        job, spec = self.job, self.job.spec
        slicer = Slicer(
            spec.keys[: self.depth], spec.targets, job.max_rows(self.depth), _group_limit(), job.options.seed
        )
        return slicer.chunks(batches)

    def rows_of(self, chunk: Chunk) -> tuple[Rows, np.ndarray]:
        """A chunk's rows in the order of fitting, and its groups' fingerprints."""
        rows, hashes = Rows(self.job, chunk.table, chunk.sizes).in_order(self.depth)
        return rows, (hashes + chunk.rows.astype(np.uint64) ^ np.uint64(self.job.digest)).view(np.int64)

    def fit(self, batches: Iterable[pa.RecordBatch], link: TaskLink) -> TaskResult:
        """Fit one task's groups, which must come in no meaningful order."""
        job = self.job
        with ExitStack() as cleanup:
            writer = cleanup.enter_context(self.saved.writer()) if self.saved else None
            fitter: FitPool | InProcess
            if job.timeout or link.follows_crash or job.processes > 1:
                setup = replace(self, base=None, saved=None).piece_fitter
                fitter = cleanup.enter_context(closing(FitPool(setup, job.processes, job.timeout)))
            else:
                fitter = InProcess(self.piece_fitter)
            task = Task(self, link, fitter, writer)
            try:
                for chunk in self.chunks(batches):
                    task.fit_chunk(chunk)
                    if task.result.gave_up:
                        break
                task.await_fits()
            except FailedCheck as failure:
                task.result.failed_check = failure.args
        return task.finish()


class _Groups(NamedTuple):
    """A chunk that is ready to be fitted."""

    chunk: Chunk
    rows: Rows
    fingerprints: np.ndarray
    ids: np.ndarray  # in the checkpoint


class Task:
    def __init__(
        self, level: Level, link: TaskLink, fitter: FitPool | InProcess, writer: Writer | None = None
    ) -> None:
        self.level, self.job, self._link, self._writer = level, level.job, link, writer
        self.result = TaskResult(link.put, self.job.spec)
        self._fitter, self._piece_size, self._rows_a_second = fitter, 1, 0.0
        self._is_isolated = isinstance(fitter, FitPool)
        # One process stores the pieces of all the workers, so many workers get longer pieces.
        guarded = GUARDED_PIECE_SECONDS * max(1, self.job.processes / 4)
        self._piece_seconds = min(guarded, PIECE_SECONDS) if writer or self._is_isolated else PIECE_SECONDS
        self._tried, self._all_failed = 0, True
        # If at most `max_failed` of the groups fail, this many in a row never do so by chance.
        chance = self.job.max_failed or 1e-12
        self._patience = math.inf if level.is_fallback or chance == 1 else max(30, math.log(1e-12, chance))

    def fit_chunk(self, chunk: Chunk) -> None:
        rows, fingerprints = self.level.rows_of(chunk)
        due, ids = self.due_groups(chunk, fingerprints), fingerprints
        if saved := self.level.saved:
            ids = group_ids(chunk, fingerprints)
            if len(finished := due[np.isin(ids[due], saved.ids)]):
                self.result.resumed.append(ids[finished])
                self._link.on_progress(len(finished), int(chunk.rows[finished].sum()))
                due, self._all_failed = np.setdiff1d(due, finished), False
        groups = _Groups(chunk, rows, fingerprints, ids)
        while len(due) and not self.result.gave_up:
            count = self._next_piece(chunk.sizes, due)
            self._submit(groups, due[:count])
            due = due[count:]
            if self._is_hopeless:
                self.await_fits()  # failures come back sooner than models

    def _next_piece(self, sizes: np.ndarray, due: np.ndarray) -> int:
        """How many of the groups that are due to fit at once. ``sizes`` are those of their whole chunk."""
        rows = self._rows_a_second * self._piece_seconds
        if self.job.processes > 1 and not self._writer:
            # Each piece costs milliseconds, and only the last must be short for the workers to end together.
            share = sizes[due].sum() / (4 * self.job.processes)
            rows = np.clip(share, rows, self._rows_a_second * PIECE_SECONDS)
        return max(1, int(np.cumsum(sizes[due[: self._piece_size]]).searchsorted(rows, "right")))

    @property
    def _is_hopeless(self) -> bool:
        return self._all_failed and self._tried >= self._patience

    def await_fits(self) -> None:
        self._fitter.finish()
        self.result.gave_up = self._is_hopeless

    def _submit(self, groups: _Groups, members: np.ndarray) -> None:
        piece = groups.rows.select(members)
        # A slice would be sent with the buffers of the whole table, and `take` copies.
        table = piece.table.take(np.arange(len(piece.table))) if self._is_isolated else piece.table
        self._fitter.submit((table, piece.sizes), partial(self._on_fitted, groups, members))

    def _on_fitted(
        self, groups: _Groups, members: np.ndarray, answer: Selection | Crash, seconds: float
    ) -> None:
        if isinstance(answer, Crash) and len(members) > 1:
            for member in members:  # one by one, to find the group that ended the process
                self._submit(groups, np.array([member]))
            return
        selection = Selection.failed(str(answer)) if isinstance(answer, Crash) else answer
        records = self.store(groups.chunk, members, selection, groups.fingerprints[members])
        if self._writer:
            self._writer.add(groups.ids[members], records, selection)
        self._tried += len(members)
        self._all_failed &= bool((selection.columns["status"] == "failed").all())
        if seconds:
            # Pieces grow up to their limits, and slowly while nothing but failures is seen.
            self._rows_a_second = groups.chunk.sizes[members].sum() / seconds
            grown = max(self._piece_size, (2 if self._all_failed else 8) * len(members))
            self._piece_size = max(1, min(grown, PIECE_BYTES * len(members) // selection.table.nbytes))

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
    ) -> pa.Table:
        """Add these groups to the pack, and give their records."""
        notes = {name: selection.table[name] for name in NOTES} | selection.columns
        records = self._records(chunk, members, fingerprint=fingerprints, **notes)
        self.result.add(selection.table, records, selection.traits, selection.needs, selection.warnings)
        return records

    def _records(self, chunk: Chunk, members: np.ndarray, **columns: Any) -> pa.Table:
        self._link.on_progress(len(members), int(chunk.rows[members].sum()))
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
            f"The group is too large: its rows take more than {_group_limit() >> 20} MB. Pass max_rows to fit on a "
            "sample, use a Spark ML estimator, or raise MLFLOW_SPARK_GROUPS_GROUP_MB."
        )

    def finish(self) -> TaskResult:
        return self.result.close()

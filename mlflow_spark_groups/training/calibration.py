"""On the driver, from held-out predictions: the weights of a pooled pack, and the widths of its intervals."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.arrays import one_chunk
from mlflow_spark_groups.errors import TrainingError
from mlflow_spark_groups.evaluation import intervals, pooling
from mlflow_spark_groups.evaluation.metrics import Predictions, loss
from mlflow_spark_groups.evaluation.standing import POOLED
from mlflow_spark_groups.pack import groups_table
from mlflow_spark_groups.pack.builder import PackBuilder
from mlflow_spark_groups.pack.groups_table import METRIC
from mlflow_spark_groups.pack.index import KeyIndex, keys_of
from mlflow_spark_groups.pack.manifest import Spec
from mlflow_spark_groups.training import held_out
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.retraining import FITTED
from mlflow_spark_groups.training.selection import HELD

SEARCHED_ROWS = 200_000  # a level's k is chosen on at most about this many
logger = logging.getLogger(__name__)


def calibrate(
    builder: PackBuilder,
    job: Job,
    spec: Spec,
    held: list[pa.Table],
    measured: pa.Table | None,
    base: Spec | None,
) -> tuple[Spec, dict[str, float]]:
    """Fill in the records of the models that were fitted. ``base`` is the spec of any that were carried."""
    if not job.kept_rows:
        return spec, {}
    key_count, figures = len(spec.keys), {}
    records = _Records(groups_table.in_order(groups_table.join(builder.records), spec.keys), key_count)
    sample = _Sample(job, records, held, measured, spec.select)
    if job.options.pool:
        # The groups that changed since the base may be too few to choose from, and unlike the rest.
        spec = replace(spec, pool=sample.pool(base.pool if base else []))
        logger.info("The weights n / (n + k) have k = %s, from level 1 down.", spec.pool)
        records.set_blends(spec.pool)
        records.fill(METRIC + POOLED + spec.select, sample.by_group(), records.is_blend_measured())
    if spec.interval:
        for level in np.unique(records.levels[records.is_new]).tolist():
            given = (*sample.residuals(level), *records.kinship(level), spec.interval)
            records.set_widths(level, intervals.half_widths(*given), spec.interval)
            if level == key_count and not np.isnan(coverage := intervals.left_out_coverage(*given)):
                figures["coverage"] = coverage
    builder.records = [records.table]
    return spec, figures


class _Records:
    """The groups table, in order. Only the records of newly fitted models are changed."""

    def __init__(self, table: pa.Table, key_count: int) -> None:
        self.table, self.keys, self.index = table, keys_of(table, key_count), KeyIndex(table, key_count)
        self.levels, self.entries = table["level"].to_numpy(), table["entry"].to_numpy()
        self.fit_rows = table["fit_rows"].fill_null(1).to_numpy()
        self.is_fitted = np.asarray(pc.equal(table["origin"], FITTED))
        self.is_new = self.is_fitted & (self.entries >= 0)
        self.is_rejected = np.asarray(pc.equal(table["status"], "rejected"))
        self.above = self.index.match(self.keys, len(table))  # for each level, each record's row there

    def column(self, name: str) -> pa.Array:
        table = (
            self.table
            if name in self.table.column_names
            else groups_table.replace(self.table, **{name: [None] * len(self.table)})
        )
        return one_chunk(table[name])

    def fill(self, name: str, values: np.ndarray | pa.Array, where: np.ndarray | None = None) -> None:
        earlier = self.column(name)
        filled = pc.if_else(self.is_new if where is None else where, pa.array(values, earlier.type), earlier)
        self.table = groups_table.replace(self.table, **{name: filled})

    def is_blend_measured(self) -> np.ndarray:
        """A carried fallback may have seen the held-out rows, so a blend with it has no metric."""
        is_carried = np.append(~self.is_fitted, False)
        return (self.is_new | self.is_rejected) & ~is_carried[np.array(self.above)].any(axis=0)

    def set_blends(self, strengths: list[float]) -> None:
        """Give each model its weight, and the rest to its parent's own blend. So levels go from the top down."""
        self.fill("own_weight", np.ones(len(self.table)))
        parent = np.full(len(self.table), -1)  # the nearest record above that has a model
        for level, strength in enumerate(strengths, start=1):
            above = self.above[level - 1]
            parent = np.where((above >= 0) & (self.entries[above] >= 0), above, parent)
            is_pooled = self.is_new & (self.levels == level) & (parent >= 0) & (strength > 0)
            weights = pooling.own_weight(self.fit_rows, strength)
            entries, shares = self._whole_blends(parent[is_pooled])
            sizes = np.zeros(len(self.table), np.int64)
            sizes[is_pooled] = pc.list_value_length(entries).to_numpy()
            starts, rest = np.r_[0, np.cumsum(sizes)], np.repeat(1 - weights, sizes)
            self.fill("own_weight", weights, is_pooled)
            self.fill("parents", pa.ListArray.from_arrays(starts, entries.flatten()), is_pooled)
            self.fill("parent_weights", pa.ListArray.from_arrays(starts, rest * shares), is_pooled)

    def _whole_blends(self, rows: np.ndarray) -> tuple[pa.ListArray, np.ndarray]:
        """For these records, the entries that answer for them, their own first; and all the weights end to end."""
        parents, weights = (self.column(name).take(rows) for name in ("parents", "parent_weights"))
        sizes = pc.list_value_length(parents).fill_null(0).to_numpy()
        firsts, own = np.cumsum(sizes) - sizes, self.column("own_weight").take(rows).fill_null(1).to_numpy()
        entries = np.insert(parents.flatten().to_numpy(), firsts, self.entries[rows])
        shares = np.insert(weights.flatten().to_numpy(), firsts, own)
        return pa.ListArray.from_arrays(np.r_[0, np.cumsum(sizes + 1)], entries), shares

    def kinship(self, level: int) -> tuple[list[np.ndarray], np.ndarray]:
        """The families and the sizes by which a level's models borrow residuals."""
        families = [
            np.r_[0, np.cumsum(keyed.changes(self.keys[:depth], len(self.table)))]
            for depth in range(level - 1, 0, -1)
        ]
        return families, self.fit_rows

    def set_widths(self, level: int, widths: np.ndarray, coverage: float) -> None:
        is_due = self.is_new & (self.levels == level)
        if np.isnan(widths[is_due]).any():  # a few refitted groups can borrow from those that were carried
            carried = self.column("half_width").filter((self.levels == level) & ~self.is_fitted).drop_null()
            if not len(carried):
                raise TrainingError(
                    f"An interval of {coverage:g} needs at least {intervals.fewest_residuals(coverage)} held-out rows "
                    "that the models answer, so nothing was logged. Raise test_size, pass cv, or lower interval."
                )
            widths = np.full(len(widths), np.median(carried))
        self.fill("half_width", widths, is_due)


class _Sample:
    """The kept held-out rows of all groups, group after group, and each level's prediction for them."""

    def __init__(
        self, job: Job, records: _Records, held: list[pa.Table], measured: pa.Table | None, select: str
    ) -> None:
        self._job, self._records, self._select, self._key_count = job, records, select, len(records.keys)
        self._classes = np.array(
            job.classes if METRIC + "accuracy" in records.table.column_names else [], object
        )
        width = len(self._classes) or len(job.spec.targets)
        own = self._by_record(groups_table.join(held) if held else None, HELD, records.is_fitted)
        # The parents were measured on carried groups too, since a refitted fallback answers for those as well.
        everyone = np.ones(len(own), bool)
        top = own if measured is None else self._by_record(measured, "level0", everyone)
        self.sizes = pc.list_value_length(pc.struct_field(top, "weights")).fill_null(0).to_numpy()
        self.owners, self.weights = (
            np.repeat(np.arange(len(top)), self.sizes),
            _flat(pc.struct_field(top, "weights")),
        )
        self.truth = _flat(pc.struct_field(top, "truth")).reshape(len(self.owners), len(job.spec.targets))
        self.values = dict.fromkeys(range(self._key_count), np.full((len(self.owners), width), np.nan))
        for level in range(self._key_count) if measured is not None else ():
            lists = (
                self._by_record(measured, f"level{level}", everyone)
                if level
                else pc.struct_field(top, "values")
            )
            self.values[level] = self._matrix(lists, width)
        self.values[self._key_count] = self._matrix(pc.struct_field(own, "values"), width)

    def _by_record(self, table: pa.Table | None, name: str, is_wanted: np.ndarray) -> pa.Array:
        """A column with a row for each record, which is null unless that is wanted and in ``table``."""
        places = np.full(len(is_wanted), -1)
        if table is None:
            return pa.nulls(len(places), held_out.SAMPLE)
        places[self._records.index.match(keys_of(table, self._key_count), len(table))[-1]] = np.arange(
            len(table)
        )
        return one_chunk(table[name]).take(pa.array(places, mask=(places < 0) | ~is_wanted))

    def _matrix(self, lists: pa.Array, width: int) -> np.ndarray:
        is_there = np.asarray(lists.is_valid()) & (self.sizes > 0)
        matrix = np.full((len(self.owners), width), np.nan)
        matrix[is_there[self.owners]] = _flat(lists.filter(is_there)).reshape(-1, width)
        return matrix

    def _measure(self, rows: np.ndarray, sizes: np.ndarray, values: np.ndarray) -> np.ndarray:
        truth, weights = self.truth[rows], self.weights[rows]
        if len(self._classes):
            labels = pd.Series(self._classes).infer_objects().to_numpy()
            truth, predicted = labels[truth[:, 0].astype(np.intp)], labels[values.argmax(axis=1)]
            found = Predictions(truth, predicted, True, sizes, weights, {}, values, self._job.classes)
        else:
            truth = truth[:, 0] if truth.shape[1] == 1 else truth
            found = Predictions(truth, values.reshape(truth.shape), False, sizes, weights)
        return self._job.metrics.measure(found, self._job.binary, self._select)[self._select]

    def _loss(self, rows: np.ndarray, values: np.ndarray) -> float:
        return float(loss(self._select, self._measure(rows, np.array([len(rows)]), values))[0])

    def pool(self, known: list[float]) -> list[float]:
        """Choose each level's k unless it is known, and replace its predictions by the blend."""
        strengths = list(known)
        for level in range(1, self._key_count + 1):
            own, parent = self.values[level], self.values[level - 1]
            fit_rows = self._records.fit_rows[self._records.above[level][self.owners]]
            if len(strengths) < level:
                rows = np.flatnonzero(np.isfinite(own + parent).all(axis=1))
                if not len(rows):
                    raise TrainingError(
                        "pool found no held-out row that both a model and its parent answer, so nothing was logged. "
                        "Lower test_size so that groups can be split, or leave out pool to see why fallbacks fail."
                    )
                rows = rows[:: -(-len(rows) // SEARCHED_ROWS)]
                strengths.append(
                    pooling.best_strength(own[rows], parent[rows], fit_rows[rows], partial(self._loss, rows))
                )
            blended = pooling.blend(own, parent, pooling.own_weight(fit_rows, strengths[level - 1]))
            # A carried group has no prediction of its own, and its parent's would not show how it errs.
            self.values[level] = (
                np.where(np.isnan(own), np.nan, blended) if level == self._key_count else blended
            )
        return strengths

    def by_group(self) -> np.ndarray:
        """The metric of what the pack answers for each record. For a rejected group, its parent answers."""
        own, parent = self.values[self._key_count], self.values[self._key_count - 1]
        answers = np.where(self._records.is_rejected[self.owners, None], parent, own)
        return self._measure(np.arange(len(self.owners)), self.sizes, answers)

    def residuals(self, level: int) -> tuple[np.ndarray, np.ndarray]:
        """A level's absolute errors, and the record of the model that made each."""
        errors, owners = abs(self.truth - self.values[level])[:, 0], self._records.above[level][self.owners]
        is_known = np.isfinite(errors) & (owners >= 0)
        return errors[is_known], owners[is_known]


def _flat(lists: pa.Array) -> np.ndarray:
    return lists.flatten().to_numpy()

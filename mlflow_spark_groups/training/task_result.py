"""What one task of a training job gives back to the driver."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns.arrays import one_chunk
from mlflow_spark_groups.frameworks.entries import ENTRY_SCHEMA
from mlflow_spark_groups.pack import groups_table
from mlflow_spark_groups.pack.builder import PackBuilder
from mlflow_spark_groups.pack.code.pickling import Needs
from mlflow_spark_groups.pack.index import key_names
from mlflow_spark_groups.pack.manifest import SHARDS, WIDENED, Spec
from mlflow_spark_groups.pack.shards import Put
from mlflow_spark_groups.pack.traits import Traits
from mlflow_spark_groups.training.selection import HELD, TRIALS

ENTRY = [*ENTRY_SCHEMA.names, WIDENED]
TRIAL_FOLDER = f"{SHARDS}/trials"  # holds a pack of the fallbacks' models for each fold, while the job runs


class TaskResult:
    """It can be pickled once it is closed."""

    def __init__(self, put: Put, spec: Spec) -> None:
        self.builder = PackBuilder(put, spec.scoring_only)
        self.trials: PackBuilder | None = None  # where a record's entry is that of its first fold
        self.held: list[pa.Table] = []  # keys, and `HELD`
        self.warnings: dict[str, str] = {}  # of the fits, one per category
        self.skipped: list[pa.Table] = []  # records of the groups that `base` decided on
        self.resumed: list[np.ndarray] = []  # ids of the groups that the checkpoint has
        self.gave_up = False  # its first groups all failed, so it went no further
        self.failed_check: tuple[Any, ...] = ()  # the candidate, the shortcut, and how it differed
        self._put, self._spec = put, spec

    def add(
        self, table: pa.Table, records: pa.Table, traits: Traits, needs: Needs, warnings: Mapping[str, str]
    ) -> None:
        """Take groups, which have a row both in their selection's table and in ``records``."""
        self.builder.add(table.select(ENTRY), records)
        self.builder.traits |= traits
        self.builder.needs |= needs
        self.warnings = {**warnings, **self.warnings}
        is_measured = pc.not_equal(records["status"], "failed")
        if HELD in table.column_names:
            keys = records.select(key_names(len(self._spec.keys)))
            self.held.append(keys.append_column(HELD, table[HELD]).filter(is_measured))
        if TRIALS in table.column_names and len(records := records.filter(is_measured)):
            self._add_trials(one_chunk(table[TRIALS].filter(is_measured)), records)

    def _add_trials(self, folds: pa.FixedSizeListArray, records: pa.Table) -> None:
        self.trials = self.trials or PackBuilder(partial(_put_trial, self._put), self._spec.scoring_only)
        numbers = self.trials.add_entries(pa.Table.from_struct_array(folds.flatten()))
        self.trials.add_records(groups_table.replace(records, entry=numbers[:: folds.type.list_size]))
        self.trials.traits, self.trials.needs = self.builder.traits, self.builder.needs

    def close(self) -> TaskResult:
        self.builder.close(sheds_records=True)
        if self.trials:
            self.trials.close()
        del self._put, self._spec
        return self


def _put_trial(put: Put, name: str, data: bytes) -> None:
    put(f"{TRIAL_FOLDER}/{name}", data)

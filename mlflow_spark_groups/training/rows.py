"""The rows of some groups: their order, their fingerprints, and the part that is held out."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.arrays import is_list, one_chunk, positions
from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.columns.conversion import from_arrow, to_floats
from mlflow_spark_groups.columns.group_batches import Chunk, mix
from mlflow_spark_groups.columns.order import sortable
from mlflow_spark_groups.columns.restored import Values
from mlflow_spark_groups.compiled.input_matrix import Inputs
from mlflow_spark_groups.scoring.kernel_inputs import for_kernel
from mlflow_spark_groups.training.job import Job

FOLD = "\0fold"  # a column of a fallback's rows: the fold in which each is held out of its own group's model
BatchT = TypeVar("BatchT")


class Fold(NamedTuple, Generic[BatchT]):
    """The last fold has all the groups of a batch, and one that is too small to split trains on all its rows."""

    groups: np.ndarray
    training: BatchT
    held: BatchT


def _sums(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Of each run, a hash that depends on its values and their order."""
    running = np.concatenate(
        [np.zeros(1, np.uint64), np.cumsum(mix(values + positions(sizes).astype(np.uint64)))]
    )
    ends = np.cumsum(sizes)
    return running[ends] - running[ends - sizes]


def _bits(column: pa.Array) -> np.ndarray:
    """A uint64 per value that is the same for equal values, whatever their width or batch."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _bits(column.dictionary_decode())
    if isinstance(kind, pa.ExtensionType):
        return _bits(column.storage)
    if pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return column.cast(pa.float64()).fill_null(np.nan).to_numpy().view(np.uint64)
    if pa.types.is_integer(kind):
        return column.cast(pa.int64(), safe=False).fill_null(-(2**63)).to_numpy().view(np.uint64)
    if is_list(kind):
        return _sums(mix(_bits(column.flatten())), pc.list_value_length(column).fill_null(0).to_numpy())
    if pa.types.is_temporal(kind):
        return _bits(column.view(pa.int64() if kind.bit_width == 64 else pa.int32()))
    if pa.types.is_nested(kind) or pa.types.is_null(kind):
        column = pa.array(map(repr, column.to_pylist()), pa.string())
    coded = column.dictionary_encode(null_encoding="encode")
    texts = np.array([repr(value) for value in coded.dictionary.to_pylist()], object)
    return pd.util.hash_array(texts, categorize=False)[coded.indices.to_numpy()]


def group_ids(chunk: Chunk, fingerprints: np.ndarray) -> np.ndarray:
    """A number for each group that changes with its key, its rows or the job's settings."""
    ids = mix(fingerprints.view(np.uint64)) + chunk.labelled.astype(np.uint64)
    for key in chunk.keys:
        ids = mix(mix(ids) + _bits(key)) + np.asarray(key.is_null()).astype(np.uint64)
    return ids.view(np.int64)


@dataclass
class Rows:
    """Groups end to end: group ``i`` has ``sizes[i]`` rows of ``table``."""

    job: Job
    table: pa.Table
    sizes: np.ndarray

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.sizes)])

    def span(self, group: int) -> slice:
        return slice(self.starts[group], self.starts[group + 1])

    def in_order(self, depth: int) -> tuple[Rows, np.ndarray]:
        """Each group's rows in the order that `train` promises, and a fingerprint of each group."""
        hashes = np.zeros(len(self.table), np.uint64)
        keys = names(self.job.spec.keys[:depth])
        # The means that a forecaster's fallback is fitted on have none of the later keys.
        for name in sorted(set(names(self.job.columns)).intersection(self.table.column_names) - set(keys)):
            hashes = mix(hashes + _bits(one_chunk(self.table[name])))
        table = self.table
        group = np.repeat(np.arange(len(self), dtype=np.uint64), self.sizes)
        if order_by := names(self.job.spec.order_by):
            ordering = [sortable(table[name], name, i == 0) for i, name in enumerate(order_by)]
            order = keyed.sort_order([pa.array(group), *ordering, pa.array(hashes)])
        elif self.job.keeps_order:
            return self, _sums(hashes, self.sizes)
        else:  # a chunk has fewer than 2**20 groups
            order = np.argsort(group << np.uint64(44) | hashes >> np.uint64(20))
        return Rows(self.job, table.take(order), self.sizes), _sums(hashes[order], self.sizes)

    def select(self, groups: np.ndarray) -> Rows:
        """These groups, in rising order."""
        if len(groups) == len(self):
            return self
        sizes = self.sizes[groups]
        if len(groups) and groups[-1] - groups[0] == len(groups) - 1:
            return Rows(self.job, self.table.slice(self.starts[groups[0]], sizes.sum()), sizes)
        return Rows(
            self.job, self.table.take(np.repeat(self.starts[groups], sizes) + positions(sizes)), sizes
        )

    @cached_property
    def fold_of_rows(self) -> np.ndarray:
        is_marked = FOLD in self.table.column_names
        return self.table[FOLD].to_numpy() if is_marked else self.job.split.fold_of_rows(self.sizes)

    def folds(self) -> list[Fold[Rows]]:
        split, folds = self.job.split, []
        for fold in range(split.count):
            training = self.where(split.trains_on(self.fold_of_rows, fold))
            held = self.where(self.fold_of_rows == fold)
            # A fallback's fold is needed for its groups' rows, even if its sample has none of them.
            is_for_all = fold == split.count - 1 or FOLD in self.table.column_names
            if len(groups := np.flatnonzero((held.sizes > 0) | is_for_all)):
                folds.append(Fold(groups, training.select(groups), held.select(groups)))
        return folds

    def where(self, chosen: np.ndarray) -> Rows:
        return Rows(self.job, self.table.filter(chosen), np.diff(np.r_[0, np.cumsum(chosen)][self.starts]))

    @cached_property
    def values(self) -> Values:
        given = {name: from_arrow(self.table[name]) for name in self.table.column_names}
        return Values.restore(given, self.job.columns)

    def frame(self, group: int, columns: list[str]) -> pd.DataFrame:
        """One group's rows, which do not depend on the groups beside it, and are the caller's to change."""
        return self.values.frame(columns, self.span(group))

    def shows(self, group: int) -> set[object]:
        """What a group's rows could reveal of a model: a lag needs enough rows, and a column that varies."""
        varying = {name for name, changes in self._changes.items() if changes[group]}
        return varying | set(range(int(self.sizes[group]).bit_length()))

    @cached_property
    def _changes(self) -> dict[str, np.ndarray]:
        """For each feature, whether it varies within each group."""
        firsts, found = np.repeat(self.starts[:-1], self.sizes), {}
        for name in names(self.job.spec.features):
            bits = _bits(one_chunk(self.table[name]))
            found[name] = np.logical_or.reduceat(bits != bits[firsts], self.starts[:-1])
        return found

    @cached_property
    def matrix(self) -> np.ndarray | None:
        return self.values.matrix(names(self.job.spec.model_features))

    @cached_property
    def kernel_inputs(self) -> tuple[Inputs, np.ndarray]:
        return for_kernel(self.values, self.job.spec.model_features, len(self.table))

    @cached_property
    def truth(self) -> np.ndarray:
        targets = [np.asarray(self.values.arrays[name]) for name in self.job.spec.targets]
        return targets[0] if len(targets) == 1 else np.column_stack(targets)

    @cached_property
    def weights(self) -> np.ndarray | None:
        return to_floats(self.values.arrays[self.job.weight]) if self.job.weight else None

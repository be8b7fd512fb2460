"""What is kept of scored rows: sums by key, which can be merged across batches and turned into metrics."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.evaluation import formulas
from mlflow_spark_groups.evaluation.formulas import Totals

_MEAN = "mean of "  # no metric's name has a space


class Confusion(NamedTuple):
    """The weight of the rows that have a group, a true label and a predicted one."""

    group: np.ndarray
    truth: np.ndarray
    predicted: np.ndarray
    weights: np.ndarray

    def compact(self) -> Confusion:
        """Each combination once."""
        cell, examples = _combine([self.group, pd.factorize(self.truth)[0], pd.factorize(self.predicted)[0]])
        weights = np.bincount(cell, self.weights, len(examples))
        return Confusion(self.group[examples], self.truth[examples], self.predicted[examples], weights)


class Sums(NamedTuple):
    """Of one model, by group."""

    totals: Totals
    confusion: Confusion | None = None  # of a classifier

    @classmethod
    def join(cls, parts: Sequence[Sums], owners: Sequence[np.ndarray], count: int) -> Sums:
        """Group ``i`` of a part is added to group ``owner[i]``."""
        totals = _add([part.totals for part in parts], owners, count)
        cells = [
            part.confusion._replace(group=owner[part.confusion.group])
            for part, owner in zip(parts, owners, strict=True)
            if part.confusion is not None
        ]
        return cls(
            totals, Confusion(*map(np.concatenate, zip(*cells, strict=True))).compact() if cells else None
        )

    @np.errstate(all="ignore")
    def metrics(self, names: Sequence[str], count: int, binary: bool) -> dict[str, np.ndarray]:
        found = formulas.finish(names, self.totals)
        if (cells := self.confusion) is not None:
            found |= formulas.of_labels(
                cells.truth, cells.predicted, cells.group, count, cells.weights, binary
            )
        for name in set(names) - set(found):
            found[name] = np.divide(*self.totals[_MEAN + name].T)
        return {name: found[name] for name in names}


class Tally(NamedTuple):
    """Group ``i`` has the key at position ``i`` of ``keys``."""

    keys: list[pa.Array]
    counts: dict[str, np.ndarray]  # of rows; "rows" counts them all
    models: list[Sums]

    @property
    def size(self) -> int:
        return len(self.counts["rows"])

    @property
    def weights(self) -> np.ndarray:
        """Of each group's measured rows, which are the same for every model."""
        return self.models[0].totals["weight"][:, 0]

    def overall(self) -> Tally:
        """All groups as one."""
        return _join([self], [], np.zeros(self.size, np.int64), 1)

    def in_order(self) -> Tally:
        order = keyed.sort_order(self.keys) if self.keys else np.arange(self.size)
        return _join([self], [key.take(order) for key in self.keys], np.argsort(order), self.size)


def mean_terms(name: str, values: np.ndarray, weights: np.ndarray) -> Totals:
    """For a figure that is the weighted mean of ``values``, leaving out those that are NaN."""
    weights = np.where(np.isnan(values), 0, weights)
    return {_MEAN + name: np.column_stack([np.where(weights > 0, values, 0) * weights, weights])}


def number_keys(keys: Sequence[pa.Array], rows: int) -> tuple[np.ndarray, list[pa.Array]]:
    """Each row's group, and each group's key."""
    if not keys:
        return np.zeros(rows, np.int64), []
    coded = [key.dictionary_encode(null_encoding="encode") for key in keys]
    codes = [column.indices.to_numpy().astype(np.int64) for column in coded]
    if len(keys) == 1:
        return codes[0], [coded[0].dictionary]
    group, examples = _combine(codes)
    return group, [key.take(examples) for key in keys]


def merge(tallies: Iterable[Tally]) -> Tally | None:
    """One tally for all, or None if there are none. Memory follows the keys, however many tallies come."""
    waiting: list[Tally] = []
    for tally in tallies:
        waiting.append(tally)
        if sum(later.size for later in waiting[1:]) >= waiting[0].size:
            waiting = [_merge(waiting)]
    return _merge(waiting) if waiting else None


def _merge(parts: list[Tally]) -> Tally:
    if len(parts) == 1:
        return parts[0]
    columns = [pa.concat_arrays(pieces) for pieces in zip(*(part.keys for part in parts), strict=True)]
    owner, keys = number_keys(columns, sum(part.size for part in parts))
    return _join(parts, keys, owner, len(keys[0]) if keys else 1)


def _join(parts: list[Tally], keys: list[pa.Array], owner: np.ndarray, count: int) -> Tally:
    owners = np.split(owner, np.cumsum([part.size for part in parts])[:-1])
    counts = {
        name: np.bincount(owner, np.concatenate([part.counts[name] for part in parts]), count).astype(
            np.int64
        )
        for name in parts[0].counts
    }
    by_model = zip(*(part.models for part in parts), strict=True)
    return Tally(keys, counts, [Sums.join(sums, owners, count) for sums in by_model])


def _add(parts: Sequence[Totals], owners: Sequence[np.ndarray], count: int) -> Totals:
    stacked = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return formulas.add_up(stacked, np.concatenate(owners), count)


def _combine(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct combinations of some codes. Gives each row's number, and a row for each number."""
    numbers = columns[0]
    for codes in columns[1:]:
        numbers, distinct = pd.factorize(numbers * (codes.max(initial=0) + 1) + codes)
    examples = np.empty(len(distinct), np.int64)
    examples[numbers] = np.arange(len(numbers))
    return numbers, examples

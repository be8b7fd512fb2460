"""From keys to the rows of a groups table."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.columns.arrays import one_chunk

Comparable = tuple[tuple[bool, Any], ...]


def key_names(count: int) -> list[str]:
    """A groups table names its key columns by position, so that they never clash with its others."""
    return [f"key{i}" for i in range(count)]


def keys_of(groups: pa.Table, count: int) -> list[pa.Array]:
    return [one_chunk(groups[name]) for name in key_names(count)]


def comparable(values: Iterable[Any]) -> Comparable:
    """A level and key that Python orders as a groups table does, with nulls first."""
    return tuple([(value is not None, value) for value in values])


class Page:
    """Finds single keys among some rows of a groups table, with the columns level, keys and entry."""

    def __init__(self, table: pa.Table) -> None:
        *self._identities, self._entries = map(one_chunk, table.columns)
        self._found: dict[Comparable, tuple[int, int]] = {}

    def _at(self, row: int) -> Comparable:
        return comparable(column[row].as_py() for column in self._identities)

    def find(self, identity: Comparable) -> tuple[int, int] | None:
        """The row and its entry."""
        if identity not in self._found:
            row = bisect_left(range(len(self._entries)), identity, key=self._at)
            if row == len(self._entries) or self._at(row) != identity:
                return None
            self._found[identity] = row, self._entries[row].as_py()
        return self._found[identity]


class _Codes:
    """Numbers the values of one key column. Null is 0, and a value that was never seen is -1."""

    def __init__(self, column: pa.Array) -> None:
        self._values = self._index(column.drop_null().unique())
        self.count = len(self._values) + 1

    @staticmethod
    def _index(values: pa.Array) -> pd.Index:
        if pa.types.is_temporal(values.type):
            values = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
        array = values.to_numpy(zero_copy_only=False)
        return pd.Index(array, dtype=array.dtype, copy=False)

    def of(self, column: pa.Array) -> np.ndarray:
        if column.type == pa.int64() and not column.null_count:
            found = self._values.get_indexer(self._index(column))
            return found + (found >= 0)
        coded = column.dictionary_encode()
        found = self._values.get_indexer(self._index(coded.dictionary))
        return np.append(found + (found >= 0), 0)[coded.indices.fill_null(len(found)).to_numpy()]


class KeyIndex:
    """Finds, for each prefix of a key, the table's row at that level.

    Prefixes are numbered column by column, so no key is ever reduced to a hash or to text.
    """

    def __init__(self, groups: pa.Table, key_count: int) -> None:
        level = groups["level"].to_numpy()
        self._codes = [_Codes(column) for column in keys_of(groups, key_count)]
        self._prefixes: list[pd.Index] = []
        ids, self._rows = np.zeros(len(level), np.int64), []
        for depth in range(key_count + 1):
            if depth:
                codes = self._codes[depth - 1]
                ids = ids * codes.count + codes.of(one_chunk(groups[f"key{depth - 1}"]))
            if depth > 1:
                ids, prefixes = pd.factorize(ids)
                self._prefixes.append(pd.Index(prefixes))
            rows = np.full(ids.max(initial=0) + 2, -1)  # the last one answers for the id -1
            rows[ids[level == depth]] = np.flatnonzero(level == depth)
            self._rows.append(rows)

    def match(self, keys: Sequence[pa.Array], count: int) -> list[np.ndarray]:
        """For each level from 0 to ``len(keys)``, the row that each key's prefix has there, or -1."""
        ids = np.zeros(count, np.int64)
        found = [self._rows[0][ids]]
        for depth, (codes, column) in enumerate(zip(self._codes, keys, strict=False), start=1):
            codes_here = codes.of(column)
            if depth > 1:
                codes_here = self._prefixes[depth - 2].get_indexer(
                    np.where((ids < 0) | (codes_here < 0), -1, ids * codes.count + codes_here)
                )
            ids = codes_here
            found.append(self._rows[depth][ids])
        return found

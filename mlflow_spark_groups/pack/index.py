"""From keys to the rows of a groups table."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns.arrays import one_chunk

SORTED_FROM = 1 << 20  # rows, from which the memory of a hash table counts for more than its speed
BYTES_PER_KEY = 100  # in a hash table or a dict, roughly
_FEW_TEXTS = 1 << 16
_PIECE = 1 << 17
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


def _values(column: pa.Array) -> np.ndarray:
    if pa.types.is_temporal(column.type):
        column = column.view(pa.int64() if column.type.bit_width == 64 else pa.int32())
    return column.to_numpy(zero_copy_only=False)


def _pieces(column: pa.Array) -> Iterator[pa.Array]:
    return (column[start : start + _PIECE] for start in range(0, len(column), _PIECE))


class _HashTable:
    """Numbers the distinct values of a column, and finds them."""

    def __init__(self, column: pa.Array) -> None:
        self._index = self._indexed(distinct := column.unique())
        self.count, self.nbytes = len(distinct), distinct.nbytes + BYTES_PER_KEY * len(distinct)

    @staticmethod
    def _indexed(column: pa.Array) -> pd.Index:
        values = _values(column)
        return pd.Index(values, dtype=values.dtype, copy=False)

    def find(self, column: pa.Array) -> np.ndarray:
        return self._index.get_indexer(self._indexed(column))


class _SortedArray:
    """The same by binary search, in a fraction of the memory. Texts are sorted by a hash, and then compared."""

    def __init__(self, column: pa.Array) -> None:
        self._texts = None
        if column.type == pa.string():
            hashes = np.concatenate([self._numbers(piece) for piece in _pieces(column)])
            self._sorted, firsts = np.unique(hashes, return_index=True)
            self._texts = column.take(firsts)
        else:
            numbers = np.sort(_values(column))
            self._sorted = numbers[np.r_[True, numbers[1:] != numbers[:-1]]]
        self.count = len(self._sorted)
        self.nbytes = self._sorted.nbytes + (self._texts.nbytes if self._texts else 0)

    @staticmethod
    def _numbers(column: pa.Array) -> np.ndarray:
        values = _values(column)
        return pd.util.hash_array(values, categorize=False) if values.dtype == object else values

    def find(self, column: pa.Array) -> np.ndarray:
        numbers, places = self._numbers(column), np.empty(len(column), np.intp)
        order = numbers.argsort()  # searches in order share their path through memory
        places[order] = self._sorted.searchsorted(numbers[order]).clip(max=self.count - 1)
        is_there = (
            pc.equal(self._texts.take(places), column) if self._texts else self._sorted[places] == numbers
        )
        return np.where(is_there, places, -1)


class _Codes:
    """Numbers the values of one key column. Null is 0, and a value that was never seen is -1."""

    def __init__(self, column: pa.Array, may_sort: bool) -> None:
        values = column.drop_null()
        is_sorted = may_sort and len(values) >= SORTED_FROM and not pa.types.is_decimal(values.type)
        self.known = _SortedArray(values) if is_sorted else _HashTable(values)
        self.count = self.known.count + 1
        is_text = pa.types.is_string(values.type) or pa.types.is_large_string(values.type)
        is_short = is_text and not is_sorted and self.count <= _FEW_TEXTS
        self._texts = pa.concat_arrays([pa.nulls(1, values.type), values.unique()]) if is_short else None

    def of(self, column: pa.Array) -> np.ndarray:
        if column.type == pa.int64() and not column.null_count:
            found = self.known.find(column)
            return found + (found >= 0)
        # Arrow hashes the known texts anew on each call, but makes no Python strings.
        if self._texts is not None and self.count <= 2 * len(column):
            return pc.index_in(column, self._texts).fill_null(-1).to_numpy().astype(np.int64)
        coded = column.dictionary_encode()
        found = self.known.find(coded.dictionary)
        return np.append(found + (found >= 0), 0)[coded.indices.fill_null(len(found)).to_numpy()]


def _numbered(column: pa.Array, may_sort: bool = True) -> tuple[_Codes, np.ndarray]:
    """A column's codes, and the code of each of its rows."""
    codes, numbers = _Codes(column, may_sort), np.empty(len(column), np.int64)
    for start, piece in zip(itertools.count(0, _PIECE), _pieces(column)):
        numbers[start : start + _PIECE] = codes.of(piece)
    if numbers.min(initial=0) < 0:  # two texts have one hash
        return _numbered(column, may_sort=False)
    return codes, numbers


class KeyIndex:
    """Finds, for each prefix of a key, the table's row at that level.

    Prefixes are numbered column by column, and values are compared as they are, so no two keys are confused.
    """

    def __init__(self, groups: pa.Table, key_count: int) -> None:
        level = groups["level"].to_numpy()
        self._codes: list[_Codes] = []
        self._prefixes: list[_Codes] = []
        ids, self._rows = np.zeros(len(level), np.int8), []
        for depth in range(key_count + 1):
            if depth:
                codes, numbers = _numbered(one_chunk(groups[f"key{depth - 1}"]))
                self._codes.append(codes)
                if depth > 1:
                    prefixes, numbers = _numbered(pa.array(ids * codes.count + numbers))
                    self._prefixes.append(prefixes)
                ids = numbers
            rows = np.full(ids.max(initial=0) + 2, -1, np.int32)  # the last one answers for the id -1
            rows[ids[level == depth]] = np.arange(len(level), dtype=np.int32)[level == depth]
            self._rows.append(rows)

    @property
    def nbytes(self) -> int:
        known = (codes.known for codes in (*self._codes, *self._prefixes))
        return sum(part.nbytes for part in (*known, *self._rows))

    def match(self, keys: Sequence[pa.Array], count: int) -> list[np.ndarray]:
        """For each level from 0 to ``len(keys)``, the row that each key's prefix has there, or -1."""
        ids = np.zeros(count, np.int64)
        found = [self._rows[0][ids].astype(np.int64)]
        for depth, (codes, column) in enumerate(zip(self._codes, keys, strict=False), start=1):
            codes_here = codes.of(column)
            if depth > 1:
                pairs = np.where((ids < 0) | (codes_here < 0), -1, ids * codes.count + codes_here)
                codes_here = self._prefixes[depth - 2].of(pa.array(pairs))
            ids = codes_here
            found.append(self._rows[depth][ids].astype(np.int64))
        return found

"""The engine for a pandas DataFrame: one task, in this process."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.arrays import positions
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.columns.conversion import dense_vectors
from mlflow_spark_groups.columns.group_batches import CHUNK_ROWS
from mlflow_spark_groups.engines.engine import (
    NO_ROWS,
    Grouping,
    GroupWork,
    Marker,
    Pass,
    Result,
    Source,
    TaskLink,
)
from mlflow_spark_groups.engines.progress import Progress
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.shards import Put
from mlflow_spark_groups.storage.store import Store


class PandasEngine:
    ignores_case, keeps_order = False, True

    def __init__(self, df: pd.DataFrame) -> None:
        self.df, self.columns = df, list(df.columns)

    def read(self, names: list[str], keys: list[str]) -> dict[str, tuple[pa.DataType, object]]:
        if self.df.empty:
            raise InputError(NO_ROWS)
        used = self.df[names]
        for name in keys:
            keyed.to_arrow(used[name], name)  # refuses keys of mixed types
        for name in (name for name in names if used[name].dtype == object):
            if (cells := dense_vectors(given := used[name].to_numpy())) is not given:
                used = used.assign(**{name: cells})
        try:
            self._table = (
                pa.Table.from_pandas(used, preserve_index=False).combine_chunks().replace_schema_metadata()
            )
        except pa.ArrowException as error:
            raise InputError(
                f"A column mixes types: {'; '.join(map(str, error.args))}. Give it one type."
            ) from error
        return {name: (self._table[name].type, used[name].dtype) for name in names}

    def array_length(self, name: str) -> int | None:
        return pc.first(pc.list_value_length(self._table[name])).as_py()

    def is_binary(self, name: str) -> bool:
        return set(keyed.to_arrow(self._table[name], name).unique().to_pylist()) <= {0, 1, None}

    def labels(self, name: str, most: int) -> list[Any] | None:
        found = keyed.to_arrow(self._table[name], name).unique().drop_null()
        return found.to_pylist() if len(found) <= most else None

    def count_groups(self, keys: list[Column]) -> int:
        return len(_by_group(self._table, keys)[1])

    def distinct_keys(self, keys: list[Column]) -> list[pa.Array]:
        return [keyed.canonical(self._table[key.name], key) for key in keys]  # repeats do no harm

    def longest_series(self, keys: list[Column], time: str, count: int, periods: int) -> list[pa.Array]:
        order, starts = _by_group(self._table, keys)
        sizes = np.diff(starts, append=len(order))
        longest = (order[starts[i] : starts[i] + sizes[i]] for i in np.argsort(-sizes, kind="stable")[:count])
        return [self._table[time].take(rows).unique().sort("descending")[:periods] for rows in longest]

    def means(self, keys: list[Column], time: str, target: str, features: list[str]) -> PandasEngine:
        periods = {key.name: keyed.canonical(self._table[key.name], key) for key in keys} | {
            time: self._table[time]
        }
        numbers = [self._table[name].cast(pa.float64(), safe=False) for name in (*features, target)]
        finite = [pc.if_else(pc.is_finite(column), column, None) for column in numbers]
        # Columns go by position, since Arrow reads a name that starts with a dot as a path.
        places = [str(i) for i in range(len(periods) + len(finite))]
        rows = pa.table([*periods.values(), *finite], places)
        rows = rows.filter(pc.and_(finite[-1].is_valid(), self._table[time].is_valid()))
        by_period = rows.group_by(places[: len(periods)], use_threads=False)
        engine, found = (
            copy.copy(self),
            by_period.aggregate([(place, "mean") for place in places[len(periods) :]]),
        )
        engine._table = found.rename_columns([*periods, *features, target]).combine_chunks()
        return engine

    def share(self, pack: Pack) -> Source:
        return Source(pack)

    def by_group(self, work: GroupWork[Any], grouping: Grouping, label: str | None) -> Pass:
        def rows() -> Iterator[pa.RecordBatch]:
            table = _marked(self._table, grouping.keys, grouping.marker) if grouping.marker else self._table
            yield from _batches(table, grouping.keys[: grouping.depth])

        return Pass(rows(), len(self._table), work, label)

    def run(self, passes: Sequence[Pass], store: Store) -> Iterator[list[Any]]:
        for rows, size, work, label in passes:
            with Progress(label, size) as bar:
                result = work(rows, TaskLink(store.put, bar.advance))
                bar.advance(0, size - bar.n)  # a marker leaves rows out
            yield [result]

    def map_parts(
        self, work: Callable[[pa.Table, Put], Result], table: pa.Table, store: Store, label: str | None
    ) -> list[Result]:
        return [work(table, store.put)]


def _by_group(table: pa.Table, columns: list[Column]) -> tuple[np.ndarray, np.ndarray]:
    """The rows sorted by key, and where each group starts among them."""
    keys = [keyed.canonical(table[key.name], key) for key in columns]
    order = keyed.sort_order(keys) if keys else np.arange(len(table))
    return order, np.flatnonzero(np.r_[True, keyed.changes([key.take(order) for key in keys], len(table))])


def _batches(table: pa.Table, keys: list[Column]) -> Iterator[pa.RecordBatch]:
    """Group after group, in no meaningful order."""
    order, starts = _by_group(table, keys)
    shuffled = np.random.default_rng(0).permutation(len(starts))
    sizes = np.diff(starts, append=len(table))[shuffled]
    order = order[np.repeat(starts[shuffled], sizes) + positions(sizes)]
    for start in range(0, len(order), CHUNK_ROWS):
        yield from table.take(order[start : start + CHUNK_ROWS]).to_batches()


def _marked(table: pa.Table, keys: list[Column], marker: Marker) -> pa.Table:
    """The rows that the marker keeps, in the order in which they came."""
    place = f"{marker.column} place"
    numbered = table.append_column(place, pa.array(np.arange(len(table))))
    marked = pa.Table.from_batches(marker.mark(_batches(numbered, keys)))
    return marked.sort_by(place).drop_columns(place)

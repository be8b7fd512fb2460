"""The engine for a pandas DataFrame: one task, in this process."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.arrays import positions
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.columns.conversion import dense_vectors
from mlflow_spark_groups.columns.group_batches import CHUNK_ROWS
from mlflow_spark_groups.engines.engine import NO_ROWS, Grouping, GroupWork, Result, Source, TaskLink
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

    def distinct_keys(self, keys: list[Column]) -> list[pa.Array]:
        return [keyed.canonical(self._table[key.name], key) for key in keys]  # repeats do no harm

    def share(self, pack: Pack) -> Source:
        return Source(pack)

    def map_groups(
        self, work: GroupWork[Result], grouping: Grouping, store: Store, label: str | None
    ) -> list[Result]:
        table, keys = self._table, self.distinct_keys(grouping.keys[: grouping.depth])
        order = keyed.sort_order(keys) if keys else np.arange(len(table))
        starts = np.flatnonzero(np.r_[True, keyed.changes([key.take(order) for key in keys], len(table))])
        shuffled = np.random.default_rng(0).permutation(len(starts))
        sizes = np.diff(starts, append=len(table))[shuffled]
        order = order[np.repeat(starts[shuffled], sizes) + positions(sizes)]
        pieces = (table.take(order[start : start + CHUNK_ROWS]) for start in range(0, len(order), CHUNK_ROWS))
        batches = (batch for piece in pieces for batch in piece.to_batches())
        with Progress(label, len(table)) as bar:
            return [work(batches, TaskLink(store.put, bar.advance))]

    def map_parts(
        self, work: Callable[[pa.Table, Put], Result], table: pa.Table, store: Store, label: str | None
    ) -> list[Result]:
        return [work(table, store.put)]

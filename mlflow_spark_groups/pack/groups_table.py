"""The groups table: one row per group or fallback model, sorted by level and key."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mlflow_spark_groups.columns import keys
from mlflow_spark_groups.columns.arrays import one_chunk
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack.index import key_names, keys_of

PAGE = 16384  # rows in a row group: finding one key reads one, and a footer that lists them all
METRIC = "metric:"
_COMPACTED_FROM, _REPEATS = 4096, 32
FIELDS = {
    "level": pa.int8(),
    "entry": pa.int64(),  # the model's position across all shards, or -1
    "status": pa.string(),
    "rows": pa.int64(),
    "fit_rows": pa.int64(),
    "unlabelled_rows": pa.int64(),
    "sampled": pa.bool_(),
    "error": pa.string(),
    "traceback": pa.string(),  # format 1 has none
    "origin": pa.string(),
    "candidate": pa.string(),
    "params": pa.string(),
    "not_compiled": pa.string(),
    "fingerprint": pa.int64(),
}
CANDIDATE = pa.struct(
    {"candidate": pa.string(), "scores": pa.map_(pa.string(), pa.float64()), "error": pa.string()}
)
OPTIONAL = {  # a table has these only if some record does
    "test_rows": pa.int64(),
    "candidates": pa.list_(CANDIDATE),
    "own_weight": pa.float64(),
    "parents": pa.list_(pa.int64()),  # the entries that the model is blended with
    "parent_weights": pa.list_(pa.float64()),
    "half_width": pa.float64(),  # of the prediction interval
    "last_period": pa.int64(),  # of a forecaster's series, as a tick of columns/calendar.py
    "scale": pa.float64(),  # that its MASE divides by
    "volume": pa.float64(),  # the sum of its absolute values
}


def records(columns: Sequence[Column], prefix: Sequence[pa.Array], count: int, **values: Any) -> pa.Table:
    """Rows for keys, or for their prefixes. A value is one per row or one for all; the rest are null."""
    padded = [*prefix, *(pa.nulls(count, column.arrow) for column in columns[len(prefix) :])]
    table = dict(zip(key_names(len(columns)), padded, strict=True))
    values["level"] = len(prefix)
    for name in FIELDS | values:
        value, kind = values.get(name), _type_of(name)
        is_column = isinstance(value, list | np.ndarray | pa.Array | pa.ChunkedArray)
        table[name] = pa.array(value, kind) if is_column else pa.repeat(pa.scalar(value, kind), count)
    return pa.table(table)


def _type_of(name: str) -> pa.DataType:
    return pa.float64() if name.startswith(METRIC) else FIELDS[name] if name in FIELDS else OPTIONAL[name]


def replace(table: pa.Table, **columns: Any) -> pa.Table:
    """The table with these columns, whether it had them or not."""
    for name, values in columns.items():
        at, column = table.schema.get_field_index(name), pa.array(values, _type_of(name))
        table = table.append_column(name, column) if at < 0 else table.set_column(at, name, column)
    return table


def join(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="default")


def compact(table: pa.Table) -> pa.Table:
    """An equal table, in which a column with one value throughout takes next to no memory."""
    for at, column in enumerate(table.columns):
        if (repeating := _as_repeats(column)) is not None:
            table = table.set_column(at, table.field(at), repeating)
    return table


def _as_repeats(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """A long column of one value, as one short chunk many times over. Most of a table's columns are such."""
    if len(column) < _COMPACTED_FROM:
        return None
    is_comparable = pa.types.is_integer(column.type) or column.type in (pa.string(), pa.bool_())
    if column.null_count < len(column) and (
        column.null_count or not is_comparable or not pc.all(pc.equal(column, column[0])).as_py()
    ):
        return None
    size = -(-len(column) // _REPEATS)
    chunk = pa.nulls(size, column.type) if column.null_count else pa.repeat(column[0], size)
    return pa.chunked_array([chunk] * _REPEATS)[: len(column)]


def in_order(table: pa.Table, columns: Sequence[Column]) -> pa.Table:
    """Sorted by level and key. A caller that keeps no reference to the table needs room for one more column."""
    identity, schema = ["level", *key_names(len(columns))], table.schema
    order = keys.sort_order([one_chunk(table[name]) for name in identity])
    parts = table.columns
    del table
    for at in range(len(parts)):
        parts[at] = _as_repeats(parts[at]) or parts[at].take(order)
    table = pa.table(parts, schema=schema)
    repeated = np.flatnonzero(~keys.changes([one_chunk(table[name]) for name in identity], len(table)))
    if repeated.size:
        key = keys.describe(columns, keys_of(table, len(columns)), repeated[0])
        raise InputError(f"There are two models for the group {key}. Give each key once.")
    return table


def shifted(table: pa.Table, offset: int) -> pa.Table:
    """The same records, with their entries numbered from ``offset`` on."""
    entry = table["entry"].to_numpy()
    return replace(table, entry=np.where(entry < 0, -1, entry + offset))


def to_parquet(table: pa.Table) -> bytes:
    sink = io.BytesIO()  # which, unlike Arrow's buffers, becomes bytes without a copy
    texts = [name for name, kind in FIELDS.items() if kind == pa.string()]
    pq.write_table(table, sink, PAGE, compression="zstd", use_dictionary=texts, write_statistics=False)
    return sink.getvalue()


def page_starts(table: pa.Table, key_count: int) -> list[list[str | None]]:
    """The level and key of each page's first row, column by column."""
    firsts = table.select(["level", *key_names(key_count)]).take(np.arange(0, len(table), PAGE))
    return [column.cast(pa.string()).to_pylist() for column in firsts.columns]


def counts(table: pa.Table, key_count: int) -> dict[str, int]:
    has_model, is_group = table["entry"].to_numpy() >= 0, table["level"].to_numpy() == key_count
    statuses = {
        row["values"]: row["counts"] for row in table["status"].filter(is_group).value_counts().to_pylist()
    }
    return {status: statuses.get(status, 0) for status in ("ok", "failed", "rejected")} | {
        "fallbacks": int((~is_group).sum()),
        "entries": int(has_model.sum()),
        "compiled": table["not_compiled"].filter(has_model).null_count,
        "pooled": len(table) - table["parents"].null_count if "parents" in table.column_names else 0,
    }

"""Keys as typed values: any way of writing a key becomes one Arrow type, exactly or not at all."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns.arrays import one_chunk
from mlflow_spark_groups.columns.column import Column, is_text
from mlflow_spark_groups.errors import InputError

_NOUNS = {
    "int64": "integers",
    "string": "text",
    "bool": "booleans",
    "decimal": "decimals",
    "date": "dates",
    "timestamp": "timestamps without a zone",
    "instant": "timestamps with a zone",
}
_EXACT_BELOW = {pa.float64(): 2**53, pa.float32(): 2**24, pa.float16(): 2**11}
_DIGITS_OF_A_FLOAT = 15


def to_arrow(values: Any, name: str) -> pa.Array:
    """A key column of any container as Arrow, with NaN as null and categories as their values."""
    if isinstance(values, np.ndarray) and values.dtype.kind == "i":
        return pa.array(values)
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        source = values
        try:
            values = pa.array(source, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError) as error:
            raise _mixed(name, source) from error
        if getattr(source, "dtype", object) == np.dtype(object) and _is_blend(source, values.type):
            raise _mixed(name, source)
    array = one_chunk(values)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    return pc.if_else(pc.is_nan(array), None, array) if pa.types.is_floating(array.type) else array


def _is_blend(values: Any, kind: pa.DataType) -> bool:
    """Arrow would cut a time down to a date, take a time without a zone as UTC, or count True as 1.0."""
    if is_text(kind):
        return False
    types = set(map(type, values)) - {type(None), type(pd.NA), type(pd.NaT)}
    if pa.types.is_timestamp(kind):
        return len({getattr(value, "tzinfo", None) is None for value in values if pd.notna(value)}) > 1
    if pa.types.is_date(kind):
        return any(issubclass(found, datetime.datetime) for found in types)
    return not pa.types.is_boolean(kind) and bool(types & {bool, np.bool_})


def _mixed(name: str, values: Any) -> InputError:
    examples = {type(value): value for value in values if value is not None}
    shown = ", ".join(map(repr, list(examples.values())[:3]))
    return InputError(f"Key column {name!r} mixes types or is out of range ({shown}). Give it one type.")


def key_column(name: str, kind: pa.DataType, dtype: Any = None) -> Column:
    """How a pack describes a key that comes in this type. A category stands for its values."""
    if pa.types.is_dictionary(kind):
        kind, dtype = kind.value_type, getattr(getattr(dtype, "categories", None), "dtype", None)
    if pa.types.is_null(kind):
        return Column(name, "int64")
    column = Column.of(name, kind, dtype)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return Column(name, "int64", dtype=str(column.pandas_dtype))
    if column.type not in _NOUNS:
        raise InputError(
            f"Key column {name!r} has type {kind}. Keys are integers, text, dates, timestamps, booleans or "
            "decimals: cast the column to one of those."
        )
    return replace(column, dtype="object") if column.type == "decimal" else column


def canonical(values: Any, key: Column) -> pa.Array:
    """The values in the key's own type. A value that would need rounding, and so become another key, raises."""
    array = to_arrow(values, key.name)
    kind, wanted = array.type, key.arrow
    if kind == wanted:
        return array
    if array.null_count == len(array) and (len(array) or pa.types.is_null(kind)):
        return pa.nulls(len(array), wanted)
    given = key_column(key.name, kind).type
    if given != key.type and {given, key.type} not in ({"int64", "decimal"}, {"date", "timestamp"}):
        if not len(array) and not isinstance(values, pa.Array):  # an empty frame's dtypes mean nothing
            return pa.nulls(0, wanted)
        example = f", such as {array.drop_null()[0].as_py()!r}" if len(array) else ""
        raise InputError(
            f"Key column {key.name!r} holds {_NOUNS[given]} ({kind}{example}), but this model's keys are "
            f"{_NOUNS[key.type]}. Cast the column to that type."
        )
    if pa.types.is_floating(kind):
        array = _exact_floats(array, key)
    elif pa.types.is_integer(kind) and key.type == "decimal":
        array = array.cast(pa.decimal128(20, 0))
    try:
        converted = array.cast(wanted)
        if key.type == "date" and not converted.cast(kind).equals(array):
            raise pa.ArrowInvalid("a timestamp is not at midnight")
    except pa.ArrowInvalid as error:
        raise InputError(
            f"Key column {key.name!r} holds a value that {_NOUNS[key.type]} ({wanted}) cannot hold exactly: "
            f"{error}. Round or drop such rows, or make the key text."
        ) from error
    return converted


def _exact_floats(array: pa.Array, key: Column) -> pa.Array:
    largest = pc.max(pc.abs(array)).as_py() or 0.0
    limit = _EXACT_BELOW[array.type]
    if key.type == "decimal":
        limit = min(limit, 10**_DIGITS_OF_A_FLOAT) / 10**key.scale
    if largest >= limit:
        raise InputError(
            f"Key column {key.name!r} came as floats, and {largest!r} is too large for a float to tell one key "
            "from the next. spark_udf turns integers into floats when a batch has a null: use transform "
            "instead. In pandas, use the dtype 'Int64'."
        )
    if key.type == "decimal":
        return pa.array([None if value is None else Decimal(repr(value)) for value in array.to_pylist()])
    return array


def from_python(key: Any, columns: Sequence[Column]) -> list[pa.Array]:
    """One key, or one prefix of a key, as one-row columns."""
    parts = key if isinstance(key, tuple) else (key,)
    return [canonical([part], column) for part, column in zip(parts, columns, strict=False)]


def to_python(columns: Sequence[pa.Array | pa.ChunkedArray]) -> list[Any]:
    """Keys as users write them: a value for one column, and a tuple for several."""
    values = [column.to_pylist() for column in columns]
    return values[0] if len(values) == 1 else list(zip(*values, strict=True))


def to_index(columns: Sequence[pa.Array], names: Sequence[str]) -> pd.Index:
    """Keys as the index of a table by key. A pack without key columns has one group."""
    series = [_to_series(values).rename(name) for values, name in zip(columns, names, strict=True)]
    if len(series) > 1:
        return pd.MultiIndex.from_arrays(series)
    return pd.Index(series[0]) if series else pd.RangeIndex(1)


def _to_series(values: pa.Array) -> pd.Series:
    mapper = {pa.int64(): pd.Int64Dtype()}.get if values.null_count else None  # floats would blur large keys
    return values.to_pandas(types_mapper=mapper)


def describe(columns: Sequence[Column], values: Sequence[pa.Array | pa.ChunkedArray], row: int) -> str:
    pairs = (f"{column.name}={parts[row].as_py()!r}" for column, parts in zip(columns, values, strict=False))
    return ", ".join(pairs) or "(all rows)"


def changes(columns: Sequence[pa.Array], rows: int) -> np.ndarray:
    """For each row after the first, whether its key differs from the row before."""
    changed = np.zeros(max(rows - 1, 0), bool)
    for column in columns:
        after, before = column[1:], column[:-1]
        differs = pc.coalesce(pc.not_equal(after, before), pc.xor(after.is_null(), before.is_null()))
        changed |= differs.to_numpy(zero_copy_only=False)
    return changed


def sort_order(columns: Sequence[pa.Array | pa.ChunkedArray]) -> np.ndarray:
    """A stable order by these columns, nulls first."""
    parts = [
        part for column in columns for part in ([column.is_valid()] if column.null_count else []) + [column]
    ]
    table = pa.table(parts, names=[str(i) for i in range(len(parts))])
    return (
        pc.sort_indices(table, [(name, "ascending") for name in table.column_names]).to_numpy().view(np.int64)
    )

"""Several keys, in any of the containers that users have them in, as key columns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import Column, names
from mlflow_spark_groups.columns.names import locate
from mlflow_spark_groups.errors import InputError


def key_columns(keys: Any, columns: Sequence[Column]) -> list[pa.Array]:
    """Takes one key, a collection of keys, an index, or a frame with the key in its columns or its index."""
    wanted = names(columns)
    if isinstance(keys, pd.DataFrame) and set(wanted) <= set(keys.index.names):
        keys = keys.index
    if isinstance(keys, pd.MultiIndex) and set(wanted) <= set(keys.names):
        keys = keys.to_frame(index=False)
    if isinstance(keys, pd.DataFrame):
        parts = [keys.iloc[:, position] for position in locate(wanted, keys.columns.tolist())]
    else:
        listed = [_as_tuple(key, wanted) for key in ([keys] if _is_one_key(keys, len(wanted)) else keys)]
        parts = [[key[position] for key in listed] for position in range(len(wanted))]
    return list(map(keyed.canonical, parts, columns))


def _is_value(value: object) -> bool:
    return isinstance(value, str | bytes) or not isinstance(value, Iterable)


def _is_one_key(keys: object, width: int) -> bool:
    is_filled_tuple = isinstance(keys, tuple) and bool(keys) and all(map(_is_value, keys))
    return _is_value(keys) or (width > 1 and is_filled_tuple)


def _as_tuple(key: Any, wanted: list[str]) -> tuple[object, ...]:
    values = (key,) if _is_value(key) else tuple(key)
    if len(values) != len(wanted):
        raise InputError(
            f"The key {key!r} has {len(values)} value(s), and the key columns are {wanted}. "
            "Give one value for each, as a tuple if there are several."
        )
    return values

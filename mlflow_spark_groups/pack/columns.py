"""The columns that a pack reads and writes, and their types as the manifest names them."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.compiled.vectors import is_list
from mlflow_spark_groups.errors import InputError

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Column:
    """``type`` is an Arrow number's name (``int32``, ``double``...), ``bool``, ``string``, ``date``,
    ``timestamp`` (no zone), ``instant``, ``decimal``, ``category``, ``array`` or ``any``."""

    name: str
    type: str = "any"
    scale: int = 0  # of a decimal
    zone: str | None = None  # in which an instant is shown to models
    width: int | None = None  # of an array, where it is fixed
    loose: bool = False  # trained in a pandas dtype that no MLflow signature type accepts

    @classmethod
    def of(cls, name: str, kind: pa.DataType, loose: bool = False) -> Column:
        if pa.types.is_timestamp(kind):
            return cls(name, "instant" if kind.tz else "timestamp", zone=kind.tz, loose=loose)
        if pa.types.is_decimal(kind):
            return cls(name, "decimal", scale=kind.scale)
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
            return cls(name, str(kind), loose=loose)
        if is_text(kind):
            return cls(name, "string")
        families = {"date": pa.types.is_date, "category": pa.types.is_dictionary, "array": is_list}
        return cls(name, next((family for family, test in families.items() if test(kind)), "any"))

    @cached_property
    def arrow(self) -> pa.DataType:
        """The Arrow type of a key or an output."""
        special = {
            "date": pa.date32(),
            "timestamp": pa.timestamp("us"),
            "instant": pa.timestamp("us", "UTC"),
            "decimal": pa.decimal128(38, self.scale),
        }
        return special.get(self.type) or pa.type_for_alias(self.type)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def is_loose(dtype: object) -> bool:
    return not isinstance(dtype, np.dtype | pd.StringDtype)


def names(columns: Iterable[Column]) -> list[str]:
    return [column.name for column in columns]


def quoted(name: str) -> str:
    """A column's name as Spark SQL reads it, whatever characters it has."""
    return "`" + name.replace("`", "``") + "`"


def as_names(argument: str, value: Any) -> list[str]:
    """An argument that is nothing, a column name or several, as a list."""
    if value is None:
        return []
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for name in listed:
        if not isinstance(name, str):
            raise InputError(
                f"{argument} has {name!r}, which is not a column name. Name columns with strings."
            )
        if listed.count(name) > 1:
            raise InputError(f"{argument} names the column {name!r} twice. Name it once.")
    return listed


def locate(wanted: Sequence[str], present: list[Any]) -> list[int]:
    """The position of each wanted column, which must be present exactly once."""
    position = {name: i for i, name in enumerate(present)}
    if len(position) < len(present):
        for name, count in Counter(present).items():
            if count > 1 and name in wanted:
                raise InputError(f"The data has {count} columns named {name!r}. Rename or drop all but one.")
    try:
        return [position[name] for name in wanted]
    except KeyError as error:
        missing, by_lower = error.args[0], {str(name).lower(): name for name in present}
        close = difflib.get_close_matches(missing.lower(), by_lower, n=1)
        remedy = f"Did you mean {by_lower[close[0]]!r}?" if close else "Add it, or rename a column."
        shown = ", ".join(map(repr, present[:20])) + (", ..." if len(present) > 20 else "")
        raise InputError(f"The data has no column {missing!r}; it has {shown or 'none'}. {remedy}") from None

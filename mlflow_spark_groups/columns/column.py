"""A column as the manifest describes it: its type, and the form in which it reached the models."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.columns.arrays import is_list

# What pandas makes of text by default: objects before pandas 3, and its `str` dtype from then on.
_DEFAULT_TEXT = pd.Series(["text"]).dtype


@dataclass(frozen=True)
class Column:
    """``type`` is an Arrow number's name (``int32``, ``double``...), ``bool``, ``string``, ``date``,
    ``timestamp`` (no zone), ``instant``, ``time`` (of day), ``span`` (a period or a duration), ``decimal``,
    ``category``, ``array`` or ``any``."""

    name: str
    type: str = "any"
    scale: int = 0  # of a decimal
    zone: str | None = None  # in which models see an instant
    width: int | None = None  # of an array, where it is fixed
    dtype: str | None = None  # in pandas, if it is not the type's usual one; for an array, of its elements
    null: str | None = None  # how a null is spelt among Python strings: "nan", "none" or "na"
    categories: str | None = None  # a category's values and order, as a Feather file in base64
    spread: bool = False  # whether models get an array as one column per element

    @classmethod
    def of(cls, name: str, kind: pa.DataType, dtype: Any = None) -> Column:
        """Describe a column of this Arrow type. ``dtype`` is its dtype in pandas, or None on Spark."""
        if isinstance(dtype, pd.CategoricalDtype):
            file = io.BytesIO()
            pd.DataFrame({"value": dtype.categories, "ordered": bool(dtype.ordered)}).to_feather(file)
            return cls(name, "category", categories=base64.b64encode(file.getvalue()).decode())
        if pa.types.is_timestamp(kind):
            # Spark hands timestamps to Python as the session's local time, in nanoseconds.
            shown = "ns" if dtype is None else kind.unit + (", UTC" if kind.tz else "")
            return cls(
                name, "instant" if kind.tz else "timestamp", zone=kind.tz, dtype=f"datetime64[{shown}]"
            )
        if pa.types.is_decimal(kind):
            return cls(name, "decimal", scale=kind.scale)
        if is_number(kind):
            return cls(
                name, str(kind), dtype=None if dtype is None or isinstance(dtype, np.dtype) else str(dtype)
            )
        if is_text(kind):
            return cls(name, "string", dtype=None if dtype is None or str(dtype) == "str" else str(dtype))
        if is_list(kind):
            element = kind.value_type
            return cls(
                name, "array", dtype=np.dtype(element.to_pandas_dtype()).name if is_number(element) else None
            )
        if isinstance(dtype, pd.PeriodDtype) or pa.types.is_duration(kind):
            return cls(
                name,
                "span",
                dtype=str(dtype) if isinstance(dtype, pd.PeriodDtype) else f"timedelta64[{kind.unit}]",
            )
        return cls(name, "date" if pa.types.is_date(kind) else "time" if pa.types.is_time(kind) else "any")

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

    @cached_property
    def pandas_dtype(self) -> Any:
        """The dtype in which models get a column of numbers, text or timestamps."""
        if self.dtype:
            return pd.api.types.pandas_dtype(self.dtype)
        if self.type == "string":
            return _DEFAULT_TEXT
        return np.dtype(np.float64 if self.type == "decimal" else self.arrow.to_pandas_dtype())

    @cached_property
    def categories_dtype(self) -> pd.CategoricalDtype | None:
        """None unless this is a category whose values were recorded, which format 1 did not do."""
        if self.categories is None:
            return None
        stored = pd.read_feather(io.BytesIO(base64.b64decode(self.categories)))
        return pd.CategoricalDtype(pd.Index(stored["value"].array), bool(stored["ordered"].any()))

    @property
    def holds_text(self) -> bool:
        """Whether a cell of a CSV file is to be taken as it is written."""
        known = self.categories_dtype
        return (
            self.type in ("string", "span", "time")
            or bool(self.null)
            or (known is not None and known.categories.dtype.kind == "O")
        )

    @cached_property
    def is_whole(self) -> bool:
        """Whether models get it as integers or booleans."""
        return self.type.startswith(("int", "uint", "bool")) and self.pandas_dtype.kind in "iub"

    def change_to(self, other: Column) -> str | None:
        """How a model that was trained on this column would get other values from the other one, if it would."""
        ours, theirs = self.categories_dtype, other.categories_dtype
        if ours is not None and theirs is not None:
            is_same = ours.ordered == theirs.ordered and ours.categories.equals(theirs.categories)
            return None if is_same else "has other categories"
        is_same = "any" in (self.type, other.type) or self.form == other.form
        return None if is_same else f"was {self.form} and is {other.form}"

    @property
    def form(self) -> str:
        """The type in words, without what makes no difference to a model."""
        if self.type == "instant":
            how = "in the local time of" if isinstance(self.pandas_dtype, np.dtype) else "with the zone"
            return f"timestamps {how} {self.zone}"
        if self.spread:
            return f"{self.width} columns from an array"
        return (
            self.dtype
            if self.dtype and self.type not in ("timestamp", "array") and self.dtype != "object"
            else self.type
        )

    @cached_property
    def parts(self) -> list[Column]:
        """The columns that models get for this one."""
        if not self.spread:
            return [self]
        kind = "float" if self.dtype == "float32" else "double"
        return [Column(f"{self.name}_{i}", kind) for i in range(self.width or 0)]


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def names(columns: Iterable[Column]) -> list[str]:
    return [column.name for column in columns]


def parts_of(columns: Iterable[Column]) -> list[Column]:
    return [part for column in columns for part in column.parts]

"""Private names of pandas."""

from typing import Any

import pandas as pd


def column_values(frame: pd.DataFrame, position: int) -> Any:
    """A column's NumPy or extension array. Building a Series would cost more than scoring a row."""
    return frame._get_column_array(position)


def column_names(frame: pd.DataFrame) -> list[Any]:
    """``frame.columns.tolist()``, which in pandas 3 takes a detour through NumPy."""
    texts = getattr(frame.columns._data, "_pa_array", None)
    return frame.columns.tolist() if texts is None else texts.to_pylist()


def columns_of(frame: pd.DataFrame) -> dict[Any, Any]:
    return {name: column_values(frame, i) for i, name in enumerate(column_names(frame))}

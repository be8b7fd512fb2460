"""The order that ``order_by`` gives to rows."""

from __future__ import annotations

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns.arrays import one_chunk
from mlflow_spark_groups.columns.column import is_text
from mlflow_spark_groups.columns.conversion import Array
from mlflow_spark_groups.errors import InputError

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
# Dates that do not start with the year, and the names of months.
_UNSORTABLE = rf"(?i)^\d\d?[-/.]\d\d?[-/.]\d\d|^[qw]?\d\d?[-/. ]\d{{4}}$|(^|[^a-z]){_MONTH}([^a-z]|$)"
_COUNTING = r"^\pL*[\d\pP\pZTWQ]+$"  # such as 9, "week 9" and 2024-1-31


def sortable(values: Array | pa.Array | pa.ChunkedArray, name: str, is_first: bool) -> pa.Array:
    """An ``order_by`` column as Arrow. An ordered category keeps its own order, not the alphabet's.

    Text in the first column is refused if it reads as dates or numbers and would not sort as those do.
    """
    array = one_chunk(
        values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
    )
    if pa.types.is_dictionary(array.type):
        if array.type.ordered:
            return array.indices
        array = array.dictionary_decode()
    array = array.storage if isinstance(array, pa.ExtensionArray) else array  # such as pandas' periods
    if is_first and is_text(array.type) and (example := _misleading(array.unique().drop_null())):
        raise InputError(
            f"order_by column {name!r} holds text such as {example!r}, which sorts letter by letter and not as "
            "dates or numbers do. Cast it to dates or numbers, or make it an ordered category."
        )
    return pc.if_else(pc.is_nan(array), None, array) if pa.types.is_floating(array.type) else array


def _misleading(texts: pa.Array) -> str | None:
    if pc.all(pc.match_substring_regex(texts, _UNSORTABLE)).as_py():
        return texts[0].as_py()
    if not pc.all(pc.match_substring_regex(texts, _COUNTING)).as_py():
        return None
    # Numbers sort as text only if they are padded to one length. A second's fraction needs no padding.
    whole = pc.replace_substring_regex(texts, r"(:\d\d)\.\d+", r"\1")
    shapes = pd.Series(pc.replace_substring_regex(whole, r"\d", "0").unique().to_pylist())
    is_unpadded = shapes.str.replace("0+", "0", regex=True).duplicated().any()
    return min(texts.to_pylist(), key=len) if is_unpadded else None

"""Dates and times as spreadsheets spell them."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_DAYS = (
    *(mark.join(parts) for mark in "/-." for parts in (("%Y", "%m", "%d"), ("%d", "%m", "%Y"))),
    *("%m/%d/%Y", "%m-%d-%Y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
_FORMATS = [day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")]


def readings(text: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    """Each different way in which one spelling fits the whole column. Two mean that it is ambiguous."""
    values, found = pc.unique(text).drop_null(), list[pa.Array]()
    cells = values.to_pylist()
    for spelling in _FORMATS if cells else ():
        if pd.isna(pd.to_datetime(cells[0], format=spelling, errors="coerce")):  # rules out most, and quickly
            continue
        parsed = pd.to_datetime(cells, format=spelling, errors="coerce")
        if parsed.notna().all():
            moments = pa.array(parsed, pa.timestamp("us"))
            moments = moments if "%M" in spelling else moments.cast(pa.date32())
            found += [] if moments in found else [moments]
    return [pc.take(moments, pc.index_in(text, values)) for moments in found]

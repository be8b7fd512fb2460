"""Write CSV in which text stays text when a spreadsheet opens it."""

from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^\s*[+\-]?\d+([.,]\d+)*([eE][+\-]?\d+)?\s*$"


def write_csv(table: pa.Table, sink: BinaryIO) -> None:
    """Write a table, with an apostrophe before any name or cell that would run as a formula."""
    names = _escaped(pa.array(table.column_names, pa.string())).to_pylist()
    columns = [_escaped(column) if _is_text(column.type) else column for column in table.columns]
    pyarrow.csv.write_csv(pa.table(columns, names=names), sink)


def _is_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return _is_text(kind.value_type)
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def _escaped(column: pa.ChunkedArray) -> pa.ChunkedArray:
    text = pc.cast(column, pa.large_string())
    is_formula = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER))
    return pc.if_else(is_formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)

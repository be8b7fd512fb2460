"""What JSON and Parquet would take in memory, found without parsing them. A small file can hold a great deal."""

from __future__ import annotations

import io
from collections.abc import Collection
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

CELL_BYTES = 8  # a number, or the position of a text


def json_items(data: bytes) -> int:
    """At least the number of values and keys. Python takes up to about 100 bytes for each."""
    return sum(map(data.count, (b",", b":", b"[", b"{")))


def parquet_bytes(
    source: Path | io.RawIOBase,
    metadata: pq.FileMetaData,
    limit: int,
    columns: Collection[str] | None = None,
) -> int:
    """About the bytes of these columns in memory, counted only as far as it takes to compare with ``limit``."""
    total, repeating = 0, []
    for index in range(metadata.num_columns):
        column = metadata.schema.column(index)
        if columns is not None and column.path.partition(".")[0] not in columns:
            continue
        for block in range(metadata.num_row_groups):
            chunk = metadata.row_group(block).column(index)
            total += max(chunk.total_uncompressed_size, chunk.num_values * max(column.length, CELL_BYTES))
            if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                repeating.append((chunk.num_values * chunk.total_uncompressed_size, block, index))
    # A text that repeats is stored once, so the footer only bounds what it takes. Where that bound is too
    # high, the column is read with its texts stored once, and they are counted.
    unknown = sum(bound for bound, _, _ in repeating)
    if total > limit or total + unknown <= limit:
        return total
    texts = sorted({index for _, _, index in repeating})
    file = pq.ParquetFile(source, metadata=metadata, read_dictionary=texts, pre_buffer=False)
    for bound, block, index in sorted(repeating, reverse=True):
        table = file.reader.read_row_group(block, [index], use_threads=False)
        total, unknown = total + sum(map(_text_bytes, table[0].chunks)), unknown - bound
        if total > limit or total + unknown <= limit:
            break
    return total


def _text_bytes(values: pa.Array) -> int:
    if pa.types.is_struct(values.type):
        return sum(map(_text_bytes, values.flatten()))
    if pa.types.is_nested(values.type):
        return _text_bytes(values.values)
    if pa.types.is_dictionary(values.type):
        return pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0
    return values.nbytes

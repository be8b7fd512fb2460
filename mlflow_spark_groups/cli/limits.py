"""Refuse a file that is too large to read into memory, before any of it is held there."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack.cache import megabytes
from mlflow_spark_groups.pack.sizes import CELL_BYTES, parquet_bytes

MOST_COLUMNS = 50_000
LONGEST_LINE = 1 << 24  # bytes
ROW_BYTES = 64  # the least that a row counts for: training and scoring keep several numbers for each
_PIECE = 1 << 20


def check_columns(uri: str, count: int) -> None:
    if count > MOST_COLUMNS:
        raise InputError(
            f"{uri} has {count:,} columns, and the limit is {MOST_COLUMNS:,}. Check its separator and line "
            "endings, and leave out the columns that the model does not use."
        )


def check_csv(uri: str, stream: pa.NativeFile, separators: bytes) -> None:
    """Count the bytes, lines and cells of a stream, a piece at a time."""
    size, unbroken, counts = 0, 0, np.zeros(2 + len(separators), np.int64)
    while piece := stream.read(_PIECE):
        codes = np.frombuffer(piece, np.uint8)
        found = [np.count_nonzero(codes == code) for code in b"\n\r" + separators]
        size, counts = size + len(piece), counts + found
        unbroken = 0 if any(found[:2]) else unbroken + len(piece)
        lines = int(counts[:2].max())
        if unbroken > LONGEST_LINE:
            raise InputError(
                f"Line {lines + 1} of {uri} is longer than the limit of {LONGEST_LINE >> 20} MB. "
                "Check that the file is CSV, with a line for each row."
            )
        _check_size(uri, lines, max(size, CELL_BYTES * (lines + int(counts[2:].max()))))


def check_parquet(uri: str, files: Sequence[str], columns: int) -> None:
    """``columns`` counts those of all files, because each is filled with nulls where a file lacks it."""
    rows = size = 0
    for file in files:
        metadata = pq.read_metadata(file)
        rows += sum(metadata.row_group(block).num_rows for block in range(metadata.num_row_groups))
        _check_size(uri, rows, CELL_BYTES * rows * columns)
        size += parquet_bytes(Path(file), metadata, _limit() - size)
        _check_size(uri, rows, size)


def _limit() -> int:
    return megabytes("INPUT", 4096)


def _check_size(uri: str, rows: int, size: int) -> None:
    limit = _limit()
    if rows > limit // ROW_BYTES:
        fault = f"has at least {rows:,} rows, and the limit is {limit // ROW_BYTES:,}"
    elif size > limit:
        fault = f"takes at least {-(-size >> 20):,} MB in memory, and the limit is {limit >> 20:,} MB"
    else:
        return
    raise InputError(
        f"{uri} {fault}. Split it, train on Parquet with --spark or, if this machine has the memory, "
        f"raise MLFLOW_SPARK_GROUPS_INPUT_MB from {limit >> 20}."
    )

"""Numbers and cells as a person reads them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

LONGEST_TEXT = 300
LONGEST_ERROR = 4000  # training keeps 500 characters for each candidate that failed
DIGITS = 4


def clipped(column: pa.ChunkedArray, length: int = LONGEST_TEXT) -> pa.ChunkedArray:
    """A column as text of bounded length."""
    text = pc.cast(column, pa.string())
    long = pc.greater(pc.utf8_length(text), length)
    return pc.if_else(long, pc.utf8_replace_slice(text, length, 2**31, "…"), text)


def encoded(column: pa.ChunkedArray, among: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """The distinct texts of some rows, and each row's place among them. No text is copied once for each row."""
    if column.null_count == len(column) or not among.any():
        return pa.nulls(int(among.any()), column.type), np.zeros(among.sum(), np.int8)
    chunks = column.dictionary_encode(null_encoding="encode").chunks
    codes = (
        pa.chunked_array(chunk.indices for chunk in chunks).filter(among).combine_chunks().dictionary_encode()
    )
    return chunks[-1].dictionary.take(codes.dictionary), codes.indices.to_numpy()


def number(value: float) -> str:
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if 10**DIGITS <= abs(value) < 1e12 else f"{value:.{DIGITS}g}"


def percent(share: float) -> str:
    """Two or three digits, so that a small share is not written as 0%."""
    if np.isnan(share):
        return ""
    return np.format_float_positional(100 * share, 3 if share >= 0.1 else 2, fractional=False, trim="-") + "%"

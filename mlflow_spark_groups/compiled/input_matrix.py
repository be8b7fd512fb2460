"""Feature columns as the scoring kernel reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.columns.arrays import one_chunk

# What a column held, in the order in which NumPy widens them.
NARROW, SINGLE, DOUBLE, TEXT, OTHER = range(5)
# A row's status after the kernel, where it is not 0.
DOUBTFUL = 1  # the answer may differ from the model's own by more than the promised tolerance
REFUSED = 2  # there is no answer: the model does not take the row's values, or did not compile

# By NumPy's character for a dtype.
_NUMBER_KINDS = (
    dict.fromkeys("?bBhH", NARROW) | dict.fromkeys("iIlLqQd", DOUBLE) | {"f": SINGLE, "e": OTHER, "g": OTHER}
)
_NO_TEXT = (np.zeros(0, np.uint8), np.zeros(1, np.int64))


class Inputs(NamedTuple):
    matrix: np.ndarray  # (features, rows) float64; text is a position in `text_at`
    kinds: np.ndarray
    text_letters: np.ndarray = _NO_TEXT[0]
    text_at: np.ndarray = _NO_TEXT[1]


def text_buffers(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The UTF-8 bytes of strings without nulls, and where each starts."""
    if not len(texts):
        return _NO_TEXT
    _, offsets, letters = texts.cast(pa.large_string()).buffers()
    starts = np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8)
    return np.frombuffer(letters or b"", np.uint8).copy(), starts.copy()


def read_columns(columns: Sequence[np.ndarray | pd.api.extensions.ExtensionArray], rows: int) -> Inputs:
    numbers = [
        _NUMBER_KINDS.get(column.dtype.char) if type(column) is np.ndarray else None for column in columns
    ]
    if columns and None not in numbers:
        return Inputs(np.array(columns, np.float64), np.array(numbers))
    matrix, kinds = np.empty((len(columns), rows)), np.empty(len(columns), np.int64)
    texts: list[pa.Array] = []
    for i, (column, kind) in enumerate(zip(columns, numbers, strict=True)):
        matrix[i], kinds[i] = _read_through_arrow(column, texts) if kind is None else (column, kind)
    if not texts:
        return Inputs(matrix, kinds)
    return Inputs(matrix, kinds, *text_buffers(pa.concat_arrays(texts)))


def _read_through_arrow(column: object, texts: list[pa.Array]) -> tuple[np.ndarray | float, int]:
    try:
        array = one_chunk(pa.array(column, from_pandas=True))
    except (pa.ArrowException, OverflowError):
        return np.nan, OTHER
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    kind = array.type
    if array.null_count == len(array):
        return np.nan, DOUBLE
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        first = sum(map(len, texts))
        coded = array.dictionary_encode()
        texts.append(coded.dictionary.cast(pa.large_string()))
        return coded.indices.to_numpy(zero_copy_only=False) + first, TEXT
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), DOUBLE
    return np.nan, OTHER

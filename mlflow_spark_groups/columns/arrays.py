"""Arrow and NumPy arrays: joining chunks, numbering runs, and stacking a column of arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.errors import InputError


def one_chunk(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(array, pa.ChunkedArray):
        return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    return array


def positions(sizes: np.ndarray) -> np.ndarray:
    """For runs of these sizes laid end to end, each element's position in its own run."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def stack(column: Any, name: str, shape: Sequence[int] | None = None) -> np.ndarray:
    """One row per cell. Cells may be flat or nested, and must all have ``shape`` (default: the first's)."""
    if len(column) and getattr(column[0], "ndim", 1) > 1:  # Arrow takes only flat NumPy cells
        cells = list(column)
        if odd := {np.shape(cell) for cell in cells} - {cells[0].shape}:
            raise _refusal(name, f"an array of shape {odd.pop()}", shape or cells[0].shape)
        return reshape(np.stack(cells), name, shape)
    try:
        array = one_chunk(pa.array(column))
    except pa.ArrowException as error:
        raise _refusal(name, f"something else ({error})", shape) from error
    found = []
    while is_list(array.type) and not array.null_count:
        lengths = array.value_lengths().to_numpy()
        found.append(int(lengths[0]) if len(lengths) else 0)
        if (odd_lengths := lengths[lengths != found[-1]]).size:
            raise _refusal(name, f"arrays of {found[-1]} and of {odd_lengths[0]} values", shape or found)
        array = array.flatten()
    if array.null_count:
        raise _refusal(name, "a null", shape or found or None)
    values = array.to_numpy(zero_copy_only=False)
    if values.dtype.kind not in "fiub" and len(column):
        raise _refusal(name, f"{array.type} values", shape)
    return reshape(values.reshape(len(column), *found), name, shape)


def reshape(values: np.ndarray, name: str, shape: Sequence[int] | None) -> np.ndarray:
    if shape is None or values.shape[1:] == tuple(shape):
        return values
    if len(values) and (values.ndim > 2 or math.prod(values.shape[1:]) != math.prod(shape)):
        raise _refusal(name, f"arrays of shape {values.shape[1:]}", shape)
    return values.reshape(len(values), *shape)


def _refusal(name: str, found: str, shape: Sequence[int] | None) -> InputError:
    wanted = "one shape" if shape is None else f"shape {tuple(shape)}"
    return InputError(
        f"Column {name!r} must hold numeric arrays of {wanted}, but it holds {found}. Fill, pad or drop those rows."
    )

"""Restored columns as the kernel and networks read them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mlflow_spark_groups.columns.arrays import stack
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.columns.conversion import NULLS, Array
from mlflow_spark_groups.columns.restored import Values
from mlflow_spark_groups.compiled.input_matrix import DOUBTFUL, NARROW, REFUSED, Inputs, read_columns
from mlflow_spark_groups.errors import InputError


def for_kernel(values: Values, features: Sequence[Column], rows: int) -> tuple[Inputs, np.ndarray]:
    """The kernel's inputs, and each row's status before the kernel runs."""
    scalars, narrow, status = list[Array](), [], np.zeros(rows, np.int8)
    for column in features:
        array = values.arrays[column.name]
        if column.width:
            scalars.extend(stack(array, column.name, [column.width]).T)
            continue
        if column.name in values.misfits and column.is_whole and column.pandas_dtype.itemsize < 4:
            narrow.append(len(scalars))  # one row's null must not change the arithmetic for the others
        if column.type in ("any", "string") and array.dtype.kind in "OU":
            # The kernel reads every null as NaN, but scikit-learn takes None and pd.NA for values.
            nulls = [
                row for row in np.flatnonzero(pd.isna(array)).tolist() if not isinstance(array[row], float)
            ]
            status[nulls] = REFUSED if column.null in NULLS else np.maximum(status[nulls], DOUBTFUL)
        scalars.append(array)
    inputs = read_columns(scalars, rows)
    if narrow:
        inputs.kinds[narrow] = NARROW
    return inputs, status


def stacked(values: Array, name: str) -> Array:
    """A column of arrays as one array. Where they differ or are not numbers, each model judges its own."""
    try:
        return values if values.dtype.kind in "fiub" else stack(values, name)
    except InputError:
        return values

"""Finding the rows that a model refuses, for ``on_error="null"``."""

from __future__ import annotations

from collections.abc import Callable
from traceback import walk_tb

import numpy as np
import pandas as pd

from mlflow_spark_groups.columns.arrays import stack
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.columns.conversion import Array, dense_vectors
from mlflow_spark_groups.errors import GroupsError, InputError, ScoringError

REMEDY = "Fill or drop such rows, or pass on_error='null' to give them a null."
_NOT_ABOUT_ROWS = (ImportError, MemoryError, NameError, NotImplementedError, OSError, SystemError)
# The libraries raise a plain RuntimeError or ValueError for these, so only the words tell.
_FAULT_WORDS = (
    "CUDA error",  # after which every call fails, whatever its rows
    "out of memory",
    "can't allocate memory",
    "feature names should match",
    "feature_names mismatch",
    "columns are missing",
)


def is_refusal(error: BaseException) -> bool:
    """Whether the values in a model's rows can explain an error, as opposed to its code or the machine."""
    if isinstance(error, _NOT_ABOUT_ROWS):
        return False
    if isinstance(error, GroupsError) and not isinstance(error, InputError | ScoringError):
        return False
    if any(words in str(error) for words in _FAULT_WORDS):
        return False
    if isinstance(error, KeyError) and any(
        frame.f_code is pd.DataFrame.__getitem__.__code__ for frame, _ in walk_tb(error.__traceback__)
    ):  # a missing column, as opposed to a value that a lookup lacks
        return False
    if isinstance(error, AttributeError):
        # None.lower() is about a value. A model that lacks an attribute is from another library version.
        return bool(error.name) and (pd.api.types.is_scalar(error.obj) or isinstance(error.obj, pd.Series))
    return error.__cause__ is None or is_refusal(error.__cause__)


def refused_positions(span: slice, accepts: Callable[[slice], bool]) -> list[int]:
    """The positions that are refused even alone. Every other one is in exactly one call that is accepted.

    The stretch that is tried halves after a refusal and doubles after an answer. One bad row among n so takes
    about 3 log n calls, and n bad rows take about n, half of what plain bisection would.
    """
    refused, start, size = [], span.start, span.stop - span.start
    while size := min(size, span.stop - start):
        if accepts(slice(start, start + size)):
            start, size = start + size, 2 * size
        elif size > 1:
            size //= 2
        else:
            refused.append(start)
            start += 1
    return refused


def replace_misshapen(values: Array, column: Column) -> tuple[Array, list[int]]:
    """A column of vectors with stand-ins for those that do not fit its matrix, and the rows that held them."""
    values, width = dense_vectors(values), column.width or 0

    def is_misshapen(cell: Array) -> bool:
        takes_nulls = column.spread  # they become NaN, which the model judges
        if not pd.api.types.is_list_like(cell):
            return pd.isna(cell) and not takes_nulls
        return len(cell) != width or (not takes_nulls and any(element is None for element in cell))

    try:
        stack(values, column.name, [width])
        return values, []
    except InputError:
        is_odd = np.fromiter(map(is_misshapen, values), bool, len(values))
    rows = np.flatnonzero(is_odd).tolist()
    if is_odd.all():
        return np.fromiter((np.zeros(width) for _ in rows), object, len(rows)), rows
    # A copy of a sound vector stands in, so that the column keeps its dtype.
    return values.take(np.where(is_odd, is_odd.argmin(), np.arange(len(values)))), rows

"""What the parts of the scoring kernel share.

A tile is some of one group's rows as a small float64 table, column by column.
"""

import numpy as np

from mlflow_spark_groups.compiled.jit import helper

Array = np.ndarray
LANES = 8  # rows that descend a tree together


@helper()
def span_of(rows: int) -> int:
    """A column's room: an odd number of whole lanes, so that columns do not evict each other from the cache."""
    return ((rows + LANES - 1) // LANES | 1) * LANES


@helper()
def search(keys: Array, start: int, count: int, value: float) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        if keys[start + middle] < value:
            low = middle + 1
        else:
            high = middle
    return low if low < count and keys[start + low] == value else -1

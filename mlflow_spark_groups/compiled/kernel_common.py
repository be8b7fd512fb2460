"""What the parts of the scoring kernel share.

A tile is some of one group's rows as a small float64 table, column by column.
"""

import numpy as np

from mlflow_spark_groups.compiled import layout as at
from mlflow_spark_groups.compiled.jit import LANES, helper

Array = np.ndarray


@helper()
def span_of(rows: int) -> int:
    """A column's room: an odd number of whole lanes, so that columns do not evict each other from the cache."""
    return ((rows + LANES - 1) // LANES | 1) * LANES


@helper(boundscheck=True)
def tree_code(code: Array) -> tuple[int, int, int, int, int]:
    """Where the head's sources start; the leaf width, nodes and splits; and where the trees' sizes start."""
    sources = code[at.HEAD_CODE] + 1
    header = sources + code[sources - 1]
    return sources, code[header], code[header + 1], code[header + 2], header + 3


@helper(boundscheck=True)
def tree_numbers(code: Array) -> tuple[int, int, int]:
    """Where the thresholds, the leaves' values and the sets start."""
    _, leaf_width, n_nodes, n_splits, _ = tree_code(code)
    thresholds = code[at.HEAD_NUMBERS] + at.BASE + code[at.SCORES]
    return thresholds, thresholds + n_splits, thresholds + n_splits + (n_nodes - n_splits) * leaf_width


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

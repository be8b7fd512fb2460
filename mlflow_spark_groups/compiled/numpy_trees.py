"""The kernels' two loops over the nodes of trees, as operations on whole arrays.

Uncompiled, those loops would be slower than the models' own ``predict``. These stand in for them, and give the
same bits.
"""

import numpy as np

from mlflow_spark_groups.columns.arrays import positions
from mlflow_spark_groups.compiled import layout as at
from mlflow_spark_groups.compiled.kernel_common import Array, span_of, tree_code, tree_numbers

_WALKS = 1 << 14  # pairs of a tree and a row that descend together


def lay_out_trees(stored: Array, numbers: Array, nodes: Array, scratch: Array) -> bool:
    code, count = np.asarray(stored, np.int64), stored[at.TREES]
    sources, leaf_width, n_nodes, n_splits, sizes_at = tree_code(stored)
    thresholds, leaves, sets = tree_numbers(stored)
    if count < 0 or leaf_width < 1 or not 0 <= n_splits < n_nodes == len(nodes) or sets > len(numbers):
        return False
    ends = np.cumsum([sizes_at, count, count, n_nodes, n_splits, n_splits, n_splits])
    sizes, outputs, feature, flags, to_left, to_right = np.split(code, ends)[1:-1]
    splits, tips = np.flatnonzero(feature >= 0), np.flatnonzero(feature < 0)
    if ends[-1] > len(code) or sizes.min() < 1 or sizes.sum() != n_nodes or len(splits) != n_splits:
        return False
    roots, tree = np.cumsum(sizes) - sizes, np.repeat(np.arange(count), sizes)
    children = splits + np.array([to_left, to_right])
    if not (
        ((outputs >= 0) & (outputs <= stored[at.SCORES] - leaf_width)).all()
        and feature.max() < stored[sources - 1]
        and ((splits < children) & (children < (roots + sizes)[tree[splits]])).all()
        and (np.bincount(np.append(children, roots), minlength=n_nodes) == 1).all()
    ):
        return False
    has_set = flags & at.CATEGORICAL > 0
    values = numbers[thresholds:leaves].copy()
    values[has_set] += sets
    starts = values[has_set]
    if not ((starts >= sets) & (starts < len(numbers))).all():
        return False
    if not (((members := numbers[starts.astype(int)]) >= 0) & (members < len(numbers) - starts)).all():
        return False

    place = np.arange(n_nodes)
    left = roots[tree[splits]] + 1 + 2 * positions(np.bincount(tree[splits]))
    place[children] = left, left + 1
    leaf_starts = np.arange(leaves, sets, leaf_width)
    for name, of_splits, of_leaves in (
        ("value", values, numbers[leaf_starts] if leaf_width == 1 else leaf_starts),
        ("left", left, place[tips]),
        ("column", code[sources + feature[splits]] * 4 + (flags & 3), stored[at.WIDTH] * 4),
    ):
        nodes[name][place[splits]], nodes[name][place[tips]] = of_splits, of_leaves
    depths, reached, level, below = np.zeros(count, np.int64), roots, 0, nodes["left"].astype(np.int64)
    while len(reached := below[reached[below[reached] != reached]]):
        level += 1
        depths[tree[reached]], reached = level, np.concatenate([reached, reached + 1])
    depths[tree[splits[has_set]]] = -1
    np.asarray(stored)[ends[2] : ends[2] + count] = depths
    return True


def _in_sets(numbers: Array, starts: Array, x: Array) -> Array:
    """A binary search for each value in its own set."""
    low, last = starts + 1, len(numbers) - 1
    high = end = low + numbers[starts].astype(np.int64)
    while (searching := low < high).any():
        middle = (low + high) >> 1
        is_above = numbers[np.minimum(middle, last)] < x
        low, high = np.where(searching & is_above, middle + 1, low), np.where(is_above, high, middle)
    return (low < end) & (numbers[np.minimum(low, last)] == x)


def add_leaves(
    code: Array,
    numbers: Array,
    nodes: Array,
    table: Array,
    rows: int,
    has_missing: bool,
    scores: Array,
    reached: Array,
) -> None:
    span, count, (_, leaf_width, _, _, sizes_at) = span_of(rows), code[at.TREES], tree_code(code)
    sizes, outputs, depths = np.asarray(code[sizes_at : sizes_at + 3 * count], np.int64).reshape(3, count)
    roots, single = np.cumsum(sizes) - sizes, numbers[code[at.HEAD_NUMBERS] + at.FLOAT32] != 0
    value, left, column = nodes["value"].copy(), nodes["left"].astype(int), nodes["column"].astype(int)
    offset, has_sets, together = (column >> 2) * span, depths.min() < 0, _WALKS // rows + 1
    sums = scores[: code[at.SCORES] * span].reshape(-1, span)[:, :rows]
    for first in range(0, count, together):
        place = np.repeat(roots[first : first + together, None], rows, axis=1)
        while True:
            x = table[offset[place] + np.arange(rows)]
            right = x > value[place]
            if has_sets:
                by_set = column[place] & at.CATEGORICAL > 0
                right[by_set] = ~_in_sets(numbers, value[place[by_set]].astype(int), x[by_set])
            if has_missing:
                right = np.where(np.isnan(x), column[place] & at.MISSING_RIGHT > 0, right)
            if np.array_equal(below := left[place] + right, place):
                break
            place = below
        found = value[place][:, None]
        if leaf_width > 1:
            found = numbers[found.astype(int) + np.arange(leaf_width)[:, None]]
        for output, terms in zip(outputs[first:].tolist(), found, strict=False):
            total = sums[output : output + leaf_width] + terms
            sums[output : output + leaf_width] = total.astype(np.float32) if single else total

"""The scoring kernel's walk down trees."""

import numpy as np
from numba import uint64

from mlflow_spark_groups.compiled import layout as at
from mlflow_spark_groups.compiled.jit import helper, registers, window
from mlflow_spark_groups.compiled.kernel_common import LANES, Array, search, span_of

SHALLOW = 7  # levels that are walked without asking whether every row has reached its leaf


@helper()
def _child(nodes: Array, place: int, table: Array, span: int, lane: int) -> int:
    node = nodes[place]
    x = table[uint64(node.column >> 2) * uint64(span) + uint64(lane)]
    return uint64(node.left) + uint64(x > node.value)


@helper()
def _descend(nodes: Array, root: int, depth: int, table: Array, span: int, reached: Array) -> None:
    """Take LANES rows down one tree together. The loop has no branch, so the processor overlaps them."""
    place = registers(LANES)
    for lane in range(LANES):
        place[lane] = root
    for _ in range(min(depth, SHALLOW)):
        for lane in range(LANES):
            place[lane] = _child(nodes, place[lane], table, span, lane)
    for _ in range(SHALLOW, depth):
        moved = uint64(0)
        for lane in range(LANES):
            below = _child(nodes, place[lane], table, span, lane)
            moved, place[lane] = moved | (below ^ place[lane]), below
        if not moved:
            break
    for lane in range(LANES):
        reached[lane] = place[lane]


@helper()
def _descend_general(
    nodes: Array, root: int, numbers: Array, table: Array, span: int, reached: Array
) -> None:
    """Like `_descend`, for rows that may have missing values and trees that may split on categories."""
    for lane in range(LANES):
        reached[lane] = root
    moved = True
    while moved:
        moved = False
        for lane in range(LANES):
            node = nodes[reached[lane]]
            x = table[uint64(node.column >> 2) * uint64(span) + uint64(lane)]
            right = x > node.value
            if node.column & at.CATEGORICAL:
                right = x == x and search(numbers, int(node.value) + 1, int(numbers[int(node.value)]), x) < 0
            below = uint64(node.left) + uint64(right | ((x != x) & (node.column & at.MISSING_RIGHT != 0)))
            moved, reached[lane] = moved | (below != reached[lane]), below


@helper()
def add_trees(
    code: Array, numbers: Array, nodes: Array, table: Array, rows: int, scores: Array, reached: Array
) -> None:
    """Tree by tree, in the model's own order, so that sums round and ties fall as they do there."""
    span, count, sources = span_of(rows), code[at.TREES], code[at.HEAD_CODE] + 1
    header, has_missing = sources + code[sources - 1], False
    leaf_width, sizes, root = code[header], header + 3, 0
    single = numbers[code[at.HEAD_NUMBERS] + at.FLOAT32] != 0
    for source in range(sources, header):
        for x in window(table, code[source] * span, rows):
            has_missing |= x != x
    stops = window(table, code[at.WIDTH] * span, span)
    for row in range(span):
        stops[row] = -np.inf
    for tree in range(count):
        output, depth = code[sizes + count + tree], code[sizes + 2 * count + tree]
        for first in range(0, rows, LANES):
            lanes, ends = window(table, first, len(table) - first), window(reached, first, LANES)
            if has_missing or depth < 0:
                _descend_general(nodes, root, numbers, lanes, span, ends)
            else:
                _descend(nodes, root, depth, lanes, span, ends)
        for k in range(leaf_width):
            sums = window(scores, (output + k) * span, rows)
            for row in range(rows):
                value = nodes[reached[row]].value
                total = sums[row] + (value if leaf_width == 1 else numbers[uint64(int(value) + k)])
                sums[row] = np.float32(total) if single else total
        root += code[sizes + tree]

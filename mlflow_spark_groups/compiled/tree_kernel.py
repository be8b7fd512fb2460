"""The scoring kernel's walk down trees."""

import numpy as np

from mlflow_spark_groups.compiled import layout as at
from mlflow_spark_groups.compiled import numpy_trees
from mlflow_spark_groups.compiled.jit import LANES, helper, prefetch, registers, unsigned, window
from mlflow_spark_groups.compiled.kernel_common import Array, search, span_of, tree_code

SHALLOW = 7  # levels that are walked without asking whether every row has reached its leaf
# With up to FEW_ROWS, walking one tree at a time waits on memory. So up to WALKS pairs of a tree and a row go together.
FEW_ROWS, WALKS = 16, 256


@helper()
def _child(nodes: Array, place: int, table: Array, span: int, lane: int) -> int:
    node = nodes[place]
    x = table[unsigned(node.column >> 2) * unsigned(span) + unsigned(lane)]
    return unsigned(node.left) + unsigned(x > node.value)


@helper()
def _descend(nodes: Array, root: int, depth: int, table: Array, span: int, reached: Array) -> None:
    """Take LANES rows down one tree together. The loop has no branch, so the processor overlaps them."""
    place = registers()
    for lane in range(LANES):
        place[lane] = root
    for _ in range(min(depth, SHALLOW)):
        for lane in range(LANES):
            place[lane] = _child(nodes, place[lane], table, span, lane)
    for _ in range(SHALLOW, depth):
        moved = unsigned(0)
        for lane in range(LANES):
            below = _child(nodes, place[lane], table, span, lane)
            moved, place[lane] = moved | (below ^ place[lane]), below
        if not moved:
            break
    for lane in range(LANES):
        reached[lane] = place[lane]


@helper()
def _child_general(nodes: Array, place: int, numbers: Array, table: Array, span: int, lane: int) -> int:
    """Like `_child`, for rows that may have missing values and trees that may split on categories."""
    node = nodes[place]
    x = table[unsigned(node.column >> 2) * unsigned(span) + unsigned(lane)]
    right = x > node.value
    if node.column & at.CATEGORICAL:
        right = x == x and search(numbers, int(node.value) + 1, int(numbers[int(node.value)]), x) < 0
    return unsigned(node.left) + unsigned(right | ((x != x) & (node.column & at.MISSING_RIGHT != 0)))


@helper()
def _descend_together(
    nodes: Array, numbers: Array, table: Array, span: int, rows: int, is_plain: bool, depth: int, walks: Array
) -> None:
    """Move each walk from a root to its leaf, all by one level at a time. Walk ``i`` is that of row ``i % rows``."""
    # Small trees are read almost whole, so those of the next program are fetched meanwhile, at the pace of memory.
    ahead, pace = len(nodes), 2 if len(nodes) <= 4 * len(walks) * depth else 0
    for _ in range(depth):
        moved, row = unsigned(0), 0
        for walk in range(len(walks)):
            place = walks[walk]
            if is_plain:
                below = _child(nodes, place, table, span, row)
            else:
                below = _child_general(nodes, place, numbers, table, span, row)
            ahead += pace
            prefetch(nodes, unsigned(ahead) if pace else below)
            moved, walks[walk] = moved | (below ^ place), below
            row = 0 if row + 1 == rows else row + 1
        if not moved:
            break


@helper(uncompiled=numpy_trees.add_leaves)
def _add_leaves(
    code: Array,
    numbers: Array,
    nodes: Array,
    table: Array,
    rows: int,
    has_missing: bool,
    scores: Array,
    reached: Array,
) -> None:
    """Adds them tree by tree, in the model's own order, so that sums round and ties fall as they do there."""
    span, count, root = span_of(rows), code[at.TREES], 0
    _, leaf_width, _, _, start = tree_code(code)
    sizes, outputs = window(code, start, count), window(code, start + count, count)
    depths = window(code, start + 2 * count, count)
    single = numbers[code[at.HEAD_NUMBERS] + at.FLOAT32] != 0
    together = WALKS // rows if rows <= FEW_ROWS else 1
    for first in range(0, count, together):
        trees, is_plain, depth = min(together, count - first), not has_missing, 0
        for tree in range(first, first + trees):
            is_plain &= depths[tree] >= 0
            depth = max(depth, depths[tree] if depths[tree] >= 0 else sizes[tree])
        if is_plain and rows > FEW_ROWS:
            for row in range(0, rows, LANES):
                _descend(
                    nodes,
                    root,
                    depth,
                    window(table, row, len(table) - row),
                    span,
                    window(reached, row, LANES),
                )
            root += sizes[first]
        else:
            for tree in range(trees):
                walks = window(reached, tree * rows, rows)
                for row in range(rows):
                    walks[row] = root
                root += sizes[first + tree]
            # Of one tree's many rows, a few at a time, so that one long path does not hold up all the others.
            stretch = trees * rows if rows <= FEW_ROWS else LANES
            for row in range(0, trees * rows, stretch):
                walks = window(reached, row, min(stretch, trees * rows - row))
                lanes = window(table, row, len(table) - row)
                _descend_together(nodes, numbers, lanes, span, rows, is_plain, depth, walks)
        for tree in range(trees):
            walks = window(reached, tree * rows, rows)
            for k in range(leaf_width):
                sums = window(scores, (outputs[first + tree] + k) * span, rows)
                for row in range(rows):
                    value = nodes[walks[row]].value
                    total = sums[row] + (value if leaf_width == 1 else numbers[unsigned(int(value) + k)])
                    sums[row] = np.float32(total) if single else total


@helper()
def add_trees(
    code: Array, numbers: Array, nodes: Array, table: Array, rows: int, scores: Array, reached: Array
) -> None:
    span, sources, has_missing = span_of(rows), code[at.HEAD_CODE] + 1, False
    for source in window(code, sources, code[sources - 1]):
        column = window(table, source * span, rows)
        for row in range(rows):
            has_missing |= column[row] != column[row]
    stops = window(table, code[at.WIDTH] * span, span)
    for row in range(span):
        stops[row] = -np.inf
    _add_leaves(code, numbers, nodes, table, rows, has_missing, scores, reached)

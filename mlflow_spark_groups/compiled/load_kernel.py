"""The kernel that checks stored programs and lays their trees out for scoring.

The scoring kernel reads memory without bounds checks, so every position that it will use is checked here.
"""

import numpy as np

from mlflow_spark_groups.compiled import layout as at
from mlflow_spark_groups.compiled import numpy_trees
from mlflow_spark_groups.compiled.jit import helper
from mlflow_spark_groups.compiled.kernel_common import tree_code, tree_numbers
from mlflow_spark_groups.compiled.program import Link, Op

# Siblings are adjacent, so a step down is `left + (x > value)` and needs no branch. `column` is a table
# column times four, plus the split's flags. A leaf is its own left child and reads a column of -inf; its
# value is the leaf's, or where the leaf's values start if it has several.
NODE = np.dtype([("value", np.float64), ("left", np.uint32), ("column", np.uint32)], align=True)


@helper(boundscheck=True)
def check_steps(code: np.ndarray, n_numbers: int, n_words: int) -> bool:
    width, position, used = code[at.INPUTS], at.HEADER, 0
    sound = width >= 0
    for _ in range(code[at.STEPS]):
        op, flag = code[position + at.STEP_OP], code[position + at.STEP_FLAG]
        sources, values = code[position + at.STEP_SOURCES], code[position + at.STEP_VALUES]
        words = code[position + at.STEP_WORDS]
        if op < 0 or op > Op.SIGMOID or flag < 0 or sources < 0 or values < 0 or words < 0:
            return False
        position += at.STEP_HEADER
        for source in code[position : position + sources]:
            sound &= 0 <= source < width
        if op <= Op.AS_MISSING:
            sound &= values == sources
        elif op == Op.LOOKUP:
            sound &= sources == 1 and values >= 2 and (words == 0 or values == words + 2)
        elif op == Op.ONE_HOT:
            sound &= sources == 1
            width += flag - 1
        elif op == Op.DENSE:
            sound &= values == flag * (sources + 1)
            width += flag - sources
        width += 0 if op == Op.REQUIRE else sources
        position, used, n_words = position + sources, used + values, n_words - words
    sound &= position == code[at.HEAD_CODE] and used == code[at.HEAD_NUMBERS] and n_words >= 0
    sources, scores, link = code[position], code[at.SCORES], code[at.LINK]
    for source in code[position + 1 : position + 1 + sources]:
        sound &= 0 <= source < width
    weights = 0 if code[at.TREES] or link == Link.SOURCES else sources * scores
    sound &= 0 <= sources < len(code) - position and width == code[at.WIDTH] and 0 <= link <= Link.SOURCES
    sound &= (link != Link.SOURCES or sources == scores) and (link < Link.NEAREST or n_words == 1)
    return sound and scores > 0 and used + at.BASE + scores + weights <= n_numbers


@helper(uncompiled=numpy_trees.lay_out_trees, boundscheck=True)
def lay_out_trees(code: np.ndarray, numbers: np.ndarray, nodes: np.ndarray, scratch: np.ndarray) -> bool:
    sources, leaf_width, n_nodes, n_splits, sizes = tree_code(code)
    thresholds, leaves, sets = tree_numbers(code)
    count = code[at.TREES]
    features = sizes + 2 * count
    flags = features + n_nodes
    if count < 0 or leaf_width < 1 or not 0 <= n_splits < n_nodes or sets > len(numbers):
        return False
    place, level = scratch[0], scratch[1]  # of each stored node
    for stored in range(n_nodes):
        place[stored] = level[stored] = 0
    root = split = leaf = 0
    for tree in range(count):
        end, output = root + code[sizes + tree], code[sizes + count + tree]
        if end <= root or not 0 <= output <= code[at.SCORES] - leaf_width:
            return False
        place[root], free, depth, has_sets = root, root + 1, 0, False
        for stored in range(root, end):
            node, feature = nodes[place[stored]], code[features + stored]
            if stored > root and place[stored] == 0:
                return False
            if feature < 0:
                start = leaves + leaf * leaf_width
                node.value = numbers[start] if leaf_width == 1 else start
                node.left, node.column = place[stored], code[at.WIDTH] * 4
                leaf += 1
                continue
            flag = code[flags + split] & 3
            left, right = stored + code[flags + n_splits + split], stored + code[flags + 2 * n_splits + split]
            if feature >= code[sources - 1] or min(left, right) <= stored or max(left, right) >= end:
                return False
            if left == right or place[left] or place[right]:
                return False
            node.value = numbers[thresholds + split]
            if flag & at.CATEGORICAL:
                node.value, has_sets = node.value + sets, True
                if not (node.value >= sets and 0 <= numbers[int(node.value)] < len(numbers) - node.value):
                    return False
            node.left, node.column = free, code[sources + feature] * 4 + flag
            place[left], place[right] = free, free + 1
            level[left] = level[right] = level[stored] + 1
            free, split, depth = free + 2, split + 1, max(depth, level[left])
        # The stored features are not needed again, so their room holds each tree's depth, or -1 if it has sets.
        code[features + tree] = -1 if has_sets else depth
        root = end
    return root == n_nodes and split == n_splits


def load(
    code: np.ndarray,
    code_at: np.ndarray,
    numbers: np.ndarray,
    numbers_at: np.ndarray,
    words_at: np.ndarray,
    nodes: np.ndarray,
    nodes_at: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    """Check each program of a bank, and fill in ``nodes``."""
    for slot in range(len(code_at) - 1):
        slot_code = code[code_at[slot] : code_at[slot + 1]]
        slot_numbers = numbers[numbers_at[slot] : numbers_at[slot + 1]]
        if len(slot_code) == 0:
            continue
        if not check_steps(slot_code, len(slot_numbers), words_at[slot + 1] - words_at[slot]):
            return False
        if slot_code[at.TREES] and not lay_out_trees(
            slot_code, slot_numbers, nodes[nodes_at[slot] : nodes_at[slot + 1]], scratch
        ):
            return False
    return True

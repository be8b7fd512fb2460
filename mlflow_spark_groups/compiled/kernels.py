"""The kernel that scores the rows of many groups, each with its own program.

It copies a tile of one group's rows into a small row-major table, runs the steps, then the head.
"""

import math

import numpy as np
from numba import uint64

from mlflow_spark_groups.compiled import layout as at
from mlflow_spark_groups.compiled.inputs import DOUBLE, DOUBTFUL, REFUSED, SINGLE, TEXT
from mlflow_spark_groups.compiled.jit import helper, kernel
from mlflow_spark_groups.compiled.program import Link, Op, Require, Rounding

Array = np.ndarray
WALKS = 2048  # (row, tree) pairs that descend together
TABLE = 1 << 16  # cells in a tile, so that it stays in the processor's cache
TOLERANCE = 1e-9


@helper
def _search(keys: Array, start: int, count: int, value: float) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        if keys[start + middle] < value:
            low = middle + 1
        else:
            high = middle
    return low if low < count and keys[start + low] == value else -1


@helper
def _search_words(letters: Array, word_at: Array, first: int, count: int, text: Array) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        start = word_at[first + middle]
        length = word_at[first + middle + 1] - start
        order = length - len(text)
        for i in range(min(length, len(text))):
            if letters[start + i] != text[i]:
                order = np.int64(letters[start + i]) - np.int64(text[i])
                break
        if order == 0:
            return middle
        if order < 0:
            low = middle + 1
        else:
            high = middle
    return -1


@helper
def _apply(op: int, x: float, value: float) -> float:
    if op == Op.SUBTRACT:
        return x - value
    if op == Op.DIVIDE:
        return x / value
    if op == Op.ADD:
        return x + value
    if op == Op.MULTIPLY:
        return x * value
    if op == Op.AT_LEAST:
        return value if x < value else x
    if op == Op.AT_MOST:
        return value if x > value else x
    if op == Op.FILL:
        return value if x != x else x
    if op == Op.AS_MISSING:
        return np.nan if x == value else x
    if op == Op.IS_MISSING:
        return 1.0 if x != x else 0.0
    return x


@helper
def _run_steps(
    code: Array,
    numbers: Array,
    words: tuple[Array, Array, int],
    texts: tuple[Array, Array],
    table: Array,
    rows: int,
    kinds: Array,
    status: Array,
) -> None:
    letters, word_at, first_word = words
    text_letters, text_at = texts
    stride, width, position, values = code[at.WIDTH] + 1, np.int64(code[at.INPUTS]), at.HEADER, 0
    for _ in range(code[at.STEPS]):
        op, flag = code[position + at.STEP_OP], code[position + at.STEP_FLAG]
        count, n_values = code[position + at.STEP_SOURCES], code[position + at.STEP_VALUES]
        n_words, sources = code[position + at.STEP_WORDS], position + at.STEP_HEADER
        kind, any_single = 0, False
        for j in range(count):
            kind = max(kind, kinds[code[sources + j]])
            any_single |= kinds[code[sources + j]] == SINGLE
        by_type = op == Op.REQUIRE and flag == Require.NOT_FLOAT32
        if any_single if by_type else kind > (TEXT if n_words else DOUBLE):
            for row in range(rows):
                status[row] = REFUSED
            return
        made = 0 if op == Op.REQUIRE else flag if op == Op.ONE_HOT else count
        single = op == Op.TO_FLOAT32 or (op <= Op.FILL and flag != Rounding.NONE and kind == SINGLE)
        for j in range(made):
            kinds[width + j] = SINGLE if single else DOUBLE
        for j in range(0 if by_type else count):
            source = code[sources + j]
            if op == Op.REQUIRE:
                for row in range(rows):
                    x = table[uint64(row * stride + source)]
                    if x - x != 0 and flag & (Require.NOT_NAN if x != x else Require.NOT_INFINITE):
                        status[row] = REFUSED
            elif op == Op.ONE_HOT:
                for row in range(rows):
                    for k in range(flag):
                        table[row * stride + width + k] = table[row * stride + source] == k
            elif op == Op.LOOKUP:
                n_keys = (n_values - 2) >> 1
                for row in range(rows):
                    x = table[row * stride + source]
                    if x != x:
                        found = -2
                    elif not n_words:
                        found = _search(numbers, values + 2 + n_keys, n_keys, x)
                    elif kind == TEXT:
                        text = text_letters[text_at[int(x)] : text_at[int(x) + 1]]
                        found = _search_words(letters, word_at, first_word, n_words, text)
                    else:
                        found, status[row] = -1, REFUSED
                    table[row * stride + width] = numbers[values + 2 + found]
                    if numbers[values + 2 + found] == np.inf:
                        status[row] = REFUSED
            else:
                value = numbers[values + j] if op <= Op.AS_MISSING else 0.0
                if single and flag == Rounding.BOTH:
                    value = np.float64(np.float32(value))
                for row in range(rows):
                    x = _apply(op, table[uint64(row * stride + source)], value)
                    table[uint64(row * stride + width + j)] = np.float32(x) if single else x
        width, position, values, first_word = (
            width + made,
            sources + count,
            values + n_values,
            first_word + n_words,
        )


@helper
def _descend(node: np.void, cell: int, table: Array, numbers: Array) -> int:
    x = table[uint64(cell + (node.column >> 2))]
    right = x > node.value
    if node.column & at.CATEGORICAL:
        members = int(node.value)
        right = x == x and _search(numbers, members + 1, int(numbers[members]), x) < 0
    return uint64(node.left) + uint64(right | ((x != x) & (node.column & at.MISSING_RIGHT != 0)))


@helper
def _add_trees(
    code: Array, numbers: Array, nodes: Array, table: Array, rows: int, scores: Array, work: Array
) -> None:
    """Walk many (row, tree) pairs a few levels at a time, so that their memory reads overlap."""
    stride, count, n_scores = code[at.WIDTH] + 1, code[at.TREES], code[at.SCORES]
    header = code[at.HEAD_CODE] + 1 + code[code[at.HEAD_CODE]]
    leaf_width, sizes = code[header], header + 3
    place, cell, walking = work[0], work[1], work[2]
    root, together, single = 0, WALKS // rows, numbers[code[at.HEAD_NUMBERS] + at.FLOAT32] != 0
    for first in range(0, count, together):
        last, active = min(first + together, count), 0
        for tree in range(first, last):
            for row in range(rows):
                place[uint64(active)], cell[uint64(active)], walking[uint64(active)] = (
                    root,
                    row * stride,
                    active,
                )
                active += 1
            root += code[sizes + tree]
        while active:
            left = 0
            for i in range(active):
                pair = walking[uint64(i)]
                node = _descend(nodes[place[pair]], cell[pair], table, numbers)
                node = _descend(nodes[node], cell[pair], table, numbers)
                place[pair], walking[uint64(left)] = node, pair
                left += nodes[node].left != node
            active = left
        for tree in range(first, last):  # in the model's own order, so that ties fall the same way
            output = code[sizes + count + tree]
            for row in range(rows):
                value = nodes[place[uint64((tree - first) * rows + row)]].value
                if leaf_width == 1:
                    value += scores[uint64(row * n_scores + output)]
                    scores[uint64(row * n_scores + output)] = np.float32(value) if single else value
                else:
                    for k in range(leaf_width):
                        scores[uint64(row * n_scores + output + k)] += numbers[uint64(int(value) + k)]


@helper
def _answer(
    link: int, scores: Array, cutoff: float, error: float, labels: Array, proba: bool, out: Array
) -> int:
    """Turn one row's scores into its answer, and give its status."""
    count, best, runner_up = len(scores), 0, -np.inf
    for k in range(1, count):
        runner_up = max(runner_up, min(scores[k], scores[best]))
        if scores[k] > scores[best]:
            best = k
    if link < Link.SHARES:
        top, total = scores[best] if link == Link.NORMALISED_EXP else 0.0, 0.0
        for k in range(count):
            out[k] = 1 / (1 + math.exp(-scores[k])) if link == Link.SIGMOID else math.exp(scores[k] - top)
            total += out[k]
        for k in range(count if link == Link.NORMALISED_EXP else 0):
            out[k] /= total
        return DOUBTFUL if error > TOLERANCE else 0
    if not proba:
        if count == 1 and link != Link.SHARES:
            best, runner_up = np.int64(scores[0] > cutoff), cutoff
        out[0] = labels[best]
        return DOUBTFUL if abs(scores[min(best, count - 1)] - runner_up) < error else 0
    if link == Link.VOTE:
        return REFUSED
    total, top = 0.0, scores[best]
    for k in range(count):
        if link == Link.SOFTMAX:
            scores[k] = math.exp(scores[k] - top)
        elif link != Link.SHARES:
            scores[k] = 1 / (1 + math.exp(-scores[k]))
        total += scores[k]
    for k in range(len(out)):
        out[k] = 0.0
    if link == Link.LOGISTIC:
        out[labels[0]], out[labels[1]] = 1 - total, total
    else:
        for k in range(count):
            out[labels[k]] = scores[k] if link == Link.SHARES else scores[k] / total
    return REFUSED if link == Link.ONE_VS_REST and total == 0 else 0


@kernel()
def score(
    bank: tuple[Array, ...],
    inputs: tuple[Array, ...],
    order: Array,
    starts: Array,
    slots: Array,
    proba: bool,
    out: Array,
    out_status: Array,
) -> None:
    """Score rows ``order[starts[i]:starts[i + 1]]`` with program ``slots[i]``, for each ``i``."""
    (
        all_code,
        code_at,
        all_numbers,
        numbers_at,
        letters,
        word_at,
        words_at,
        nodes,
        nodes_at,
        labels,
        label_set,
    ) = bank
    matrix, input_kinds, text_letters, text_at = inputs
    widest = most_scores = 0
    for slot in slots:
        if code_at[slot + 1] > code_at[slot]:
            widest = max(widest, all_code[code_at[slot] + at.WIDTH] + 1)
            most_scores = max(most_scores, all_code[code_at[slot] + at.SCORES])
    tile = max(1, min(WALKS, starts[-1] - starts[0], TABLE // (widest + most_scores + 1)))
    table, scores = np.empty(tile * widest, np.float64), np.empty(tile * most_scores, np.float64)
    kinds, status = np.empty(widest, np.int64), np.empty(tile, np.int64)
    work, errors = np.empty((3, WALKS), np.uint32), np.empty(tile, np.float64)

    for i in range(len(slots)):
        slot = slots[i]
        code = all_code[code_at[slot] : code_at[slot + 1]]
        if len(code) == 0:
            for j in range(starts[i], starts[i + 1]):
                out_status[order[j]] = REFUSED
            continue
        numbers = all_numbers[numbers_at[slot] : numbers_at[slot + 1]]
        stride, n_scores, head = code[at.WIDTH] + 1, code[at.SCORES], code[at.HEAD_NUMBERS]
        sources = code[at.HEAD_CODE] + 1
        n_sources, own_labels = code[sources - 1], labels[label_set[slot]]
        for first in range(starts[i], starts[i + 1], tile):
            rows = min(tile, starts[i + 1] - first)
            for column in range(len(input_kinds)):
                kinds[column] = input_kinds[column]
                for row in range(rows):
                    table[uint64(row * stride + column)] = matrix[column, uint64(order[uint64(first + row)])]
            for row in range(rows):
                table[row * stride + stride - 1], status[row] = -np.inf, 0
                for k in range(n_scores):
                    scores[row * n_scores + k] = numbers[head + at.BASE + k]
            words = (letters, word_at, words_at[slot])
            _run_steps(code, numbers, words, (text_letters, text_at), table, rows, kinds, status)
            readable = True
            for j in range(n_sources):
                readable &= kinds[code[sources + j]] <= DOUBLE
            if code[at.TREES]:
                _add_trees(
                    code, numbers, nodes[nodes_at[slot] : nodes_at[slot + 1]], table, rows, scores, work
                )
            scale = 0.0
            for row in range(rows):
                size = 1.0 if code[at.TREES] else 0.0
                for k in range(n_scores):
                    total, weights = (
                        scores[uint64(row * n_scores + k)],
                        head + at.BASE + n_scores + k * n_sources,
                    )
                    for j in range(0 if code[at.TREES] else n_sources):
                        x = table[uint64(row * stride + code[uint64(sources + j)])]
                        term = x * numbers[uint64(weights + j)]
                        total, size = total + term, size + abs(term)
                    total = scores[uint64(row * n_scores + k)] = total / numbers[head + at.DIVISOR]
                    scale = max(scale, abs(total)) if status[row] == 0 else scale
                errors[row] = size * numbers[head + at.SLACK]
            link, cutoff = code[at.LINK], numbers[head + at.CUTOFF]
            for row in range(rows):
                target = order[first + row]
                if link == Link.IDENTITY:
                    for k in range(n_scores):
                        out[uint64(target), k] = scores[uint64(row * n_scores + k)]
                    outcome = DOUBTFUL if errors[row] > TOLERANCE * scale else 0
                else:
                    own = scores[row * n_scores : (row + 1) * n_scores]
                    outcome = _answer(link, own, cutoff, errors[row], own_labels, proba, out[target])
                if outcome or status[row] or not readable:
                    out_status[target] = max(
                        out_status[target], outcome, status[row], 0 if readable else REFUSED
                    )

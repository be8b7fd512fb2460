"""The kernel that scores the rows of many groups, each with its own program.

It copies a tile of one group's rows into a small table, column by column, runs the steps, then the head.
"""

import math

import numpy as np
from numba import uint64

from mlflow_spark_groups.compiled import layout as at
from mlflow_spark_groups.compiled.inputs import DOUBLE, DOUBTFUL, REFUSED, SINGLE, TEXT
from mlflow_spark_groups.compiled.jit import helper, kernel, registers, window
from mlflow_spark_groups.compiled.program import Link, Op, Require, Rounding

Array = np.ndarray
LANES = 8  # rows that descend a tree together
TILE, TABLE = 2048, 1 << 16  # at most this many rows and cells, so that a tile stays in the processor's cache
TOLERANCE = 1e-9


@helper()
def _span(rows: int) -> int:
    """A column's room: an odd number of whole lanes, so that columns do not evict each other from the cache."""
    return ((rows + LANES - 1) // LANES | 1) * LANES


@helper()
def _search(keys: Array, start: int, count: int, value: float) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        if keys[start + middle] < value:
            low = middle + 1
        else:
            high = middle
    return low if low < count and keys[start + low] == value else -1


@helper()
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


@helper()
def _apply(op: int, source: Array, value: float, made: Array) -> None:
    if op == Op.DIVIDE:
        for row in range(len(made)):
            made[row] = source[row] / value
    elif op <= Op.MULTIPLY or op == Op.TO_FLOAT32:  # exact: a factor of 1 or a shift of 0 changes nothing
        factor = value if op == Op.MULTIPLY else 1.0
        shift = value if op == Op.ADD else -value if op == Op.SUBTRACT else 0.0
        for row in range(len(made)):
            made[row] = source[row] * factor + shift
    else:
        for row in range(len(made)):
            x = source[row]
            if op == Op.AS_MISSING:
                x = np.nan if x == value else x
            elif op == Op.IS_MISSING:
                x = 1.0 if x != x else 0.0
            elif x != x if op == Op.FILL else x < value if op == Op.AT_LEAST else x > value:
                x = value
            made[row] = x


@helper()
def _look_up(
    x: float, values: Array, words: tuple[Array, Array, int, int], texts: tuple[Array, Array], is_text: bool
) -> float:
    letters, word_at, first, count = words
    if x != x:
        return values[0]
    if not count:
        keys = (len(values) - 2) >> 1
        return values[2 + _search(values, 2 + keys, keys, x)]
    if not is_text:
        return np.inf
    return values[
        2 + _search_words(letters, word_at, first, count, texts[0][texts[1][int(x)] : texts[1][int(x) + 1]])
    ]


@helper()
def _run_steps(
    code: Array,
    numbers: Array,
    words: tuple[Array, Array, int],
    texts: tuple[Array, Array],
    table: Array,
    kinds: Array,
    status: Array,
) -> bool:
    """Fill in the table's later columns. Gives False if the columns' types are not what the steps take."""
    letters, word_at, first_word = words
    rows, width, position, used = len(status), code[at.INPUTS] + 0, at.HEADER, 0
    span = _span(rows)
    for _ in range(code[at.STEPS]):
        op, flag = code[position + at.STEP_OP], code[position + at.STEP_FLAG]
        count, n_words = code[position + at.STEP_SOURCES], code[position + at.STEP_WORDS]
        sources, values = position + at.STEP_HEADER, numbers[used : used + code[position + at.STEP_VALUES]]
        kind, any_single = 0, False
        for j in range(count):
            kind = max(kind, kinds[code[sources + j]])
            any_single |= kinds[code[sources + j]] == SINGLE
        by_type = op == Op.REQUIRE and flag == Require.NOT_FLOAT32
        if any_single if by_type else kind > (TEXT if n_words else DOUBLE):
            return False
        n_made = 0 if op == Op.REQUIRE else flag if op == Op.ONE_HOT else count
        single = op == Op.TO_FLOAT32 or (op <= Op.FILL and flag != Rounding.NONE and kind == SINGLE)
        for j in range(n_made):
            kinds[width + j] = SINGLE if single else DOUBLE
        for j in range(0 if by_type else n_made if op == Op.ONE_HOT else count):
            source = window(table, code[sources + (0 if op == Op.ONE_HOT else j)] * span, rows)
            made = window(table, (0 if op == Op.REQUIRE else width + j) * span, rows)
            if op == Op.REQUIRE:
                for row in range(rows):
                    x = source[row]
                    if x - x != 0 and flag & (Require.NOT_NAN if x != x else Require.NOT_INFINITE):
                        status[row] = REFUSED
            elif op == Op.ONE_HOT:
                for row in range(rows):
                    made[row] = source[row] == j
            elif op == Op.LOOKUP:
                for row in range(rows):
                    made[row] = _look_up(
                        source[row], values, (letters, word_at, first_word, n_words), texts, kind == TEXT
                    )
                    if made[row] == np.inf:
                        status[row] = REFUSED
            else:
                value = values[j] if op <= Op.AS_MISSING else 0.0
                _apply(
                    op,
                    source,
                    np.float64(np.float32(value)) if single and flag == Rounding.BOTH else value,
                    made,
                )
                for row in range(rows if single else 0):
                    made[row] = np.float32(made[row])
        width, position, used, first_word = (
            width + n_made,
            sources + count,
            used + len(values),
            first_word + n_words,
        )
    return True


@helper()
def _descend(nodes: Array, root: int, depth: int, table: Array, span: int, reached: Array) -> None:
    """Take LANES rows down one tree together. Their steps do not wait for each other, nor on a branch."""
    place = registers(LANES)
    for lane in range(LANES):
        place[lane] = root
    for level in range(depth):
        moved = uint64(0)
        for lane in range(LANES):
            node = nodes[place[lane]]
            below = uint64(node.left) + uint64(
                table[uint64(node.column >> 2) * uint64(span) + uint64(lane)] > node.value
            )
            moved, place[lane] = moved | (below ^ place[lane]), below
        if level > 6 and not moved:
            break
    for lane in range(LANES):
        reached[lane] = place[lane]


@helper()
def _descend_with_care(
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
                right = x == x and _search(numbers, int(node.value) + 1, int(numbers[int(node.value)]), x) < 0
            below = uint64(node.left) + uint64(right | ((x != x) & (node.column & at.MISSING_RIGHT != 0)))
            moved, reached[lane] = moved | (below != reached[lane]), below


@helper()
def _add_trees(
    code: Array, numbers: Array, nodes: Array, table: Array, rows: int, scores: Array, reached: Array
) -> None:
    """Tree by tree, in the model's own order, so that sums round and ties fall as they do there."""
    span, count, sources = _span(rows), code[at.TREES], code[at.HEAD_CODE] + 1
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
            if has_missing or depth < 0:
                _descend_with_care(
                    nodes, root, numbers, window(table, first, 0), span, window(reached, first, 0)
                )
            else:
                _descend(nodes, root, depth, window(table, first, 0), span, window(reached, first, 0))
        for k in range(leaf_width):
            sums = window(scores, (output + k) * span, rows)
            for row in range(rows):
                value = nodes[reached[row]].value
                total = sums[row] + (value if leaf_width == 1 else numbers[uint64(int(value) + k)])
                sums[row] = np.float32(total) if single else total
        root += code[sizes + tree]


@helper()
def _add_weighted(code: Array, numbers: Array, table: Array, rows: int, scores: Array, sizes: Array) -> None:
    """Also adds up the terms' magnitudes, on which the rounding error depends."""
    span, sources = _span(rows), code[at.HEAD_CODE] + 1
    weight = code[at.HEAD_NUMBERS] + at.BASE + code[at.SCORES]
    for k in range(code[at.SCORES]):
        sums = window(scores, k * span, rows)
        for source in range(sources, sources + code[sources - 1]):
            column, factor, weight = window(table, code[source] * span, rows), numbers[weight], weight + 1
            for row in range(rows):
                sums[row] += column[row] * factor
                sizes[row] += abs(column[row] * factor)


@helper()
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
            best, runner_up = int(scores[0] > cutoff), cutoff
        out[0] = labels[best]
        return DOUBTFUL if abs(scores[min(best, count - 1)] - runner_up) < error else 0
    if link == Link.VOTE:
        return REFUSED
    doubt = (
        DOUBTFUL if error > 1e-3 else 0
    )  # of a float32 model: its slack for labels is 100 times its rounding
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
    return REFUSED if link == Link.ONE_VS_REST and total == 0 else doubt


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
    tile = max(1, min(TILE, starts[-1] - starts[0], TABLE // (widest + most_scores + 1)))
    table, scores = (
        np.empty(_span(tile) * widest, np.float64),
        np.empty(_span(tile) * most_scores, np.float64),
    )
    sizes, own = np.empty(tile, np.float64), np.empty(most_scores, np.float64)
    kinds, all_status, reached = (
        np.empty(widest, np.int64),
        np.empty(tile, np.int64),
        np.empty(_span(tile), np.uint64),
    )

    for i in range(len(slots)):
        slot = slots[i]
        code = all_code[code_at[slot] : code_at[slot + 1]]
        numbers = all_numbers[numbers_at[slot] : numbers_at[slot + 1]]
        for first in range(starts[i], starts[i + 1], tile):
            rows = min(tile, starts[i + 1] - first)
            targets, status, span, is_readable = (
                order[first : first + rows],
                all_status[:rows],
                _span(rows),
                len(code) > 0,
            )
            if is_readable:
                for source in range(len(input_kinds)):
                    kinds[source], column = input_kinds[source], window(table, source * span, rows)
                    for row in range(rows):
                        column[row] = matrix[source, uint64(targets[row])]
                for row in range(rows):
                    status[row], sizes[row] = 0, 1.0 if code[at.TREES] else 0.0
                words = (letters, word_at, words_at[slot])
                is_readable = _run_steps(code, numbers, words, (text_letters, text_at), table, kinds, status)
                for j in range(code[code[at.HEAD_CODE]]):
                    is_readable &= kinds[code[code[at.HEAD_CODE] + 1 + j]] <= DOUBLE
            if not is_readable:
                for target in targets:
                    out_status[target] = REFUSED
                continue

            head, n_scores, link, scale = (
                numbers[code[at.HEAD_NUMBERS] :],
                code[at.SCORES],
                code[at.LINK],
                0.0,
            )
            for k in range(n_scores):
                sums = window(scores, k * span, rows)
                for row in range(rows):
                    sums[row] = head[at.BASE + k]
            if code[at.TREES]:
                _add_trees(
                    code, numbers, nodes[nodes_at[slot] : nodes_at[slot + 1]], table, rows, scores, reached
                )
            else:
                _add_weighted(code, numbers, table, rows, scores, sizes)
            for k in range(n_scores):
                sums = window(scores, k * span, rows)
                for row in range(rows):
                    sums[row] /= head[at.DIVISOR]
                    if link == Link.IDENTITY:
                        out[uint64(targets[row]), k] = sums[row]
                        scale = scale if status[row] else max(scale, abs(sums[row]))
            for row in range(rows):
                target, error = targets[row], sizes[row] * head[at.SLACK]
                outcome = DOUBTFUL if error > TOLERANCE * scale else 0
                if link != Link.IDENTITY:
                    for k in range(n_scores):
                        own[k] = scores[k * span + row]
                    outcome = _answer(
                        link,
                        own[:n_scores],
                        head[at.CUTOFF],
                        error,
                        labels[label_set[slot]],
                        proba,
                        out[target],
                    )
                if outcome or status[row]:
                    out_status[target] = max(out_status[target], outcome, status[row])

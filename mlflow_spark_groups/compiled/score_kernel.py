"""The kernel that scores the rows of many groups, each with its own program, one tile at a time."""

import numpy as np

from mlflow_spark_groups.compiled import layout as at
from mlflow_spark_groups.compiled.input_matrix import DOUBLE, DOUBTFUL, REFUSED
from mlflow_spark_groups.compiled.jit import helper, prefetch, unsigned, window
from mlflow_spark_groups.compiled.kernel_common import Array, span_of
from mlflow_spark_groups.compiled.program import Link, Method
from mlflow_spark_groups.compiled.step_kernel import run_steps
from mlflow_spark_groups.compiled.tolerance import DOUBLE_TOLERANCE
from mlflow_spark_groups.compiled.tree_kernel import WALKS, add_trees

TILE, TABLE = 2048, 1 << 16  # at most this many rows and cells, so that a tile stays in the processor's cache


@helper()
def has_method(link: int, method: int) -> bool:
    if method == Method.PREDICT:
        return link <= Link.NEAREST
    if method == Method.PREDICT_PROBA:
        return Link.SHARES <= link < Link.VOTE
    if method == Method.TRANSFORM:
        return link >= Link.NEAREST
    return link == Link.ISOLATION and method <= Method.SCORE_SAMPLES


@helper()
def _add_weighted(code: Array, numbers: Array, table: Array, rows: int, scores: Array, sizes: Array) -> None:
    """Also adds up the terms' magnitudes, on which the rounding error depends."""
    span, sources = span_of(rows), code[at.HEAD_CODE] + 1
    weight = code[at.HEAD_NUMBERS] + at.BASE + code[at.SCORES]
    for k in range(code[at.SCORES]):
        sums = window(scores, k * span, rows)
        for source in range(sources, sources + code[sources - 1]):
            column = window(table, code[source] * span, rows)
            factor = numbers[weight]
            weight += 1
            for row in range(rows):
                sums[row] += column[row] * factor
                sizes[row] += abs(column[row] * factor)


@helper()
def _best_two(scores: Array) -> tuple[int, float]:
    """The position of the first highest score, and the highest of the others."""
    best, runner_up = 0, -np.inf
    for k in range(1, len(scores)):
        runner_up = max(runner_up, min(scores[k], scores[best]))
        if scores[k] > scores[best]:
            best = k
    return best, runner_up


@helper()
def _answer(
    link: int, scores: Array, cutoff: float, error: float, labels: Array, proba: bool, out: Array
) -> int:
    """Turn one row's scores into its answer, and give its status."""
    count, (best, runner_up) = len(scores), _best_two(scores)
    if link < Link.SHARES:
        top, total = scores[best] if link == Link.NORMALISED_EXP else 0.0, 0.0
        for k in range(count):
            out[k] = 1 / (1 + np.exp(-scores[k])) if link == Link.SIGMOID else np.exp(scores[k] - top)
            total += out[k]
        for k in range(count if link == Link.NORMALISED_EXP else 0):
            out[k] /= total
        return DOUBTFUL if error > DOUBLE_TOLERANCE else 0
    if not proba:
        if count == 1 and link != Link.SHARES:
            best, runner_up = int(scores[0] > cutoff), cutoff
        out[0] = labels[best]
        return DOUBTFUL if abs(scores[min(best, count - 1)] - runner_up) < error else 0
    # A float32 model's slack for labels is 100 times its rounding.
    doubt = DOUBTFUL if error > 1e-3 else 0
    total, top = 0.0, scores[best]
    for k in range(count):
        if link == Link.SOFTMAX:
            scores[k] = np.exp(scores[k] - top)
        elif link != Link.SHARES:
            scores[k] = 1 / (1 + np.exp(-scores[k]))
        total += scores[k]
    for k in range(len(out)):
        out[k] = 0.0
    if link == Link.LOGISTIC:
        out[labels[0]], out[labels[1]] = 1 - total, total
    else:
        for k in range(count):
            out[labels[k]] = scores[k] if link == Link.SHARES else scores[k] / total
    return REFUSED if link == Link.ONE_VS_REST and total == 0 else doubt


@helper()
def _isolation(score: float, cutoff: float, method: int, out: Array) -> int:
    normality = -(2.0**-score)
    if method != Method.PREDICT:
        out[0] = normality if method == Method.SCORE_SAMPLES else normality - cutoff
        return 0
    out[0] = -1 if normality < cutoff else 1
    return DOUBTFUL if abs(normality - cutoff) < 1e-15 else 0  # a power may differ in its last bit


@helper()
def _clusters(scores: Array, square: float, size: float, slack: float, method: int, out: Array) -> int:
    """``square`` is that of the row's length, and ``size`` the sum of the terms' magnitudes."""
    best, runner_up = _best_two(scores)
    error = (size + abs(scores[best])) * slack
    if method == Method.PREDICT:
        out[0] = best
        return 0 if scores[best] - runner_up > error else DOUBTFUL
    farthest = 0.0
    for k in range(len(scores)):
        out[k] = np.sqrt(max(square - 2 * scores[k], 0.0))
        farthest = max(farthest, out[k])
    # Near a centre the terms cancel, and the root magnifies what is left of their rounding.
    return 0 if error + square * slack < DOUBLE_TOLERANCE * farthest * out[best] else DOUBTFUL


@helper()
def _prefetch_program(bank: tuple[Array, ...], slot: int) -> None:
    """Its first bytes arrive while the program before it runs."""
    code, code_at, numbers, numbers_at = bank[0], bank[1], bank[2], bank[3]
    for line in range(6):
        prefetch(code, code_at[slot] + 16 * line)
    for line in range(2):
        prefetch(numbers, numbers_at[slot] + 8 * line)


def score(
    bank: tuple[Array, ...],
    inputs: tuple[Array, ...],
    order: Array,
    starts: Array,
    slots: Array,
    method: int,
    out: Array,
    out_status: Array,
) -> None:
    """Score rows ``order[starts[i]:starts[i + 1]]`` with program ``slots[i]``, for each ``i``."""
    all_code, code_at = bank[0], bank[1]
    widest = most_scores = 0
    for slot in slots:
        if code_at[slot + 1] > code_at[slot]:
            widest = max(widest, all_code[code_at[slot] + at.WIDTH] + 1)
            most_scores = max(most_scores, all_code[code_at[slot] + at.SCORES])
    tile = max(1, min(TILE, starts[-1] - starts[0], TABLE // (widest + most_scores + 1)))
    room = (
        np.empty(span_of(tile) * widest, np.float64),
        np.empty(span_of(tile) * most_scores, np.float64),
        np.empty(tile, np.float64),
        np.empty(most_scores, np.float64),
        np.empty(widest, np.int64),
        np.empty(tile, np.int64),
        np.empty(max(span_of(tile), WALKS), np.uint64),
    )
    _score_groups(bank, inputs, order, starts, slots, method, out, out_status, room)


@helper()
def _score_groups(
    bank: tuple[Array, ...],
    inputs: tuple[Array, ...],
    order: Array,
    starts: Array,
    slots: Array,
    method: int,
    out: Array,
    out_status: Array,
    room: tuple[Array, ...],
) -> None:
    """Apart from `score`, which allocates, since a helper does not count references to each array that it cuts."""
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
    table, scores, sizes, all_row_scores, kinds, all_status, reached = room
    for i in range(len(slots)):
        if i + 1 < len(slots):
            _prefetch_program(bank, slots[i + 1])
        slot = slots[i]
        code = window(all_code, code_at[slot], code_at[slot + 1] - code_at[slot])
        numbers = window(all_numbers, numbers_at[slot], numbers_at[slot + 1] - numbers_at[slot])
        for first in range(starts[i], starts[i + 1], len(sizes)):
            rows = min(len(sizes), starts[i + 1] - first)
            targets, status, span = window(order, first, rows), window(all_status, 0, rows), span_of(rows)
            is_readable = len(code) > 0 and has_method(code[at.LINK], method)
            if is_readable and (method == Method.TRANSFORM or code[at.LINK] < Link.SHARES):
                is_readable = code[at.SCORES] <= out.shape[1]
            if is_readable:
                for source in range(len(input_kinds)):
                    kinds[source] = input_kinds[source]
                    column = window(table, source * span, rows)
                    for row in range(rows):
                        column[row] = matrix[source, unsigned(targets[row])]
                for row in range(rows):
                    status[row], sizes[row] = 0, 1.0 if code[at.TREES] else 0.0
                words = (letters, word_at, words_at[slot])
                is_readable = run_steps(code, numbers, words, (text_letters, text_at), table, kinds, status)
                for j in range(code[code[at.HEAD_CODE]]):
                    is_readable &= kinds[code[code[at.HEAD_CODE] + 1 + j]] <= DOUBLE
            if not is_readable:
                for row in range(rows):
                    out_status[targets[row]] = REFUSED
                continue

            head = window(numbers, code[at.HEAD_NUMBERS], at.BASE + code[at.SCORES])
            sources = window(code, code[at.HEAD_CODE] + 1, code[code[at.HEAD_CODE]])
            n_scores, link, scale = code[at.SCORES], code[at.LINK], 0.0
            row_scores, is_direct = (
                window(all_row_scores, 0, n_scores),
                link == Link.IDENTITY or link >= Link.PROJECTION,
            )
            for k in range(n_scores):
                sums = window(scores, k * span, rows)
                for row in range(rows):
                    sums[row] = table[sources[k] * span + row] if link == Link.SOURCES else head[at.BASE + k]
            if code[at.TREES]:
                own_nodes = window(nodes, nodes_at[slot], nodes_at[slot + 1] - nodes_at[slot])
                add_trees(code, numbers, own_nodes, table, rows, scores, reached)
            elif link != Link.SOURCES:
                _add_weighted(code, numbers, table, rows, scores, sizes)
            for k in range(n_scores):
                sums = window(scores, k * span, rows)
                for row in range(rows):
                    sums[row] /= head[at.DIVISOR]
                    if is_direct:
                        out[unsigned(targets[row]), k] = sums[row]
                        scale = scale if status[row] else max(scale, abs(sums[row]))
            for row in range(rows):
                target, error = targets[row], sizes[row] * head[at.SLACK]
                for k in range(0 if is_direct else n_scores):
                    row_scores[k] = scores[k * span + row]
                if is_direct:
                    outcome = DOUBTFUL if error > DOUBLE_TOLERANCE * scale else 0
                elif link == Link.ISOLATION:
                    outcome = _isolation(row_scores[0], head[at.CUTOFF], method, out[target])
                elif link == Link.NEAREST:
                    square = 0.0
                    for j in range(len(sources) if method == Method.TRANSFORM else 0):
                        square += table[sources[j] * span + row] * table[sources[j] * span + row]
                    outcome = _clusters(row_scores, square, sizes[row], head[at.SLACK], method, out[target])
                else:
                    proba, own_labels = method == Method.PREDICT_PROBA, labels[label_set[slot]]
                    outcome = _answer(
                        link, row_scores, head[at.CUTOFF], error, own_labels, proba, out[target]
                    )
                if outcome or status[row]:
                    out_status[target] = max(out_status[target], outcome, status[row])

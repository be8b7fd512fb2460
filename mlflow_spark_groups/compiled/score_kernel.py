"""The kernel that scores the rows of many groups, each with its own program, one tile at a time."""

import math

import numpy as np
from numba import uint64

from mlflow_spark_groups.compiled import layout as at
from mlflow_spark_groups.compiled.input_matrix import DOUBLE, DOUBTFUL, REFUSED
from mlflow_spark_groups.compiled.jit import helper, kernel, window
from mlflow_spark_groups.compiled.kernel_common import Array, span_of
from mlflow_spark_groups.compiled.program import Link
from mlflow_spark_groups.compiled.step_kernel import run_steps
from mlflow_spark_groups.compiled.tolerance import DOUBLE_TOLERANCE
from mlflow_spark_groups.compiled.tree_kernel import add_trees

TILE, TABLE = 2048, 1 << 16  # at most this many rows and cells, so that a tile stays in the processor's cache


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
        return DOUBTFUL if error > DOUBLE_TOLERANCE else 0
    if not proba:
        if count == 1 and link != Link.SHARES:
            best, runner_up = int(scores[0] > cutoff), cutoff
        out[0] = labels[best]
        return DOUBTFUL if abs(scores[min(best, count - 1)] - runner_up) < error else 0
    if link == Link.VOTE:
        return REFUSED
    # A float32 model's slack for labels is 100 times its rounding.
    doubt = DOUBTFUL if error > 1e-3 else 0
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
    all_code, code_at, all_numbers, numbers_at = bank[:4]
    letters, word_at, words_at, nodes, nodes_at, labels, label_set = bank[4:]
    matrix, input_kinds, text_letters, text_at = inputs
    widest = most_scores = 0
    for slot in slots:
        if code_at[slot + 1] > code_at[slot]:
            widest = max(widest, all_code[code_at[slot] + at.WIDTH] + 1)
            most_scores = max(most_scores, all_code[code_at[slot] + at.SCORES])
    tile = max(1, min(TILE, starts[-1] - starts[0], TABLE // (widest + most_scores + 1)))
    table = np.empty(span_of(tile) * widest, np.float64)
    scores = np.empty(span_of(tile) * most_scores, np.float64)
    sizes, row_scores = np.empty(tile, np.float64), np.empty(most_scores, np.float64)
    kinds = np.empty(widest, np.int64)
    all_status = np.empty(tile, np.int64)
    reached = np.empty(span_of(tile), np.uint64)

    for i in range(len(slots)):
        slot = slots[i]
        code = all_code[code_at[slot] : code_at[slot + 1]]
        numbers = all_numbers[numbers_at[slot] : numbers_at[slot + 1]]
        for first in range(starts[i], starts[i + 1], tile):
            rows = min(tile, starts[i + 1] - first)
            targets = order[first : first + rows]
            status = all_status[:rows]
            span = span_of(rows)
            is_readable = len(code) > 0
            if is_readable:
                for source in range(len(input_kinds)):
                    kinds[source] = input_kinds[source]
                    column = window(table, source * span, rows)
                    for row in range(rows):
                        column[row] = matrix[source, uint64(targets[row])]
                for row in range(rows):
                    status[row], sizes[row] = 0, 1.0 if code[at.TREES] else 0.0
                words = (letters, word_at, words_at[slot])
                is_readable = run_steps(code, numbers, words, (text_letters, text_at), table, kinds, status)
                for j in range(code[code[at.HEAD_CODE]]):
                    is_readable &= kinds[code[code[at.HEAD_CODE] + 1 + j]] <= DOUBLE
            if not is_readable:
                for target in targets:
                    out_status[target] = REFUSED
                continue

            head = numbers[code[at.HEAD_NUMBERS] :]
            n_scores = code[at.SCORES]
            link = code[at.LINK]
            scale = 0.0
            for k in range(n_scores):
                sums = window(scores, k * span, rows)
                for row in range(rows):
                    sums[row] = head[at.BASE + k]
            if code[at.TREES]:
                add_trees(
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
                outcome = DOUBTFUL if error > DOUBLE_TOLERANCE * scale else 0
                if link != Link.IDENTITY:
                    for k in range(n_scores):
                        row_scores[k] = scores[k * span + row]
                    outcome = _answer(
                        link,
                        row_scores[:n_scores],
                        head[at.CUTOFF],
                        error,
                        labels[label_set[slot]],
                        proba,
                        out[target],
                    )
                if outcome or status[row]:
                    out_status[target] = max(out_status[target], outcome, status[row])

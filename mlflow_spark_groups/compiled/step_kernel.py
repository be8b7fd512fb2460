"""The scoring kernel's preprocessing steps."""

import numpy as np

from mlflow_spark_groups.compiled import layout as at
from mlflow_spark_groups.compiled.input_matrix import DOUBLE, REFUSED, SINGLE, TEXT
from mlflow_spark_groups.compiled.jit import helper, window
from mlflow_spark_groups.compiled.kernel_common import Array, search, span_of
from mlflow_spark_groups.compiled.program import Op, Require, Rounding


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
def _tanh(x: float) -> float:
    """Right to 1e-15. With no call and no branch, the processor does several rows at once, as it does for NumPy."""
    x = (20.0 if x > 20 else -20.0 if x < -20 else x) / 32
    above, below = 1.0, 15.0
    for odd in (13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0):  # Lambert's continued fraction
        above, below = below, odd * below + x * x * above
    above *= x
    for _ in range(5):  # tanh(2x) = 2 tanh(x) / (1 + tanh(x) ** 2)
        above, below = 2 * above * below, above * above + below * below
    return above / below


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
    elif op == Op.TANH or op == Op.SIGMOID:
        factor, shift = (1.0, 0.0) if op == Op.TANH else (0.5, 0.5)
        for row in range(len(made)):
            made[row] = _tanh(source[row] * factor) * factor + shift
    elif op == Op.RELU:
        for row in range(len(made)):
            made[row] = 0.0 if source[row] < 0 else source[row]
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
def _dense(sources: Array, values: Array, table: Array, span: int, made: Array) -> None:
    """One unit of a layer. Taking four sources at a time saves most of the loads and stores of ``made``."""
    rows, whole = len(made), len(sources) & ~3
    for row in range(rows):
        made[row] = values[0]
    for j in range(0, whole, 4):
        a, b = window(table, sources[j] * span, rows), window(table, sources[j + 1] * span, rows)
        c, d = window(table, sources[j + 2] * span, rows), window(table, sources[j + 3] * span, rows)
        of_a, of_b, of_c, of_d = values[j + 1], values[j + 2], values[j + 3], values[j + 4]
        for row in range(rows):
            made[row] += (a[row] * of_a + b[row] * of_b) + (c[row] * of_c + d[row] * of_d)
    for j in range(whole, len(sources)):
        a, of_a = window(table, sources[j] * span, rows), values[j + 1]
        for row in range(rows):
            made[row] += a[row] * of_a


@helper()
def _look_up(
    x: float, values: Array, words: tuple[Array, Array, int, int], texts: tuple[Array, Array], is_text: bool
) -> float:
    letters, word_at, first, count = words
    if x != x:
        return values[0]
    if not count:
        keys = (len(values) - 2) >> 1
        return values[2 + search(values, 2 + keys, keys, x)]
    if not is_text:
        return np.inf
    return values[
        2 + _search_words(letters, word_at, first, count, texts[0][texts[1][int(x)] : texts[1][int(x) + 1]])
    ]


@helper()
def run_steps(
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
    span = span_of(rows)
    for _ in range(code[at.STEPS]):
        op, flag = code[position + at.STEP_OP], code[position + at.STEP_FLAG]
        count, n_words = code[position + at.STEP_SOURCES], code[position + at.STEP_WORDS]
        sources, values = position + at.STEP_HEADER, window(numbers, used, code[position + at.STEP_VALUES])
        kind, any_single = 0, False
        for j in range(count):
            kind = max(kind, kinds[code[sources + j]])
            any_single |= kinds[code[sources + j]] == SINGLE
        by_type = op == Op.REQUIRE and flag == Require.NOT_FLOAT32
        if any_single if by_type else kind > (TEXT if n_words else DOUBLE):
            return False
        widens = op == Op.ONE_HOT or op == Op.DENSE
        n_made = 0 if op == Op.REQUIRE else flag if widens else count
        single = op == Op.TO_FLOAT32 or (op <= Op.FILL and flag != Rounding.NONE and kind == SINGLE)
        for j in range(n_made):
            kinds[width + j] = SINGLE if single else DOUBLE
        for j in range(0 if by_type else n_made if widens else count):
            made = window(table, (0 if op == Op.REQUIRE else width + j) * span, rows)
            if op == Op.DENSE:
                _dense(
                    window(code, sources, count),
                    window(values, j * (count + 1), count + 1),
                    table,
                    span,
                    made,
                )
                continue
            source = window(table, code[sources + (0 if widens else j)] * span, rows)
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
                if single and flag == Rounding.BOTH:
                    value = np.float64(np.float32(value))
                _apply(op, source, value, made)
                for row in range(rows if single else 0):
                    made[row] = np.float32(made[row])
        width += n_made
        position = sources + count
        used += len(values)
        first_word += n_words
    return True

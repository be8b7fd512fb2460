"""Comparing a compiled model with the model's own methods."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.compiled.input_matrix import read_columns
from mlflow_spark_groups.compiled.layout import unflatten
from mlflow_spark_groups.compiled.program import METHODS, Head, Link, Op, Program, Trees
from mlflow_spark_groups.compiled.program_bank import Bank, run
from mlflow_spark_groups.compiled.score_kernel import has_method
from mlflow_spark_groups.compiled.tolerance import close, scale_of
from mlflow_spark_groups.frameworks.entries import Entry

ROWS = 256
_INVERSES = {Op.ADD: np.subtract, Op.SUBTRACT: np.add, Op.MULTIPLY: np.divide, Op.DIVIDE: np.multiply}


def disagreement(
    model: Any, entry: Entry, features: Sequence[str], rows: pd.DataFrame | None = None
) -> str | None:
    """How the entry's program differs from the model, in any method that it stands for, if it does.

    They are compared on a sample of ``rows``, and on rows made from the program's thresholds and categories.
    Rows that the kernel passes on to the model, or that the model refuses, do not count.
    """
    if entry.flat is None or frameworks.of(model).self_scoring:
        return None
    program, framework = unflatten(entry.flat, entry.classes), frameworks.named(entry.kind)
    bank, scales = Bank.of(program), defaultdict[str, float](float)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        made = _made_up_rows(program, framework.categories(frameworks.of(model).last_step(model)))
        frames = [made.set_axis(list(features), axis=1)]
        if rows is not None:
            rows = rows if list(rows.columns) == list(features) else rows[list(features)]
            rows = rows.iloc[:: len(rows) // ROWS + 1]
            # Rows with null text are left out: a model can tell None from NaN there, and the kernel cannot.
            frames.append(rows[rows.select_dtypes(exclude="number").notna().all(axis=1).to_numpy(bool)])
        for frame in frames:
            single = program.head.float32 or any(str(dtype).lower() == "float32" for dtype in frame.dtypes)
            tied = np.zeros(len(frame), bool)
            for method, taken, found, expected in _answers(model, program, bank, frame):
                if found.shape != expected.shape:
                    agrees = np.zeros((len(found), 1), bool)
                elif not entry.classes:
                    scales[method] = max(scales[method], scale_of(expected))
                    agrees = close(found, expected, single=single, scale=scales[method])
                elif method == "predict":
                    agrees = (found == expected.astype(object)) | tied[taken, None]
                else:
                    agrees = close(found, expected, single=single, scale=1)
                    # A forest's threads add up votes in any order, so either of two tied classes may win.
                    tied[taken] = (
                        close(expected.max(axis=1, keepdims=True), expected, scale=1).sum(axis=1) > 1
                    )
                if len(wrong := np.flatnonzero(~agrees.all(axis=1))):
                    return (
                        f"the compiled {type(model).__name__} differs from its {method} on {len(wrong)} of "
                        f"{len(found)} rows, giving {found[wrong[0]].tolist()} for {expected[wrong[0]].tolist()}"
                    )
    return None


def _answers(
    model: Any, program: Program, bank: Bank, rows: pd.DataFrame
) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
    """Each method, which rows both the kernel and the model answer, and their answers as matrices."""
    classes = np.array(program.head.classes, object)
    columns = [c.to_numpy() if isinstance(c.dtype, np.dtype) else c.array for _, c in rows.items()]
    inputs, complete = read_columns(columns, len(rows)), rows.notna().all(axis=1).to_numpy(bool)
    for method, number in reversed(METHODS.items()):  # probabilities come before labels
        if not has_method(program.head.link, number):
            continue
        found, status = run(program, inputs, number, bank)
        for taken in filter(np.any, (status == 0, (status == 0) & complete)):
            expected = None
            with suppress(Exception):  # if nulls are what the model refuses, the second try has none
                expected = np.asarray(frameworks.of(model).predict(model, rows[taken].copy(), method, {}))
            if expected is not None:
                found = (
                    classes[found[taken].astype(int)]
                    if len(classes) and method == "predict"
                    else found[taken]
                )
                yield method, taken, found, expected.reshape(len(found), -1)
                break


def _probe_values(head: Head, random: np.random.Generator) -> Iterator[tuple[int, np.ndarray]]:
    """Columns that the head reads, each with values that make a difference to it."""
    if head.link == Link.NEAREST and not isinstance(head.terms, Trees):
        for column, centres in zip(head.sources, head.terms.T, strict=True):
            yield column, random.normal(centres.mean(), centres.std() or 1, size=16)
        return
    if not isinstance(head.terms, Trees):
        # Terms of about one keep probabilities away from 0 and 1, where any two models agree.
        for column, weight in zip(
            head.sources,
            np.abs(head.terms).max(axis=0) if head.terms.size else np.ones(len(head.sources)),
            strict=True,
        ):
            yield column, random.normal(size=16) / (weight if weight > 1e-9 else 1)
        return
    trees = head.terms
    splits = random.permutation(np.flatnonzero((trees.feature >= 0) & (np.abs(trees.threshold) < 1e30)))
    splits = splits[: 8 * ROWS]
    for feature in np.unique(trees.feature[splits]):
        thresholds = trees.threshold[splits[trees.feature[splits] == feature]]
        gap = 1e-3 * np.abs(thresholds) + 1e-6
        near = [thresholds, thresholds - gap, thresholds + gap, np.floor(thresholds), np.ceil(thresholds)]
        yield head.sources[feature], np.concatenate(near)


def _made_up_rows(program: Program, categories: Mapping[int, Sequence[Any]]) -> pd.DataFrame:
    """Follow the head's values back through the steps to the inputs, and draw rows from them.

    ``categories`` names the head's features that the model must get as pandas categories.
    """
    random = np.random.default_rng(0)
    numbers: dict[int, list[np.ndarray]] = defaultdict(list)
    words: dict[int, list[str]] = defaultdict(list)
    categorical = {program.head.sources[feature]: values for feature, values in categories.items()}
    for column, values in _probe_values(program.head, random):
        numbers[column].append(values)
    first = program.inputs + sum(step.width for step in program.steps)
    for step in reversed(program.steps):
        first -= step.width
        if step.op == Op.LOOKUP:
            source, keys = step.sources[0], step.values[len(step.values) // 2 + 1 :]
            if first in categorical:
                categorical[source] = categorical[first]
            if step.words:
                words[source] += [*step.words, "an unknown category"]
            else:
                numbers[source].append(np.append(keys, keys.max(initial=0) + 1))
        elif step.op == Op.DENSE:
            for source in step.sources:
                numbers[source].append(random.normal(size=16))
        elif step.op <= Op.AS_MISSING or step.op == Op.TO_FLOAT32:
            for i, source in enumerate(step.sources):
                inverse = _INVERSES.get(step.op)
                numbers[source] += [inverse(v, step.values[i]) if inverse else v for v in numbers[first + i]]
                if step.op == Op.AS_MISSING:
                    numbers[source].append(step.values[i : i + 1])
    columns: dict[int, Any] = {}
    for i in range(program.inputs):
        pool = np.array(words[i], object) if words[i] else np.concatenate(numbers[i] or [np.arange(2.0)])
        columns[i] = pool[random.integers(len(pool), size=ROWS)]
        columns[i][random.integers(ROWS // 4, size=ROWS // 4 // program.inputs + 1)] = np.nan
        if i in categorical:
            index = pd.Index(categorical[i])
            columns[i] = pd.Categorical.from_codes(random.integers(-1, len(index), size=ROWS), index)
    return pd.DataFrame(columns)

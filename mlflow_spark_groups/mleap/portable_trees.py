"""Trees rewritten so that MLeap, which compares in float64 and sends NaN right, takes the same branches."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mlflow_spark_groups.compiled.program import Builder, Op, Program, Require, Step, Trees
from mlflow_spark_groups.mleap.bundle import makers

_NO_CATEGORY = -float(np.finfo(np.float64).max)
_INFINITY = 0x7FF0000000000000  # its bits, and so its rank among the doubles
_UFUNCS = (np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum)  # by Op

Chain = list[tuple[Op, float]]


def portable(program: Program) -> Program:
    """The same model, with splits that all send NaN right, and with scaling folded into the thresholds."""
    head, trees, made_by = program.head, program.head.terms, makers(program)
    assert isinstance(trees, Trees)
    builder = Builder(program.inputs, list(program.steps))
    builder.width += len(made_by)
    threshold, categories = trees.threshold.astype(np.float64), dict(trees.categories)
    feature, left, right = trees.feature.copy(), trees.left.copy(), trees.right.copy()
    is_categorical = np.isin(np.arange(len(feature)), list(categories))
    complete = {
        column
        for step in program.steps
        if step.op == Op.REQUIRE and step.flag & Require.NOT_NAN
        for column in step.sources
    }
    sources, copies = list(head.sources), list[int]()
    order = np.argsort(trees.feature, kind="stable")
    bounds = np.searchsorted(trees.feature[order], np.arange(len(sources) + 1))
    for place, column in enumerate(head.sources):
        splits = order[bounds[place] : bounds[place + 1]]
        sets, continuous = splits[is_categorical[splits]], splits[~is_categorical[splits]]
        root, chain = _monotone_steps(column, made_by)
        # Rounding to float32 cannot be folded into a set, and changes no category code.
        if len(sets) and any(op != Op.TO_FLOAT32 for op, _ in chain):
            root, chain = column, []
        sources[place] = root
        if chain and len(continuous):
            threshold[continuous] = _largest_input(chain, threshold[continuous])
        if column in complete or _is_never_nan(root, made_by):
            continue
        if len(moved := continuous[trees.missing_left[continuous] != 0]):
            # Splitting on -x, with the children swapped, puts NaN on the other side.
            threshold[moved] = _mirrored(threshold[moved])
            left[moved], right[moved] = trees.right[moved], trees.left[moved]
            feature[moved] = len(sources) + len(copies)
            copies += builder.add(Op.MULTIPLY, [root], -1.0)
        if len(moved := sets[trees.missing_left[sets] != 0]):
            categories.update({at: np.append(categories[at], _NO_CATEGORY) for at in moved.tolist()})
            feature[moved] = len(sources) + len(copies)
            copies += builder.add(Op.FILL, [root], _NO_CATEGORY)
    for at in np.flatnonzero(np.isnan(threshold) & (feature >= 0)).tolist():
        categories.setdefault(at, np.zeros(0))
    trees = trees._replace(
        feature=feature,
        threshold=threshold,
        left=left,
        right=right,
        missing_left=np.zeros(len(feature), bool),
        categories=categories,
    )
    return builder.finish(replace(head, sources=(*sources, *copies), terms=trees))


def _mirrored(thresholds: np.ndarray) -> np.ndarray:
    """``-x <= _mirrored(t)`` for exactly those numbers that are not ``<= t``."""
    with np.errstate(over="ignore"):
        below = np.nextafter(-thresholds, -np.inf)
    return np.select([thresholds == np.inf, np.isnan(thresholds)], [np.nan, np.inf], below)


def _monotone_steps(column: int, made_by: dict[int, tuple[Step, int]]) -> tuple[int, Chain]:
    """The earliest column from which this one follows by steps that keep order and NaN, and those steps."""
    chain: Chain = []
    while column in made_by:
        step, place = made_by[column]
        value = float(step.values[place]) if step.op <= Op.AT_MOST else 1.0
        if step.op > Op.AT_MOST and step.op != Op.TO_FLOAT32:
            break
        if not np.isfinite(value) or (step.op in (Op.MULTIPLY, Op.DIVIDE) and value <= 0):
            break
        chain.insert(0, (step.op, value))
        column = step.sources[place]
    return column, chain


def _is_never_nan(column: int, made_by: dict[int, tuple[Step, int]]) -> bool:
    if column not in made_by:
        return False
    step = made_by[column][0]
    return step.op in (Op.FILL, Op.IS_MISSING, Op.LOOKUP, Op.ONE_HOT) and not np.isnan(step.values).any()


def _largest_input(chain: Chain, thresholds: np.ndarray) -> np.ndarray:
    """By bisection, the largest double that the chain takes to at most each threshold; NaN if none does."""

    def of_rank(ranks: np.ndarray) -> np.ndarray:
        return np.copysign(np.abs(ranks).view(np.float64), ranks)

    low = np.full(len(thresholds), -_INFINITY - 1)
    high = np.full(len(thresholds), _INFINITY + 1)
    with np.errstate(all="ignore"):
        while (is_open := low + 1 < high).any():
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            values = of_rank(middle)
            for op, value in chain:
                is_rounding = op == Op.TO_FLOAT32
                values = (
                    values.astype(np.float32).astype(float) if is_rounding else _UFUNCS[op](values, value)
                )
            goes_left = values <= thresholds
            low = np.where(is_open & goes_left, middle, low)
            high = np.where(is_open & ~goes_left, middle, high)
    return np.where(low < -_INFINITY, np.nan, of_rank(low))

"""A program as three flat arrays, which is how shards hold it and kernels read it (see docs/format.md)."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlflow_spark_groups.columns.arrays import positions
from mlflow_spark_groups.compiled.program import Head, Link, Op, Program, Step, Trees

# Positions in a program's code.
INPUTS, WIDTH, STEPS, LINK, SCORES, TREES, HEAD_CODE, HEAD_NUMBERS, HEADER = range(9)
# Positions in a step's code; its sources follow.
STEP_OP, STEP_FLAG, STEP_SOURCES, STEP_VALUES, STEP_WORDS, STEP_HEADER = range(6)
# Positions in a head's numbers.
DIVISOR, CUTOFF, SLACK, FLOAT32, BASE = range(5)
# Bits of a split's flags.
MISSING_RIGHT, CATEGORICAL = 1, 2


class Flat(NamedTuple):
    code: np.ndarray  # int32
    numbers: np.ndarray  # float64
    words: list[str]


def flatten(program: Program) -> Flat:
    head, code, words = program.head, [0] * HEADER, list[str]()
    numbers: list[Any] = []
    for step in program.steps:
        code += (step.op, step.flag, len(step.sources), len(step.values), len(step.words), *step.sources)
        numbers.append(step.values)
        words += step.words
    if head.link >= Link.NEAREST:
        words.append(json.dumps(head.names))
    code[:HEADER] = (
        program.inputs,
        program.inputs + sum(step.width for step in program.steps),
        len(program.steps),
        head.link,
        len(head.base),
        len(head.terms.sizes) if isinstance(head.terms, Trees) else 0,
        len(code),
        sum(map(len, numbers)),
    )
    code += (len(head.sources), *head.sources)
    numbers += ((head.divisor, head.cutoff, head.slack, head.float32), head.base)
    tree_code, terms = (
        _flatten_trees(head.terms) if isinstance(head.terms, Trees) else ([], [head.terms.ravel()])
    )
    return Flat(
        np.concatenate([code, *tree_code], dtype=np.int32, casting="unsafe"),
        np.concatenate(numbers + terms, dtype=np.float64),
        words,
    )


def _flatten_trees(trees: Trees) -> tuple[list[Any], list[Any]]:
    is_split = trees.feature >= 0
    splits = np.flatnonzero(is_split)
    position = positions(trees.sizes)[splits]
    flags = np.where(trees.missing_left[splits], 0, MISSING_RIGHT)
    thresholds = trees.threshold[splits].astype(np.float64)
    sets: list[float] = []
    for node, members in sorted(trees.categories.items()):
        split = np.searchsorted(splits, node)
        flags[split] |= CATEGORICAL
        thresholds[split] = len(sets)
        sets += (len(members), *sorted(members))
    code = [
        (trees.values.shape[1], len(is_split), len(splits)),
        trees.sizes,
        trees.outputs,
        np.maximum(trees.feature, -1),
        flags,
        trees.left[splits] - position,  # distances are small and alike, so they compress well
        trees.right[splits] - position,
    ]
    return code, [thresholds, trees.values[~is_split].ravel(), sets]


class _Cursor:
    def __init__(self, items: Any, at: int = 0) -> None:
        self.items, self.at = items, at

    def take(self, count: int) -> Any:
        self.at += count
        return self.items[self.at - count : self.at]


def unflatten(flat: Flat, classes: Sequence[Any] = ()) -> Program:
    header = flat.code[:HEADER].tolist()
    code = _Cursor(flat.code, HEADER)
    numbers = _Cursor(flat.numbers)
    words = _Cursor(flat.words)
    steps = []
    for _ in range(header[STEPS]):
        op, flag, n_sources, n_values, n_words = code.take(STEP_HEADER).tolist()
        sources = tuple(code.take(n_sources).tolist())
        steps.append(Step(Op(op), sources, numbers.take(n_values), flag, tuple(words.take(n_words))))
    sources = tuple(code.take(int(code.take(1)[0])).tolist())
    divisor, cutoff, slack, float32 = numbers.take(BASE).tolist()
    base = numbers.take(header[SCORES])
    if header[TREES]:
        terms = _unflatten_trees(header[TREES], code, numbers)
    else:
        weights = 0 if header[LINK] == Link.SOURCES else len(sources)
        terms = numbers.take(len(base) * weights).reshape(len(base), weights)
    link = Link(header[LINK])
    names = tuple(json.loads(flat.words[-1])) if link >= Link.NEAREST else ()
    head = Head(sources, base, terms, link, tuple(classes), divisor, cutoff, slack, bool(float32), names)
    return Program(header[INPUTS], tuple(steps), head)


def trees_of(flat: Flat) -> Trees:
    trees = unflatten(flat).head.terms
    assert isinstance(trees, Trees)
    return trees


def _unflatten_trees(count: int, code: _Cursor, numbers: _Cursor) -> Trees:
    leaf_width, n_nodes, n_splits = code.take(3).tolist()
    sizes, outputs, feature = code.take(count), code.take(count), code.take(n_nodes)
    splits = np.flatnonzero(feature >= 0)
    position = positions(sizes)[splits]

    def per_node(of_splits: np.ndarray, of_leaves: Any) -> np.ndarray:
        spread = np.full(n_nodes, of_leaves, of_splits.dtype)
        spread[splits] = of_splits
        return spread

    flags = code.take(n_splits)
    left = per_node(code.take(n_splits) + position, -1)
    right = per_node(code.take(n_splits) + position, -1)
    threshold = per_node(numbers.take(n_splits), 0.0)
    values = np.zeros((n_nodes, leaf_width))
    values[feature < 0] = numbers.take((n_nodes - n_splits) * leaf_width).reshape(-1, leaf_width)
    categories = {
        int(node): numbers.take(int(numbers.take(1)[0])) for node in splits[flags & CATEGORICAL > 0]
    }
    missing_left = per_node(flags & MISSING_RIGHT == 0, False)
    return Trees(sizes, outputs, feature, threshold, left, right, missing_left, values, categories)

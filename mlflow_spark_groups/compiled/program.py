"""A model as plain arrays: preprocessing steps or a network's layers, then a linear model or trees.

A program works on a table of float64 columns. It starts as the model's inputs, each step appends the
columns it makes, and the head reads any of them. A null is NaN. Text is read only by ``Op.LOOKUP``.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Columns = tuple[int, ...]
REFUSE = np.inf  # as a lookup's result: the model does not take this value


class NotCompilable(Exception):
    """The model cannot be written exactly as a program. The message is the reason shown to users."""


class Op(IntEnum):
    """What a step does. Up to ``FILL``, a step has one value, and makes one column, per source."""

    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    AT_LEAST = 4
    AT_MOST = 5
    FILL = 6  # the value where the source is NaN
    AS_MISSING = 7  # NaN where the source equals the value; one value per source too
    IS_MISSING = 8
    TO_FLOAT32 = 9
    REQUIRE = 10  # makes no columns; the flag is a Require
    LOOKUP = 11  # values: the results for null, for unknown and for each key, then any numeric keys
    ONE_HOT = 12  # the flag is the width; a code outside 0..width-1 gives zeros
    DENSE = 13  # the flag is the width; values: for each column made, a bias and a weight per source
    RELU = 14
    TANH = 15
    SIGMOID = 16


class Rounding(IntEnum):
    """What an arithmetic step does when its sources are float32, as its flag."""

    NONE = 0  # computes in float64
    RESULT = 1  # like `x32 -= v64` in NumPy
    BOTH = 2  # like `x32 -= v32`


class Require(IntEnum):
    """Values for which the model refuses a row, as bits."""

    NOT_NAN = 1
    NOT_INFINITE = 2
    FINITE = 3
    NOT_FLOAT32 = 4  # stands alone, and concerns the columns' types rather than their values


class Link(IntEnum):
    """How a head's scores become the answer. From ``SHARES`` to ``VOTE``, the model is a classifier.

    Its label is that of the first highest score or, given one score, the second class if the score
    is above the cutoff.
    """

    IDENTITY = 0
    EXP = 1
    SIGMOID = 2
    NORMALISED_EXP = 3
    SHARES = 4  # the scores are the probabilities
    LOGISTIC = 5  # one score for two classes
    SOFTMAX = 6
    ONE_VS_REST = 7  # a logistic per class, normalised
    VOTE = 8  # labels only
    ISOLATION = 9  # -2 ** -score says how normal a row is, and below the cutoff it is an outlier
    NEAREST = 10  # each score is x . c - c . c / 2, for a cluster's centre c
    PROJECTION = 11  # the scores are a transformer's columns
    SOURCES = 12  # so are the head's sources themselves; there are no weights


class Method(IntEnum):
    """What a program is asked for, by the name of the model's method."""

    PREDICT = 0
    PREDICT_PROBA = 1
    DECISION_FUNCTION = 2
    SCORE_SAMPLES = 3
    TRANSFORM = 4


METHODS = {method.name.lower(): method.value for method in Method}


class Step(NamedTuple):
    op: Op
    sources: Columns
    values: np.ndarray
    flag: int = 0
    words: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        """How many columns the step makes."""
        if self.op in (Op.ONE_HOT, Op.DENSE):
            return self.flag
        return 0 if self.op == Op.REQUIRE else len(self.sources)


class Trees(NamedTuple):
    """Trees with their nodes end to end. A row goes left if its value is at most the threshold."""

    sizes: np.ndarray  # nodes per tree; a tree's first node is its root
    outputs: np.ndarray  # per tree, the first score that its leaves add to
    feature: np.ndarray  # per node, a position in the head's sources; -1 for a leaf
    threshold: np.ndarray
    left: np.ndarray  # per node, a later node of the same tree, counted from its root
    right: np.ndarray
    missing_left: np.ndarray
    values: np.ndarray  # (nodes, leaf width); only leaves count
    categories: Mapping[int, np.ndarray] = {}  # node -> the values that go left, instead of a threshold


@dataclass(frozen=True)
class Head:
    """``scores = (base + terms) / divisor``, where the terms are the weighted sources or the leaves."""

    sources: Columns
    base: np.ndarray  # one per score
    terms: np.ndarray | Trees  # weights are (scores, sources)
    link: Link = Link.IDENTITY
    classes: tuple[Any, ...] = ()  # Python ints, floats, strings or booleans
    divisor: float = 1.0
    cutoff: float = 0.0
    # How far the model's own arithmetic may be from ours: per unit of the terms' magnitude for weights,
    # and absolute for trees. Rows that this could change are left to the model's own method.
    slack: float = 0.0
    float32: bool = False  # whether the scores are rounded to float32 after each tree
    names: tuple[str, ...] = ()  # of the columns that `transform` gives, if the model names them


@dataclass(frozen=True)
class Program:
    inputs: int
    steps: tuple[Step, ...]
    head: Head


@dataclass
class Builder:
    """Collects the steps of a program. Each method gives the columns that its step makes."""

    inputs: int
    steps: list[Step] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.width = self.inputs

    def add(
        self, op: Op, sources: Iterable[int], values: ArrayLike = (), flag: int = 0, words: Iterable[str] = ()
    ) -> Columns:
        step = Step(op, tuple(sources), np.asarray(values, np.float64), flag, tuple(words))
        if op <= Op.AS_MISSING and step.values.shape != (len(step.sources),):
            step = step._replace(values=np.broadcast_to(step.values, len(step.sources)))
        self.steps.append(step)
        self.width += step.width
        return tuple(range(self.width - step.width, self.width))

    def require(self, sources: Iterable[int], rule: Require) -> None:
        self.add(Op.REQUIRE, sources, flag=rule)

    def lookup(
        self, source: int, keys: Sequence[Any], results: Sequence[float], missing: float, unknown: float
    ) -> int:
        """Map one column through a table whose keys are all text or all numbers."""
        pairs = sorted(zip(keys, results, strict=True))
        values = [missing, unknown, *(result for _, result in pairs)]
        ordered = [key for key, _ in pairs]
        if ordered and isinstance(ordered[0], str):
            return self.add(Op.LOOKUP, [source], values, words=ordered)[0]
        if any(not abs(key) < 2**53 for key in ordered):
            raise NotCompilable("a category is too large for float64 to tell it from its neighbours")
        return self.add(Op.LOOKUP, [source], values + ordered)[0]

    def finish(self, head: Head) -> Program:
        return Program(self.inputs, tuple(self.steps), head)

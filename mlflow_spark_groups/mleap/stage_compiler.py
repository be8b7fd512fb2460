"""Pipelines whose stages read and write named columns, as Spark ML's and MLeap's do, as programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mlflow_spark_groups.compiled.program import (
    REFUSE,
    Builder,
    Columns,
    Head,
    Link,
    NotCompilable,
    Op,
    Require,
)
from mlflow_spark_groups.mleap.bundle import Bundle

MOST_COLUMNS = 2**20  # made by all of a pipeline's stages together
WIDEST_OUTPUT = 2**10  # of a pipeline without a model


class Stage(NamedTuple):
    """What makes one named column. ``apply`` takes a builder and each input's value, and gives a value.

    A value is a program's columns or, for a prediction, a head.
    """

    name: str
    inputs: Sequence[tuple[str, int]]  # name and vector length; 0 for a scalar
    output: str
    apply: Callable[..., Columns | Head]
    predicts: bool = False
    reads_predictions: bool = False


def plan(stages: Sequence[Stage]) -> tuple[list[Stage], dict[str, int]]:
    """The stages that the last one depends on, and the columns that they read from outside."""
    if not stages:
        raise NotCompilable("the pipeline has no stages")
    used, wanted = [], {stages[-1].output}
    for stage in reversed(stages):
        if stage.output in wanted:
            used.append(stage)
            wanted.remove(stage.output)
            wanted.update(name for name, _ in stage.inputs)
        elif stage.predicts:
            raise NotCompilable(f"{stages[-1].name} ends the pipeline, and does not follow from {stage.name}")
    made: set[str] = set()
    columns: dict[str, int] = {}
    for stage in reversed(used):
        for name, width in stage.inputs:
            if name not in made:
                columns[name] = max(width, columns.get(name, 0))
        made.add(stage.output)
    return used[::-1], columns


def link(stages: Sequence[Stage]) -> Bundle:
    used, columns = plan(stages)
    values: dict[str, Columns | Head] = {}
    total = 0
    for name, width in columns.items():
        _check_width(total := total + (width or 1))
        values[name] = tuple(range(total - (width or 1), total))
    builder = Builder(total)
    for stage in used:
        for name, width in stage.inputs:
            value = values[name]
            if isinstance(value, Head) and not stage.reads_predictions:
                raise NotCompilable(f"{stage.name} reads {name!r}, which is another model's prediction")
            if not isinstance(value, Head) and width and len(value) != width:
                raise NotCompilable(f"{stage.name} expects {width} values in {name!r}, and gets {len(value)}")
            _check_width(total := total + (1 if isinstance(value, Head) else len(value)))
        try:
            values[stage.output] = stage.apply(builder, *(values[name] for name, _ in stage.inputs))
        except NotCompilable as error:
            raise NotCompilable(f"in {stage.name}, {error}") from error
        _check_width(builder.width)
    last = values[used[-1].output]
    return Bundle(builder.finish(last if isinstance(last, Head) else _as_head(builder, last)), columns)


def _check_width(columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise NotCompilable(f"the pipeline handles more than {MOST_COLUMNS:,} values a row")


def _as_head(builder: Builder, columns: Columns) -> Head:
    if not 0 < len(columns) <= WIDEST_OUTPUT:
        raise NotCompilable(f"the pipeline has no model, and its output is not 1 to {WIDEST_OUTPUT:,} wide")
    builder.require(columns, Require.FINITE)  # one NaN would spread to the whole row
    return Head(columns, np.zeros(len(columns)), np.eye(len(columns)))


def index(
    builder: Builder, source: Columns, keys: Sequence[Any], codes: Sequence[float], keep: bool
) -> Columns:
    """Anything else gets the next code, or is refused: a row that Spark would skip cannot be answered."""
    other = len(keys) if keep else REFUSE
    return (builder.lookup(source[0], keys, codes, other, other),)


def index_vector(
    builder: Builder, columns: Columns, maps: dict[int, dict[float, int]], keep: bool
) -> Columns:
    return tuple(
        index(builder, (at,), list(maps[i]), list(maps[i].values()), keep)[0] if i in maps else at
        for i, at in enumerate(columns)
    )


def one_hot(builder: Builder, source: Columns, size: int, keep: bool, drop_last: bool) -> Columns:
    _check_width(size)
    codes = _codes_of(builder, source[0])
    if codes is None or not np.isin(codes, np.arange(size + keep)).all():
        # Refuse fractions, and give what is out of range the extra code.
        keys = range(-1, size + 1) if keep else range(size)
        if keep:
            source = builder.add(Op.AT_MOST, builder.add(Op.AT_LEAST, source, -1), size)
        source = (builder.lookup(source[0], keys, [key % (size + 1) for key in keys], REFUSE, REFUSE),)
    return builder.add(Op.ONE_HOT, source, flag=max(size + keep - drop_last, 0))


def _codes_of(builder: Builder, column: int) -> np.ndarray | None:
    """Every value that a column can hold, if a recent lookup made it. Then no check is needed."""
    end = builder.width
    for step in reversed(builder.steps[-256:]):
        end -= step.width
        if end <= column:
            return step.values[step.values != REFUSE] if step.op == Op.LOOKUP else None
    return None


def impute(builder: Builder, source: Columns, marker: float, surrogate: float) -> Columns:
    if not np.isnan(marker):
        source = builder.add(Op.AS_MISSING, source, marker)
    return builder.add(Op.FILL, source, surrogate)


def standardize(
    builder: Builder, columns: Columns, mean: np.ndarray | None, std: np.ndarray | None
) -> Columns:
    if mean is not None:
        columns = builder.add(Op.SUBTRACT, columns, mean)
    if std is not None:
        columns = builder.add(Op.MULTIPLY, columns, np.divide(1, std, out=np.zeros(len(std)), where=std != 0))
    return columns


def indexes(count: int) -> tuple[float, ...]:
    """The classes of a classifier that predicts an index."""
    return tuple(map(float, range(count)))


def logit(threshold: float) -> float:
    with np.errstate(divide="ignore"):
        return float(np.log(np.float64(threshold) / (1 - threshold)))


def with_thresholds(head: Head, thresholds: Sequence[float] | None) -> Head:
    """The label becomes the class with the highest probability per threshold."""
    if not thresholds or len(set(thresholds)) == 1:
        return head
    if head.link != Link.LOGISTIC:
        raise NotCompilable(f"the classes have unequal thresholds, {list(thresholds)}")
    return replace(head, cutoff=logit(thresholds[1] / sum(thresholds)))


def relabel(head: Columns | Head, labels: Sequence[Any]) -> Head:
    if not isinstance(head, Head) or not head.classes:
        raise NotCompilable("the input is not a classifier's prediction")
    # A label indexer that keeps invalid values adds one class, which Spark names like this.
    classes = (*labels, "__unknown")[: len(head.classes)]
    if len(set(classes)) < len(head.classes):
        raise NotCompilable(f"{len(head.classes)} classes have only {len(set(labels))} labels")
    return replace(head, classes=classes)

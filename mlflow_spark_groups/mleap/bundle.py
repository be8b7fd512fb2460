"""A loaded bundle: a program, and the names of its input columns."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mlflow_spark_groups.compiled.input_matrix import DOUBLE, REFUSED, read_columns
from mlflow_spark_groups.compiled.program import Builder, Head, Link, Op, Program, Step
from mlflow_spark_groups.compiled.program_bank import Bank, run
from mlflow_spark_groups.errors import InputError, ScoringError

# How the JVM prints integers, doubles and booleans: no sign, zero or space that it would leave out.
_PRINTED = re.compile(r"-?(0|[1-9]\d{0,14})(\.0|\.\d*[1-9])?(E-?\d{1,3})?|true|false")


class Bundle:
    """An MLeap bundle or a Spark ML model, scored without a JVM.

    Attributes
    ----------
    columns : dict
        Each input column's name, with its length if it holds vectors and 0 if it holds scalars.
    classes_ : numpy.ndarray
        A classifier's labels, in the order of its probabilities. Other models lack this attribute.
    """

    def __init__(self, program: Program, columns: Mapping[str, int]) -> None:
        self.program, self.columns = program, dict(columns)
        self._banks: dict[frozenset[int], Bank] = {}
        if program.head.classes:
            self.classes_ = np.array(program.head.classes)

    def __repr__(self) -> str:
        return f"Bundle(columns={list(self.columns)})"

    @property
    def names(self) -> list[str]:
        """The column that each of the program's inputs comes from."""
        return [name for name, width in self.columns.items() for _ in range(width or 1)]

    def predict(self, rows: pd.DataFrame) -> np.ndarray:
        """A value or label per row. Columns bind by name, and others are ignored."""
        out = self._score(rows, proba=False)
        if self.program.head.classes:
            return self.classes_[out[:, 0].astype(np.intp)]
        return out[:, 0] if out.shape[1] == 1 else out

    def predict_proba(self, rows: pd.DataFrame) -> np.ndarray:
        """A classifier's probabilities, in the order of ``classes_``."""
        if not self.has_probabilities:
            raise InputError("This model gives no probabilities. Call predict instead.")
        return self._score(rows, proba=True)

    @property
    def has_probabilities(self) -> bool:
        return Link.SHARES <= self.program.head.link < Link.VOTE

    def reading_numbers(self, names: Collection[str]) -> Bundle:
        """The same model for frames in which these columns hold numbers or booleans."""
        inputs = {place for place, name in enumerate(self.names) if name in names}
        return Bundle(_with_numeric_keys(self.program, inputs), self.columns)

    def _score(self, rows: pd.DataFrame, proba: bool) -> np.ndarray:
        if not isinstance(rows, pd.DataFrame):
            raise InputError(
                f"Got a {type(rows).__name__}. Pass a pandas DataFrame with {list(self.columns)}."
            )
        parts = [part for name, width in self.columns.items() for part in _read(rows, name, width)]
        inputs = read_columns(parts, len(rows))
        numeric = frozenset(np.flatnonzero(inputs.kinds <= DOUBLE).tolist())
        if numeric not in self._banks:
            self._banks[numeric] = Bank.of(_with_numeric_keys(self.program, numeric))
        out, status = run(self.program, inputs, proba, self._banks[numeric])
        if len(refused := np.flatnonzero(status == REFUSED)):
            first = rows.iloc[refused[:1]][list(self.columns)].to_dict("records")[0]
            raise ScoringError(
                f"The model does not take {len(refused):,} of {len(rows):,} rows, such as {first!r:.400}. "
                "Look for an unseen category, a missing or infinite value, or a column of another type. Leave "
                "such rows out, or fit a model that takes them, as with an imputer or handleInvalid='keep'."
            )
        return out


def _read(rows: pd.DataFrame, name: str, width: int) -> list[Any]:
    if (found := list(rows.columns).count(name)) != 1:
        raise InputError(
            f"The model reads the column {name!r}, and the data has {found} of that name. Give one."
        )
    column = rows[name]
    if not width:
        return [column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array]
    try:
        cells = [cell.toArray() if hasattr(cell, "toArray") else cell for cell in column]
        return list(np.array(cells, np.float64).reshape(len(rows), width).T)
    except (TypeError, ValueError) as error:
        raise InputError(f"Every row of {name!r} must be a vector or list of {width} numbers.") from error


def _with_numeric_keys(program: Program, numeric: Collection[int]) -> Program:
    """Spark and MLeap index a number by its text, so a string indexer also takes the numbers it spells."""

    def adapt(step: Step) -> Step:
        if not step.words or (step.sources[0] < program.inputs and step.sources[0] not in numeric):
            return step
        pairs = dict(zip(step.words, step.values[2:].tolist(), strict=True))
        missing = pairs.pop("NaN", step.values[0])
        if not all(map(_PRINTED.fullmatch, pairs)):
            return step
        keys = [float({"true": "1", "false": "0"}.get(word, word)) for word in pairs]
        if len(set(keys)) < len(keys) or any(abs(key) >= 2**53 for key in keys):
            return step
        builder = Builder(0)
        builder.lookup(step.sources[0], keys, list(pairs.values()), missing, step.values[1])
        return builder.steps[0]

    return replace(program, steps=tuple(map(adapt, program.steps)))


def graft(program: Program, builder: Builder, places: dict[int, int], start: int = 0) -> Head:
    """Add a program's steps to a builder in which ``places`` says where each of its inputs is."""
    width = program.inputs
    for step in program.steps[start:]:
        made = builder.add(step.op, [places[at] for at in step.sources], step.values, step.flag, step.words)
        places.update(enumerate(made, width))
        width += step.width
    return replace(program.head, sources=tuple(places[at] for at in program.head.sources))


def makers(program: Program) -> dict[int, tuple[Step, int]]:
    """For each column but the inputs, the step that makes it and its place among that step's columns."""
    made = ((step, place) for step in program.steps if step.op != Op.REQUIRE for place in range(step.width))
    return dict(enumerate(made, program.inputs))

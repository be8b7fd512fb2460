"""A bundle's bytes, with the evidence that they predict what their source does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.columns.names import locate
from mlflow_spark_groups.compiled.program import NotCompilable, Trees
from mlflow_spark_groups.compiled.tolerance import close
from mlflow_spark_groups.errors import InputError, ScoringError
from mlflow_spark_groups.frameworks.entries import compile_model
from mlflow_spark_groups.frameworks.mleap.bundle import Bundle
from mlflow_spark_groups.frameworks.mleap.reader import read_zip
from mlflow_spark_groups.frameworks.mleap.writer import write

TIE = 1e-12


class Answers(NamedTuple):
    predicted: np.ndarray
    probabilities: np.ndarray | None = None


class Checked(NamedTuple):
    data: bytes
    classify: bool
    predicted: np.ndarray
    truth: np.ndarray | None


def column(rows: pd.DataFrame, name: str | None) -> np.ndarray | None:
    return None if name is None else rows[name].to_numpy()


def require_columns(present: Sequence[str], wanted: Sequence[str | None]) -> None:
    locate([name for name in wanted if name is not None], list(present))


def require_rows(rows: pd.DataFrame) -> None:
    if not len(rows):
        raise InputError("data has no rows to check the bundle on. Pass rows that the model can score.")


def answers(bundle: Bundle, rows: pd.DataFrame) -> Answers:
    return Answers(bundle.predict(rows), bundle.predict_proba(rows) if bundle.has_probabilities else None)


def check_python_model(
    model: Any, rows: pd.DataFrame, features: Sequence[str] | None, target: str | None
) -> Checked:
    """Write a loaded bundle, or any model that compiles, and compare it with the model's own methods."""
    framework = frameworks.of(model)
    if not (features := features or framework.features(model)):
        raise InputError(f"{type(model).__name__} does not know its columns' names. Pass features=[...].")
    require_columns(list(rows.columns), [*features, target])
    require_rows(rows)
    inputs = rows[list(features)]
    try:
        bundle = model
        if not isinstance(model, Bundle):
            bundle = Bundle(compile_model(model, features), dict.fromkeys(features, 0))
        data = write(bundle)
        written = read_zip(data)
    except NotCompilable as error:
        raise InputError(
            f"MLeap cannot express this {type(model).__name__} exactly: {error}. "
            "Change that step, or use log_model, which takes any model."
        ) from error
    expected = Answers(
        np.asarray(framework.predict(model, inputs, "predict", {})).reshape(len(rows)),
        framework.predict(model, inputs, "predict_proba", {}) if written.has_probabilities else None,
    )
    head = bundle.program.head
    is_single = np.dtype(np.float32) in (*inputs.dtypes, *(a.dtype for a in expected if a is not None))
    is_single |= not isinstance(head.terms, Trees) and head.terms.dtype == np.float32
    compare(answers(written, inputs), expected, bool(head.classes), is_single)
    return Checked(data, bool(head.classes), expected.predicted, column(rows, target))


def compare(found: Answers, expected: Answers, classify: bool, is_single: bool = False) -> None:
    if not classify:
        agrees = close(found.predicted, expected.predicted, single=is_single)
    else:
        agrees = found.predicted.astype(object) == expected.predicted.astype(object)
    if found.probabilities is not None and expected.probabilities is not None:
        # Which of two tied classes wins hangs on the last rounding, even between Spark's own methods.
        best = expected.probabilities.max(axis=1, keepdims=True)
        agrees |= (expected.probabilities >= best - TIE).sum(axis=1) > 1
        alike = close(found.probabilities, expected.probabilities, single=is_single, scale=1)
        _require(np.asarray(alike.all(axis=1)), found.probabilities, expected.probabilities)
    _require(agrees, found.predicted, expected.predicted)


def _require(agrees: np.ndarray, found: np.ndarray, expected: np.ndarray) -> None:
    if len(wrong := np.flatnonzero(~agrees)):
        ours, theirs = (values[wrong[:1]].tolist()[0] for values in (found, expected))
        raise ScoringError(
            f"The bundle and the model disagree on {len(wrong):,} of {len(agrees):,} rows: on row {wrong[0]} "
            f"the bundle gives {ours!r} and the model {theirs!r}. Nothing was uploaded. MLeap computes in "
            "float64, so fit and check the model on float64 columns, or use log_model instead."
        )

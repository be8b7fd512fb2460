"""Comparing a written bundle's predictions with those of the model that it came from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mlflow_spark_groups.columns.names import locate
from mlflow_spark_groups.compiled.tolerance import close
from mlflow_spark_groups.errors import InputError, ScoringError
from mlflow_spark_groups.mleap.bundle import Bundle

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
        in_bundle, in_model = (values[wrong[:1]].tolist()[0] for values in (found, expected))
        raise ScoringError(
            f"The bundle and the model disagree on {len(wrong):,} of {len(agrees):,} rows: on row {wrong[0]} "
            f"the bundle gives {in_bundle!r} and the model {in_model!r}. Nothing was uploaded. MLeap computes in "
            "float64, so fit and check the model on float64 columns, or use log_model instead."
        )

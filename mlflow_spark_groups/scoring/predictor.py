"""Scoring with a model's own method, or with the user's function."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.frameworks.bare_arrays import for_arrays, ignores_names
from mlflow_spark_groups.frameworks.base import Framework
from mlflow_spark_groups.frameworks.entries import output_names
from mlflow_spark_groups.pack.traits import PREDICTION, TRANSFORM

Answers = dict[str, np.ndarray]  # for each output, one value or one flat vector per row
POINT_NAMES = (
    PREDICTION,
    "yhat",
    "mean",
    "predicted_mean",
    "forecast",
    "point",
    "median",
)  # among several outputs


@dataclass(frozen=True, slots=True)
class Predictor:
    """A model that is ready to be called."""

    framework: Framework
    model: Any
    classes: Sequence[Any]
    settings: Mapping[str, Any]  # the pack's, with its functions
    bare: Any = None  # the model again, if it does the same with a matrix of the features

    @classmethod
    def of(
        cls,
        model: Any,
        settings: Mapping[str, Any],
        classes: Sequence[Any] = (),
        features: list[str] | None = None,
    ) -> Predictor:
        framework = frameworks.of(model)
        if "predict" in settings:
            return cls(framework, model, classes, settings)
        bare = for_arrays(model, features) if features else None
        return cls(framework, framework.prepare(model, settings), classes, settings, bare)

    @property
    def may_depend_on_other_rows(self) -> bool:
        """False for the libraries' own estimators, and where low precision would look like dependence."""
        is_plain = type(self.model).__module__.startswith(("sklearn.dummy", "lightgbm.", "xgboost."))
        is_coarse = self.settings.get("precision", "float32") != "float32"
        return "predict" in self.settings or not (is_plain or is_coarse or ignores_names(self.model))

    @property
    def takes_matrix(self) -> bool:
        return self.bare is not None

    @property
    def takes_columns(self) -> bool:
        return self.framework.takes_columns and "predict" not in self.settings

    def __call__(
        self, rows: pd.DataFrame | np.ndarray | dict[str, Any], method: str, named: bool = False
    ) -> Answers:
        """With ``named``, each column that ``transform`` gives is an output, if the model names them."""
        count = _count(rows)  # before the model can change its frame
        result = self._call(rows, method)
        result = result.toarray() if hasattr(result, "toarray") else result
        return per_output(_by_name(self.model, result) if named and method == TRANSFORM else result, count)

    def point(
        self, rows: pd.DataFrame | np.ndarray, method: str, targets: Sequence[str]
    ) -> np.ndarray | None:
        """What is measured against the targets, as (rows, targets), or None if no output stands for them."""
        count, result = len(rows), self._call(rows, method)
        if isinstance(result, pd.DataFrame | Mapping) and (chosen := point_outputs(result, targets)):
            result = {name: result[name] for name in chosen}
        matrix = np.column_stack(list(per_output(result, count).values()))
        return matrix if matrix.shape[1] == len(targets) else None

    def _call(self, rows: pd.DataFrame | np.ndarray | dict[str, Any], method: str) -> Any:
        if isinstance(rows, np.ndarray):
            return getattr(self.bare, method)(rows)
        if "predict" in self.settings:
            return self.settings["predict"](self.model, rows)
        return self.framework.predict(self.model, rows, method, self.settings)


def point_outputs(outputs: Iterable[Any], targets: Sequence[str]) -> list[Any]:
    """Among named outputs, those that predict the targets; none if their names do not tell."""
    by_name = {str(name).lower(): name for name in outputs}
    choices = [targets, *([name] for name in POINT_NAMES if len(targets) == 1)]
    chosen: Sequence[str] = next((c for c in choices if all(name.lower() in by_name for name in c)), [])
    return [by_name[name.lower()] for name in chosen]


def _by_name(model: Any, result: Any) -> Any:
    """Each column as floats, unless it holds text."""
    names = list(result.columns) if isinstance(result, pd.DataFrame) else output_names(model)
    if names is None:
        return result
    if isinstance(result, np.ndarray) and result.dtype.kind in "fiub":
        return dict(zip(names, result.T.astype(np.float64), strict=True))
    columns = dict(zip(names, np.array(result, object).T, strict=True))
    for name, cells in columns.items():
        cells[pd.isna(cells)] = None
        columns[name] = cells if pd.api.types.infer_dtype(cells) == "string" else cells.astype(np.float64)
    return columns


def _count(rows: pd.DataFrame | np.ndarray | dict[str, Any]) -> int:
    return len(next(iter(rows.values())) if isinstance(rows, dict) else rows)


def per_output(result: Any, rows: int) -> Answers:
    if isinstance(result, tuple):
        result = {f"_{i}": part for i, part in enumerate(result)}
    parts = result if isinstance(result, Mapping) else {PREDICTION: result}
    return {str(name): _per_row(part, rows) for name, part in parts.items()}


def _per_row(part: Any, rows: int) -> np.ndarray:
    array = np.asarray(part)
    if rows == 1 and not array.ndim and array.dtype != object:  # squeeze() makes a scalar of one row's answer
        return array.reshape(1)
    if array.shape[:1] != (rows,):
        raise ValueError(
            f"it gave an array of shape {array.shape} for {rows} rows; give one prediction a row"
        )
    if isinstance(part, pd.Series | pd.DataFrame) and part.index.dtype.kind == "i":
        # Rows are numbered from 0, so those numbers in another order say where each value belongs.
        order = np.argsort(part.index.to_numpy())
        array = array[order] if np.array_equal(part.index[order], np.arange(rows)) else array
    return array.reshape(rows) if array.size == rows else array.reshape(rows, -1)

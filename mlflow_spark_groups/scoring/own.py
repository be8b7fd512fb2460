"""Scoring with a model's own method, or with the user's function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.frameworks.arrays import for_arrays
from mlflow_spark_groups.frameworks.base import Framework
from mlflow_spark_groups.pack.columns import Column
from mlflow_spark_groups.pack.manifest import Spec

PREDICTION = "prediction"


class Predictor(NamedTuple):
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
    def takes_columns(self) -> bool:
        return self.framework.takes_columns and "predict" not in self.settings

    def __call__(
        self, rows: pd.DataFrame | np.ndarray | dict[str, Any], method: str
    ) -> dict[str, np.ndarray]:
        """Each output as one value, or one flat vector, per row."""
        if isinstance(rows, np.ndarray):
            result = getattr(self.bare, method)(rows)
        elif "predict" in self.settings:
            result = self.settings["predict"](self.model, rows)
        else:
            result = self.framework.predict(self.model, rows, method, self.settings)
        if isinstance(result, tuple):
            result = {f"_{i}": part for i, part in enumerate(result)}
        parts = result if isinstance(result, Mapping) else {PREDICTION: result}
        count = len(next(iter(rows.values())) if isinstance(rows, dict) else rows)
        return {str(name): _per_row(part, count) for name, part in parts.items()}

    def depends_on_other_rows(self, rows: pd.DataFrame, answers: Mapping[str, np.ndarray]) -> bool:
        """Whether the later rows, given alone, get other predictions: as they do from a forecaster."""
        half = len(rows) // 2
        try:
            alone = self(rows.iloc[half:].reset_index(drop=True), "predict")
        except Exception:
            return True
        return not all(agree_closely(alone[name], answers[name][half:]) for name in answers)


def agree_closely(ours: np.ndarray, own: np.ndarray) -> bool:
    """The promise: equal labels, and numbers within 1e-9 of their scale, or 1e-5 in float32."""
    if ours.dtype == object or own.dtype.kind != "f":
        return np.array_equal(ours.ravel(), own.ravel())
    tolerance = (1e-5 if own.dtype == np.float32 else 1e-9) * np.abs(np.nan_to_num(own)).max(initial=0)
    return np.allclose(ours.ravel(), own.ravel(), rtol=0, atol=tolerance, equal_nan=True)


def veto(spec: Spec) -> str | None:
    """Why no model of this pack is compiled, if so."""
    if spec.has_predict:
        return "the pack has a predict function"
    return None if spec.method in ("", "predict", "predict_proba") else f"the pack's method is {spec.method}"


def _per_row(part: Any, rows: int) -> np.ndarray:
    array = np.asarray(part)
    if array.shape[:1] != (rows,):
        raise ValueError(
            f"it gave an array of shape {array.shape} for {rows} rows; give one prediction a row"
        )
    return array.reshape(rows) if array.size == rows else array.reshape(rows, -1)


def describe_outputs(results: Mapping[str, np.ndarray]) -> list[Column]:
    outputs = []
    for name, array in results.items():
        width = array.shape[1] if array.ndim > 1 else None
        kind = pd.api.types.infer_dtype(array.ravel(), skipna=True)
        types = {
            "floating": "double",
            "mixed-integer-float": "double",
            "integer": "int64",
            "boolean": "bool",
            "string": "string",
        }
        if kind not in types:
            raise InputError(f"The model predicts {kind} values. Predict numbers, booleans or text.")
        outputs.append(
            Column(name, "float" if width and array.dtype == np.float32 else types[kind], width=width)
        )
    return outputs


def label_output(classes: set[Any]) -> tuple[list[Any], Column]:
    """All labels of a pack's classifiers in order, and the column that holds one."""
    kinds = set(map(type, classes))
    if str in kinds and len(kinds) > 1:
        raise InputError("Some models have text labels and others have numbers. Give the labels one type.")
    kind = next(kind for kind in (str, float, int, bool) if kind in kinds)
    name = {str: "string", float: "double", int: "int64", bool: "bool"}[kind]
    return sorted(map(kind, classes)), Column(PREDICTION, name)

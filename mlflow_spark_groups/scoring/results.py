"""Predictions in input order, and the forms in which callers want them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack.manifest import Spec
from mlflow_spark_groups.pack.traits import PREDICTION, PROBA

LEVEL = "model_level"
BOUNDS = ("_lower", "_upper")  # after the name of the prediction's column
_DTYPES = {"double": np.float64, "float": np.float32, "int64": np.int64, "bool": np.bool_, "string": object}


def outputs_of(spec: Spec, method: str) -> list[Column]:
    """What a method gives. Raises for one that the pack does not have."""
    methods = ["predict", PROBA] if spec.classes else list(dict.fromkeys([spec.method, *spec.methods]))
    if method not in methods:
        raise InputError(
            f"method is {method!r}, but this model has only {' and '.join(map(repr, methods))}. "
            "Probabilities need classifiers; any other method must be given when the pack is made."
        )
    return (
        [Column(PREDICTION, "double", width=len(spec.classes))]
        if spec.classes and method == PROBA
        else spec.methods.get(method, spec.outputs)
    )


def with_absent(answers: dict[str, np.ndarray], outputs: list[Column], rows: int) -> dict[str, np.ndarray]:
    """Named outputs, with nulls for those that only other groups' models have."""
    filled = {
        output.name: np.full(rows, np.nan) for output in outputs if output.name not in answers
    } | answers
    text = (o.name for o in outputs if o.type == "string" and filled[o.name].dtype != object)
    return filled | {name: np.where(np.isnan(filled[name]), np.array(None), filled[name]) for name in text}


def with_bounds(spec: Spec) -> list[Column]:
    """The columns that pyfunc gives."""
    bounds = [Column(PREDICTION + side, "double") for side in BOUNDS if spec.interval]
    return [*outputs_of(spec, spec.method), *bounds]


def _error_or_null(option: str, value: Any) -> str:
    if value not in ("error", "null"):
        raise InputError(f"{option} is {value!r}. Use 'error' or 'null'.")
    return value


check_on_unknown = partial(_error_or_null, "on_unknown")
check_on_error = partial(_error_or_null, "on_error")


def blank(output: Column, rows: int) -> np.ndarray:
    return np.zeros((rows, output.width) if output.width else rows, _DTYPES[output.type])


def labels(classes: Sequence[Any], output: Column) -> np.ndarray:
    return np.array(classes, _DTYPES[output.type])


class Scores(NamedTuple):
    outputs: list[Column]
    values: list[np.ndarray]  # meaningless in rows that no model answered
    levels: np.ndarray  # -1 in those rows
    bounds: tuple[np.ndarray, ...] = ()  # the lower and the upper, if the pack has intervals
    is_history: np.ndarray | None = None  # the unanswered rows that lie in or before a forecaster's history

    def to_numpy(self) -> dict[str, np.ndarray]:
        """An unanswered row is NaN among floats, and None among anything else."""
        unanswered, arrays = self.levels < 0, {}
        for output, values in zip(self.outputs, self.values, strict=True):
            if np.count_nonzero(unanswered):
                values = values if values.dtype.kind == "f" else values.astype(object)
                values[unanswered] = None
            arrays[output.name] = values
        return arrays

    def to_arrow(self) -> pa.Array:
        """One column, which is a struct if there are several outputs."""
        mask = self.levels < 0 if (self.levels < 0).any() else None
        nulls, arrays = None if mask is None else pa.array(mask), []
        for output, values in zip(self.outputs, self.values, strict=True):
            if mask is not None and values.dtype == object:
                values[mask] = None
            if output.width:
                starts = pa.array(np.arange(len(values) + 1, dtype=np.int32) * output.width)
                arrays.append(
                    pa.ListArray.from_arrays(starts, pa.array(values.ravel(), output.arrow), mask=nulls)
                )
            else:
                arrays.append(pa.array(values, output.arrow, mask=mask))
        if len(arrays) == 1:
            return arrays[0]
        return pa.StructArray.from_arrays(arrays, [output.name for output in self.outputs], mask=nulls)

    def bound_columns(self, name: str = PREDICTION) -> dict[str, np.ndarray]:
        """By their names beside the prediction's column, with NaN in unanswered rows."""
        pairs = zip(BOUNDS, self.bounds, strict=False)
        return {name + side: np.where(self.levels < 0, np.nan, values) for side, values in pairs}

    def level_column(self) -> pa.Array:
        return pa.array(self.levels, pa.int32(), mask=self.levels < 0)

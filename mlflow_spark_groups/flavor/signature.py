"""A signature under which every column type that trained also scores."""

from __future__ import annotations

import numpy as np
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType, Array

from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.pack.manifest import Spec
from mlflow_spark_groups.scoring.results import with_bounds

_TYPES = {"double": "double", "float": "float", "bool": "boolean", "string": "string", "int64": "long"}
_CHECKED = ("double", "float", "bool", "string")


def _input(column: Column, is_key: bool) -> ColSpec:
    """Typed for people and for MLflow's tools. The pack converts and checks its input itself.

    Integers and arrays are left open, for a client that enforces the signature: MLflow's integer types refuse nulls.
    """
    if column.type in ("date", "timestamp"):
        return ColSpec("datetime", column.name)
    if column.type == "string" if is_key else column.type in _CHECKED:
        return ColSpec(_TYPES[column.type], column.name)
    return ColSpec(AnyType(), column.name)


def _output(outputs: list[Column]) -> Schema:
    first = outputs[0]
    if len(outputs) == 1 and first.width and first.type != "string":
        # spark_udf makes an array column of the shape (-1,), and an array of arrays of (-1, width).
        return Schema([TensorSpec(np.dtype(first.arrow.to_pandas_dtype()), (-1,))])
    scalars = [ColSpec(_TYPES[output.type]).type for output in outputs]
    return Schema(
        [ColSpec(Array(kind) if o.width else kind, o.name) for o, kind in zip(outputs, scalars, strict=True)]
    )


def signature_of(spec: Spec) -> ModelSignature:
    keys = {key.name for key in spec.keys}
    return ModelSignature(
        Schema([_input(column, column.name in keys) for column in spec.inputs]),
        _output(with_bounds(spec)),
        ParamSchema(
            [ParamSpec("on_unknown", "string", spec.on_unknown), ParamSpec("on_error", "string", "error")]
        ),
    )

"""Spark ML: fitted models as programs. A pack gives them back as bundles, which need no JVM."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import pandas as pd

from mlflow_spark_groups.compiled.program import NotCompilable
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.frameworks.mleap import MLeap
from mlflow_spark_groups.frameworks.sparkml.pipelines import Schema, stages_of
from mlflow_spark_groups.mleap import stage_compiler
from mlflow_spark_groups.mleap.bundle import Bundle

_Result = TypeVar("_Result")


class SparkML(MLeap):
    kind = "sparkml"
    package = "pyspark"

    def bundle(self, model: Any) -> Bundle:
        return model if isinstance(model, Bundle) else _convert(model, stage_compiler.link)

    def columns(self, model: Any) -> dict[str, int]:
        return model.columns if isinstance(model, Bundle) else _convert(model, stage_compiler.plan)[1]

    def for_example(self, model: Any, example: pd.DataFrame | None) -> Bundle:
        """The model to pack. Fitted stages do not record their columns' types, so the example gives them."""
        return _convert(model, stage_compiler.link, Schema.of_example(model, example))


def _convert(
    model: Any, use: Callable[[list[stage_compiler.Stage]], _Result], schema: Schema | None = None
) -> _Result:
    try:
        return use(stages_of(model, schema))
    except NotCompilable as error:
        raise InputError(
            f"A pack scores Spark ML models without a JVM, and cannot hold this one: {error}. "
            "Change that stage, or log the model with mlflow.spark."
        ) from error


FRAMEWORK = SparkML()

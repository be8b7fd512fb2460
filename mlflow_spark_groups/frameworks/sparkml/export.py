"""A Spark ML model as a bundle, compared with the model's own ``transform``."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pyspark.ml import PipelineModel, Transformer
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import Vectors
from pyspark.sql import DataFrame, SparkSession

from mlflow_spark_groups.columns.names import quoted
from mlflow_spark_groups.compiled.program import NotCompilable
from mlflow_spark_groups.errors import InputError, warn
from mlflow_spark_groups.frameworks.sparkml.pipelines import (
    Schema,
    label_indexer,
    members,
    outside_columns,
    stages_of,
)
from mlflow_spark_groups.internals import jvm
from mlflow_spark_groups.mleap import comparison
from mlflow_spark_groups.mleap.comparison import Answers, Checked
from mlflow_spark_groups.mleap.reader import read_zip
from mlflow_spark_groups.mleap.stage_compiler import link
from mlflow_spark_groups.mleap.writer import write


def check_spark_model(model: Transformer, data: DataFrame | pd.DataFrame, target: str | None) -> Checked:
    parts = members(model)
    predictor = next((part for part in reversed(parts) if part.hasParam("predictionCol")), None)
    if predictor is None or hasattr(model, "fit"):
        raise InputError(f"This {type(model).__name__} is not a fitted model. Export what fit returns.")
    if not jvm.is_classic(predictor):
        raise InputError("Spark Connect hides a model's parameters. Export from a classic Spark session.")
    df = _to_spark(data) if isinstance(data, pd.DataFrame) else data
    comparison.require_columns(df.columns, [target])
    try:
        bundle = link(stages_of(model, Schema.of(df)))
        zipped = write(bundle)
        written = read_zip(zipped)
    except NotCompilable as error:
        return _through_jars(PipelineModel(parts), predictor, df, target, str(error))
    comparison.require_columns(df.columns, list(bundle.columns))

    classify, output = bool(bundle.program.head.classes), predictor.getOrDefault("predictionCol")
    if parts[-1] is predictor:
        target = _as_predicted(target, parts, predictor)
    else:
        output = parts[-1].getOutputCol()
    probability = _probability_column(predictor)
    rows = _collect(model.transform(df), [*bundle.columns, output, probability, target], df.count())
    expected = _answers(rows, output, probability)
    comparison.compare(comparison.answers(written, rows), expected, classify)
    return Checked(zipped, classify, expected.predicted, comparison.column(rows, target))


def _through_jars(
    model: PipelineModel, predictor: Transformer, df: DataFrame, target: str | None, reason: str
) -> Checked:
    output, probability = predictor.getOrDefault("predictionCol"), _probability_column(predictor)
    target = _as_predicted(target, model.stages, predictor)
    transformed = model.transform(df)
    # MLeap refuses frames with types that it lacks, so it gets only what the stages read.
    read = [name for name in df.columns if name in outside_columns(model.stages)]
    carried = {name: f"{name}, from Spark" for name in (output, probability, target) if name}
    both = transformed.select(
        *map(quoted, read), *(transformed[quoted(name)].alias(alias) for name, alias in carried.items())
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bundle.zip")
        jvm.serialize_with_mleap(model, transformed, path, reason)
        rows = _collect(
            jvm.transform_with_mleap(path, both), [output, probability, *carried.values()], df.count()
        )
        zipped = path.read_bytes()
    classify = predictor.hasParam("rawPredictionCol")
    expected = _answers(rows, carried[output], probability and carried[probability])
    comparison.compare(_answers(rows, output, probability), expected, classify)
    return Checked(zipped, classify, expected.predicted, comparison.column(rows, target and carried[target]))


def _probability_column(predictor: Transformer) -> str | None:
    return (predictor.hasParam("probabilityCol") and predictor.getOrDefault("probabilityCol")) or None


def _as_predicted(target: str | None, parts: list[Transformer], predictor: Transformer) -> str | None:
    """A model that predicts a label's index is measured against that index."""
    indexed = predictor.hasParam("labelCol") and label_indexer(parts, predictor.getOrDefault("labelCol"))
    return predictor.getOrDefault("labelCol") if indexed and indexed[0] == target else target


def _answers(rows: pd.DataFrame, output: str, probability: str | None) -> Answers:
    return Answers(rows[output].to_numpy(), np.stack(rows[probability].tolist()) if probability else None)


def _collect(df: DataFrame, names: Iterable[str | None], given: int) -> pd.DataFrame:
    types, columns = dict(df.dtypes), []
    for name in dict.fromkeys(filter(None, names)):
        column = df[quoted(name)]
        if types[name] == "vector":
            column = vector_to_array(column)
        columns.append((column.cast("double") if types[name].startswith("decimal") else column).alias(name))
    rows = df.select(columns).toPandas()
    comparison.require_rows(rows)
    if len(rows) < given:
        warn(f"The model skips {given - len(rows):,} of {given:,} rows, so they are not measured.")
    return rows


def _to_spark(rows: pd.DataFrame) -> DataFrame:
    def cell(value: Any) -> Any:
        return Vectors.dense(value) if isinstance(value, list | np.ndarray) else value

    comparison.require_rows(rows)
    # Spark ML tells NaN from null, and in pandas only a float column means NaN.
    columns = [
        column.tolist()
        if column.dtype in (np.float32, np.float64)
        else column.to_numpy(object, na_value=None)
        for _, column in rows.items()
    ]
    records = [tuple(map(cell, row)) for row in zip(*columns, strict=True)]
    return SparkSession.active().createDataFrame(records, list(map(str, rows.columns)))

"""Training with a Spark ML estimator. The whole cluster fits each group, so none has to fit in a worker."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pyarrow as pa

from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.engines.spark import engine as spark
from mlflow_spark_groups.engines.spark import shipping
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.evaluation import metrics
from mlflow_spark_groups.internals import jvm
from mlflow_spark_groups.pack.builder import Part, store_shards
from mlflow_spark_groups.training import estimators
from mlflow_spark_groups.training.job import Job


def adapt(df: Any, job: Job) -> Job:
    """Refuse what Spark ML cannot do, and learn the lengths of vector features."""
    if isinstance(df, pa.Table) or not jvm.is_classic(df):
        raise InputError("A Spark ML estimator needs a DataFrame of a classic Spark session. Pass one.")
    if not all(map(estimators.is_spark_ml, job.candidates.values())):
        raise InputError("The candidates mix Spark ML estimators and others. Give candidates of one kind.")
    if len(job.spec.targets) != 1 or job.functions:
        raise InputError("A Spark ML estimator takes one target and no predict function. Leave out the rest.")

    from mlflow_spark_groups.training.sparkml.group import recipes_of

    def measured(column: Column) -> Column:
        if column.type != "array" or column.width:
            return column
        if not (width := spark.array_length(df, column.name)):
            raise InputError(f"The feature {column.name!r} is null or empty. Fill it, or leave it out.")
        return replace(column, width=width)

    job = replace(job, spec=replace(job.spec, features=[measured(column) for column in job.spec.features]))
    kinds = {recipe.classifies for recipe in recipes_of(job).values()}
    if len(kinds) > 1:
        raise InputError("The candidates mix classifiers and regressors. Give candidates of one kind.")
    if job.gate:
        metrics.Gate.parse(job.gate.text, metrics.CLASSIFICATION if kinds.pop() else metrics.REGRESSION)
    return job


def fit_level(df: Any, job: Job, level: int) -> list[Part]:
    from mlflow_spark_groups.training.sparkml.levels import fit_groups, select

    assert job.store is not None
    rows = select(df, job, level).persist()
    try:
        with shipping.plain_errors():
            return store_shards(fit_groups(rows, job, level), job.store)
    finally:
        rows.unpersist()

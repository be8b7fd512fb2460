"""The ``mleap`` command: from a file to a gated MLeap bundle of a Spark ML forest."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

import mlflow_spark_groups as sg
from mlflow_spark_groups.cli.options import CsvFormat, csv_options, json_option, logging_run, names_option
from mlflow_spark_groups.cli.output import show
from mlflow_spark_groups.errors import InputError

if TYPE_CHECKING:
    from pyspark.ml.tuning import CrossValidatorModel
    from pyspark.sql import DataFrame

_SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)


@click.command()
@click.argument("data")
@click.argument("uri")
@click.option("--target", required=True, metavar="COLUMN", help="The number to predict.")
@names_option("--features", help="The input columns.  [default: all the others]")
@click.option("--gate", default="r2 > 0.75", help="What the held-out rows must show.")
@click.option("--test-size", type=_SHARE, default=0.2, help="Share of rows to hold out.")
@click.option("--trees", type=click.IntRange(1), default=30)
@click.option("--depth", type=click.IntRange(1, 30), default=3)
@click.option("--folds", type=click.IntRange(2), default=3)
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--experiment", metavar="NAME", help="Log the metrics to this experiment.")
@csv_options
@json_option
def mleap(
    data: str,
    uri: str,
    target: str,
    features: list[str] | None,
    gate: str,
    test_size: float,
    experiment: str | None,
    csv_format: CsvFormat,
    as_json: bool,
    **forest: int,
) -> None:
    """Fit a Spark ML forest and, if it is good, upload its bundle.

    Cross-validates a random forest on DATA, and writes an MLeap bundle to URI, a .zip, only if the held-out
    rows pass the gate. Then loads the bundle back, and shows its first predictions.

    \b
    Example:
      mlflow-spark-groups mleap Advertising.csv s3://bucket/sales.zip --target Sales --gate 'r2 > 0.75'
    """
    import numpy as np

    from mlflow_spark_groups.cli import files
    from mlflow_spark_groups.cli.spark import spark_session, to_spark

    sheet = files.read_sheet(data, [target, *(features or [])], csv_format)
    features = features or [name for name in sheet.table.column_names if name != target]
    if target in features or not features:
        raise InputError(f"The features are {features}. Name some columns other than the target {target!r}.")
    used = [*features, target]
    sheet.refuse_totals()
    table = sheet.typed(dict.fromkeys(used, sheet.number)).select(used)
    if gaps := [name for name in used if table[name].null_count]:
        raise InputError(
            f"{gaps[0]!r} has empty cells, which Spark ML refuses. Fill them or drop those rows."
        )
    held = round(len(table) * test_size)
    if held < 2 or len(table) - held < forest["folds"]:
        raise InputError(f"{len(table)} rows are too few to hold out {test_size:.0%} and cross-validate.")
    shuffled = table.take(np.random.default_rng(forest["seed"]).permutation(len(table)))
    test = files.to_pandas(shuffled[:held])

    with spark_session() as spark, logging_run(experiment):
        model = _cross_validate(to_spark(spark, shuffled[held:]), features, target, **forest)
        scores = sg.export_mleap(model, uri, data=test, target=target, gate=gate)
    first = test.head().assign(prediction=sg.load_mleap(uri).predict(test.head()))
    figures = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
    lines = [*first.to_string(index=False).splitlines(), f"{figures}: passed {gate}, and uploaded."]
    show({"metrics": scores, "first_rows": first.to_dict("records")}, lines, as_json)


def _cross_validate(
    rows: DataFrame, features: list[str], target: str, trees: int, depth: int, folds: int, seed: int
) -> CrossValidatorModel:
    from pyspark.ml import Pipeline
    from pyspark.ml.evaluation import RegressionEvaluator
    from pyspark.ml.feature import VectorAssembler
    from pyspark.ml.regression import RandomForestRegressor
    from pyspark.ml.tuning import CrossValidator

    forest = RandomForestRegressor(labelCol=target, numTrees=trees, maxDepth=depth, seed=seed)
    return CrossValidator(
        estimator=Pipeline(stages=[VectorAssembler(inputCols=features, outputCol="features"), forest]),
        estimatorParamMaps=[{forest.featureSubsetStrategy: share} for share in ("onethird", "all")],
        evaluator=RegressionEvaluator(labelCol=target, metricName="r2"),
        numFolds=folds,
        seed=seed,
    ).fit(rows)

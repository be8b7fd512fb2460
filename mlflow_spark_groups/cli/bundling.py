"""``mleap``: from a file to a gated MLeap bundle of a Spark ML forest."""

from typing import Any

import click

from mlflow_spark_groups.cli.options import Names, csv_options, json_option, logging_run, show
from mlflow_spark_groups.cli.sessions import spark_session, to_spark
from mlflow_spark_groups.errors import InputError

_SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)


@click.command()
@click.argument("data")
@click.argument("uri")
@click.option("--target", required=True, metavar="COLUMN", help="The number to predict.")
@click.option("--features", type=Names(), help="The input columns.  [default: all the others]")
@click.option("--gate", default="r2 > 0.75", show_default=True, help="What the held-out rows must show.")
@click.option("--test-size", type=_SHARE, default=0.2, show_default=True, help="Share of rows to hold out.")
@click.option("--trees", type=click.IntRange(1), default=30, show_default=True)
@click.option("--depth", type=click.IntRange(1, 30), default=3, show_default=True)
@click.option("--folds", type=click.IntRange(2), default=3, show_default=True)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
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
    delimiter: str | None,
    decimal: str | None,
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

    from mlflow_spark_groups.api.mleap import export_mleap, load_mleap
    from mlflow_spark_groups.cli import files
    from mlflow_spark_groups.cli.cells import Cells

    sheet = files.read_sheet(data, [target, *(features or [])], delimiter)
    features = features or [name for name in sheet.table.column_names if name != target]
    if target in features or not features:
        raise InputError(f"The features are {features}. Name some columns other than the target {target!r}.")
    used = [*features, target]
    cells = Cells(sheet, used, decimal)
    cells.refuse_totals()
    table = cells.typed(dict.fromkeys(used, cells.number)).select(used)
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
        scores = export_mleap(model, uri, data=test, target=target, gate=gate)
    first = test.head().assign(prediction=load_mleap(uri).predict(test.head()))
    figures = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
    lines = [*first.to_string(index=False).splitlines(), f"{figures}: passed {gate}, and uploaded."]
    show({"metrics": scores, "first_rows": first.to_dict("records")}, lines, as_json)


def _cross_validate(
    rows: Any, features: list[str], target: str, trees: int, depth: int, folds: int, seed: int
) -> Any:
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

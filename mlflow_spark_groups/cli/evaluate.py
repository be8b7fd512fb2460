"""The ``evaluate`` command."""

from typing import Any

import click

import mlflow_spark_groups as sg
from mlflow_spark_groups.cli.measuring import as_lines, for_json, measure, measuring_options
from mlflow_spark_groups.cli.options import names_option
from mlflow_spark_groups.cli.output import show


@click.command()
@click.argument("model")
@click.argument("data")
@names_option("--metrics", help="More metrics, such as wape,bias or log_loss,roc_auc.")
@measuring_options
def evaluate(model: str, data: str, as_json: bool, **options: Any) -> None:
    """Measure a pack on DATA, and log the result to an MLflow run.

    \b
    Examples:
      mlflow-spark-groups evaluate models:/sales@champion last_month.csv --metrics wape,bias
      mlflow-spark-groups evaluate models:/sales/1 gs://bucket/june/ --spark --groups by_store.csv
    """
    result, run_id = measure(sg.evaluate, [model], data, **options)
    lines = [*as_lines(result.overall), f"Logged to run {run_id}"]
    show({"run_id": run_id, "overall": for_json(result.overall)}, lines, as_json)

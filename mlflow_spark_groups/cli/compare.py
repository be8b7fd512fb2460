"""The ``compare`` command."""

from typing import Any

import click

import mlflow_spark_groups as sg
from mlflow_spark_groups.cli.measuring import as_lines, for_json, measure, measuring_options
from mlflow_spark_groups.cli.output import show


@click.command()
@click.argument("champion")
@click.argument("challenger")
@click.argument("data")
@click.option("--metric", metavar="NAME", help="What decides.  [default: the trained --select]")
@measuring_options
def compare(champion: str, challenger: str, data: str, as_json: bool, **options: Any) -> None:
    """Find the groups in which CHALLENGER predicts DATA better than CHAMPION.

    \b
    Examples:
      mlflow-spark-groups compare models:/sales@champion models:/sales/2 last_month.csv --metric mae
      mlflow-spark-groups compare models:/sales/1 models:/sales/2 last_month.csv --groups winners.csv
    """
    result, run_id = measure(sg.compare, [champion, challenger], data, **options)
    lines = [*as_lines({"metric": result.metric} | result.overall), f"Logged to run {run_id}"]
    found = {"metric": result.metric, "overall": for_json(result.overall), "improved": result.improved}
    show({"run_id": run_id} | found, lines, as_json)

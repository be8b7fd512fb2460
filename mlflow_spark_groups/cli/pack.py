"""The ``pack`` command."""

from typing import Any

import click

import mlflow_spark_groups as sg
from mlflow_spark_groups.cli.options import json_option, logging_options, logging_run, names_option
from mlflow_spark_groups.cli.output import show_logged


@click.command()
@click.argument("folder")
@click.option(
    "--pattern", help="The files' names, such as '{store:d}_rf.joblib'. An exported folder needs none."
)
@names_option("--features", help="The input columns, if the models do not name them.")
@click.option("--method", help="The method to score with, such as predict_proba.")
@click.option("--scoring-only", is_flag=True, help="Store compiled arrays and no pickles.")
@logging_options
@json_option
def pack(folder: str, pattern: str | None, experiment: str | None, as_json: bool, **options: Any) -> None:
    """Log a folder of joblib files as one MLflow model.

    Loading the files runs their code. A field of the pattern is text, unless typed: {store:d} is an integer
    and {day:%Y-%m-%d} a date.

    \b
    Example:
      mlflow-spark-groups pack gs://bucket/models --pattern '{store:d}_rf.joblib' --register sales
    """
    models = sg.read_joblib(folder, pattern)
    with logging_run(experiment):
        info = sg.log_model(models, **options)
    show_logged(info, as_json)

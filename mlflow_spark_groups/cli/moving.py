"""``pack`` and ``export``: models in from joblib files, and out to joblib files or MLeap bundles."""

from typing import Any

import click

from mlflow_spark_groups.cli.examining import show_logged
from mlflow_spark_groups.cli.options import (
    Names,
    csv_options,
    json_option,
    logging_options,
    logging_run,
    show,
)


@click.command()
@click.argument("folder")
@click.option(
    "--pattern", help="The files' names, such as '{store:d}_rf.joblib'. An exported folder needs none."
)
@click.option("--features", type=Names(), help="The input columns, if the models do not name them.")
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
    from mlflow_spark_groups.api.joblib_folders import read_joblib
    from mlflow_spark_groups.api.packing import log_model

    models = read_joblib(folder, pattern)
    with logging_run(experiment):
        info = log_model(models, **options)
    show_logged(info, as_json)


@click.command()
@click.argument("model")
@click.argument("uri")
@click.option("--format", "kind", type=click.Choice(["joblib", "mleap"]), default="joblib", show_default=True)
@click.option("--data", metavar="FILE", help="MLeap: rows on which each bundle is checked against its model.")
@click.option("--target", metavar="COLUMN", help="MLeap: the column of --data to measure against.")
@click.option("--gate", help="MLeap: export only if every group meets this, such as 'r2 > 0.75'.")
@csv_options
@json_option
def export(
    model: str,
    uri: str,
    kind: str,
    data: str | None,
    target: str | None,
    gate: str | None,
    delimiter: str | None,
    decimal: str | None,
    as_json: bool,
) -> None:
    """Write a joblib file or an MLeap bundle per group.

    URI is a new or empty folder.

    \b
    Examples:
      mlflow-spark-groups export models:/sales/1 gs://bucket/joblib
      mlflow-spark-groups export models:/sales/1 bundles --format mleap --data held_out.csv
    """
    from mlflow_spark_groups.api.joblib_folders import export_joblib
    from mlflow_spark_groups.api.mleap import export_mleap
    from mlflow_spark_groups.api.model import load_model, pack_of
    from mlflow_spark_groups.cli import cells, files

    if kind == "joblib" and (data or target or gate):
        raise click.UsageError("--data, --target and --gate go with --format mleap.")
    if kind == "mleap" and not data:
        raise click.UsageError("--format mleap needs --data: rows on which to check the bundles.")
    loaded = load_model(model)
    if data:
        spec = pack_of(loaded).spec
        needed = [column.name for column in spec.inputs] + ([target] if target else [])
        table = cells.typed_for(pack_of(loaded), files.read_sheet(data, needed, delimiter), decimal, target)
        export_mleap(loaded, uri, data=files.to_pandas(table.select(needed)), target=target, gate=gate)
    else:
        export_joblib(loaded, uri)
    show({"format": kind, "models": len(loaded)}, [f"Exported {len(loaded):,} models as {kind}."], as_json)

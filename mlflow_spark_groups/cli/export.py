"""The ``export`` command."""

from dataclasses import replace

import click

import mlflow_spark_groups as sg
from mlflow_spark_groups.cli.options import CsvFormat, csv_options, json_option
from mlflow_spark_groups.cli.output import show


@click.command()
@click.argument("model")
@click.argument("uri")
@click.option("--format", "kind", type=click.Choice(["joblib", "mleap"]), default="joblib")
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
    csv_format: CsvFormat,
    as_json: bool,
) -> None:
    """Write a joblib file or an MLeap bundle per group.

    URI is a new or empty folder.

    \b
    Examples:
      mlflow-spark-groups export models:/sales/1 gs://bucket/joblib
      mlflow-spark-groups export models:/sales/1 bundles --format mleap --data held_out.csv
    """
    from mlflow_spark_groups.api.model import pack_of
    from mlflow_spark_groups.cli import files

    if kind == "joblib" and (data or target or gate):
        raise click.UsageError("--data, --target and --gate go with --format mleap.")
    if kind == "mleap" and not data:
        raise click.UsageError("--format mleap needs --data: rows on which to check the bundles.")
    loaded = sg.load_model(model)
    if data:
        pack = pack_of(loaded)
        targets = [replace(pack.spec.outputs[0], name=target)] if target else []
        _, table = files.read_for_packs([pack], data, csv_format, targets)
        needed = [column.name for column in pack.spec.inputs + targets]
        sg.export_mleap(loaded, uri, data=files.to_pandas(table.select(needed)), target=target, gate=gate)
    else:
        sg.export_joblib(loaded, uri)
    show({"format": kind, "models": len(loaded)}, [f"Exported {len(loaded):,} models as {kind}."], as_json)

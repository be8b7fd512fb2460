"""The ``forecast`` command."""

from __future__ import annotations

import sys

import click

import mlflow_spark_groups as sg
from mlflow_spark_groups.cli.options import CsvFormat, csv_options


@click.command()
@click.argument("model")
@click.option("--horizon", type=int, required=True, help="The number of periods after each series' last.")
@click.option("--future", metavar="DATA", help="A file with the regressors of those periods.")
@click.option(
    "-o", "--output", metavar="FILE", help="A .csv or .parquet file or URI.  [default: CSV on stdout]"
)
@csv_options
def forecast(model: str, horizon: int, future: str | None, output: str | None, csv_format: CsvFormat) -> None:
    """Forecast the next periods of every series in MODEL, a pack of forecasters.

    \b
    Examples:
      mlflow-spark-groups forecast models:/sales/1 --horizon 12
      mlflow-spark-groups forecast models:/sales@champion --horizon 4 --future prices.csv -o forecasts.parquet
    """
    import pyarrow as pa

    from mlflow_spark_groups.api.model import pack_of
    from mlflow_spark_groups.cli import files
    from mlflow_spark_groups.report.spreadsheet import write_csv

    files.check_output(output)
    loaded = sg.load_model(model)
    regressors = (
        files.to_pandas(files.read_for_packs([pack_of(loaded)], future, csv_format)[1]) if future else None
    )
    table = pa.Table.from_pandas(loaded.forecast(horizon, future=regressors), preserve_index=False)
    if output:
        files.write_table(table, output)
        click.echo(f"Wrote {len(table):,} rows.", err=True)
    else:
        write_csv(table, sys.stdout.buffer)

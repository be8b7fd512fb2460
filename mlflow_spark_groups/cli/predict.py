"""The ``predict`` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import mlflow_spark_groups as sg
from mlflow_spark_groups.cli.options import ON_UNKNOWN, CsvFormat, csv_options
from mlflow_spark_groups.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa


@click.command()
@click.argument("model")
@click.argument("data")
@click.option(
    "-o", "--output", metavar="FILE", help="A .csv or .parquet file or URI.  [default: CSV on stdout]"
)
@click.option("--on-unknown", type=ON_UNKNOWN, help="What a key with no model gets.")
@click.option("--on-error", type=ON_UNKNOWN, default="error", help="What a row that its model refuses gets.")
@click.option("--method", help="Such as predict_proba.  [default: the pack's]")
@click.option("--output-col", default="prediction", help="The name of the new column.")
@csv_options
def predict(model: str, data: str, output: str | None, csv_format: CsvFormat, **options: Any) -> None:
    """Score DATA, giving its rows in order with their predictions.

    \b
    Examples:
      mlflow-spark-groups predict models:/sales/1 next_week.csv
      mlflow-spark-groups predict models:/sales@champion s3://bucket/new.parquet -o s3://bucket/scored.parquet
    """
    import pyarrow as pa

    from mlflow_spark_groups.api.model import pack_of
    from mlflow_spark_groups.cli import files
    from mlflow_spark_groups.report.spreadsheet import write_csv

    files.check_output(output)
    loaded = sg.load_model(model)
    spec = pack_of(loaded).spec
    needed = [column.name for column in spec.inputs]
    sheet, typed = files.read_for_packs([pack_of(loaded)], data, csv_format)
    scored = loaded.transform(files.to_pandas(typed.select(needed)), **options).drop(columns=needed)
    added = pa.Table.from_pandas(scored, preserve_index=False)

    as_parquet = output is not None and files.is_parquet(output)
    table = typed if as_parquet else sheet.table  # CSV cells go out as they came in
    labels = spec.classes or spec.targets
    for name, column in zip(added.column_names, added.columns, strict=True):
        for heading, values in ({name: column} if as_parquet else _spread(name, column, labels)).items():
            if heading in table.column_names:
                raise InputError(
                    f"{sheet.source} has a column {heading!r} already. Rename it, or use --output-col."
                )
            table = table.append_column(heading, values)
    if output:
        files.write_table(table, output)
        click.echo(f"Wrote {len(table):,} rows.", err=True)
    else:
        write_csv(table, sys.stdout.buffer)


def _spread(name: str, column: pa.ChunkedArray, labels: Sequence[object]) -> dict[str, pa.ChunkedArray]:
    """Named outputs, or vectors, as a column each. An element is named after its class or target, if it has one."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if not pa.types.is_nested(column.type):
        return {name: column}
    if pa.types.is_struct(column.type):
        fields = zip(column.type, column.flatten(), strict=True)
        parts = (_spread(f"{name}_{field.name}", values, ()) for field, values in fields)
        return {heading: values for part in parts for heading, values in part.items()}
    width = pc.max(pc.list_value_length(column)).as_py() or 0
    suffixes = labels if len(labels) == width else range(width)
    return {f"{name}_{suffix}": pc.list_element(column, i) for i, suffix in enumerate(suffixes)}

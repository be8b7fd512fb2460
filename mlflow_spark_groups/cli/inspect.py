"""The ``inspect`` command, which unpickles nothing."""

import click

from mlflow_spark_groups.cli.options import json_option
from mlflow_spark_groups.cli.output import describe, show


@click.command()
@click.argument("model")
@click.option("--groups", "groups_file", metavar="FILE", help="Write every group to a .csv or .parquet file.")
@json_option
def inspect(model: str, groups_file: str | None, as_json: bool) -> None:
    """Show a pack's metrics and failures, and what compiled.

    \b
    Examples:
      mlflow-spark-groups inspect models:/sales/1
      mlflow-spark-groups inspect ./model --json --groups groups.csv
    """
    from mlflow_spark_groups.api.model import pack_of
    from mlflow_spark_groups.cli.files import write_table
    from mlflow_spark_groups.report.listing import every_row

    pack = pack_of(model)
    if groups_file:
        write_table(every_row(pack.groups(), [key.name for key in pack.spec.keys]), groups_file)
    show(*describe(pack), as_json)

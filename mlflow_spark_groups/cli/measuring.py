"""What the commands ``evaluate`` and ``compare`` share: their options, their rows and their output."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import click

from mlflow_spark_groups.cli.options import (
    ON_UNKNOWN,
    CsvFormat,
    csv_options,
    experiment_option,
    flag,
    json_option,
    logging_run,
    names_option,
    together,
)
from mlflow_spark_groups.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

    from mlflow_spark_groups.evaluation.results import Comparison, Evaluation
    from mlflow_spark_groups.pack.reader import Pack

Result = TypeVar("Result", "Evaluation", "Comparison")

measuring_options = together(
    names_option("--target", help="The true values.  [default: the trained target]"),
    click.option("--weight", metavar="COLUMN", help="Row weights."),
    click.option(
        "--on-error", type=ON_UNKNOWN, default="error", help="null: count a refused row as unanswered."
    ),
    click.option(
        "--groups", "groups_file", metavar="FILE", help="Write every group to a .csv or .parquet file."
    ),
    flag("spark", "Measure on Spark, which then reads Parquet itself."),
    experiment_option,
    csv_options,
    json_option,
)


def measure(
    call: Callable[..., Result],
    uris: Sequence[str],
    data: str,
    groups_file: str | None,
    spark: bool,
    experiment: str | None,
    csv_format: CsvFormat,
    **options: Any,
) -> tuple[Result, str]:
    """Make the call on the rows of a file, within an MLflow run. Gives its result and the run's id."""
    from mlflow_spark_groups.api.model import load_model, pack_of
    from mlflow_spark_groups.cli import files
    from mlflow_spark_groups.cli.spark import read_parquet, spark_session, to_spark
    from mlflow_spark_groups.report.evaluation import to_table

    files.check_output(groups_file)
    models = list(map(load_model, uris))
    packs = list(map(pack_of, models))
    spark_reads = spark and files.is_parquet(data)
    table = None if spark_reads else _read(packs, data, csv_format, options["target"], options["weight"])
    with spark_session() if spark else nullcontext() as session, logging_run(experiment) as run_id:
        if session is None:
            rows = files.to_pandas(table)
        elif table is None:
            rows = read_parquet(session, data, [c.name for pack in packs for c in pack.spec.order_by])
        else:
            rows = to_spark(session, table)
        result = call(*models, rows, **options)
    if groups_file:
        files.write_table(to_table(result.groups), groups_file)
    return result, run_id


def _read(
    packs: Sequence[Pack], data: str, csv_format: CsvFormat, target: list[str] | None, weight: str | None
) -> pa.Table:
    from mlflow_spark_groups.cli.files import read_for_packs
    from mlflow_spark_groups.columns.column import Column, names
    from mlflow_spark_groups.evaluation.trial import classifies

    spec = packs[-1].spec
    if not (targets := target or spec.targets or packs[0].spec.targets):
        raise InputError("The pack does not record what its models predict. Name that column with --target.")
    kind = spec.outputs[0] if classifies(spec) else Column("", "double")
    others = [replace(kind, name=name) for name in targets] + ([Column(weight, "double")] if weight else [])
    used = names([*others, *(column for pack in packs for column in pack.spec.inputs)])
    return read_for_packs(packs, data, csv_format, others)[1].select(list(dict.fromkeys(used)))


def for_json(overall: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in overall.items()
    }


def as_lines(overall: Mapping[str, Any]) -> list[str]:
    forms, width = {float: "{:.4g}", int: "{:,}"}, max(map(len, overall))
    return [
        f"{name:<{width}}  {forms.get(type(value), '{}').format(value)}" for name, value in overall.items()
    ]

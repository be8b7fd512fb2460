"""The ``train`` command."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import click

import mlflow_spark_groups as sg
from mlflow_spark_groups.cli.estimators import DEFAULT, build_estimator, with_encoder
from mlflow_spark_groups.cli.options import (
    CsvFormat,
    csv_options,
    flag,
    json_option,
    logging_options,
    logging_run,
    names_option,
)
from mlflow_spark_groups.cli.output import show_logged

if TYPE_CHECKING:
    import pyarrow as pa


def share_or_rows(text: str) -> float | int:
    return int(text) if text.strip().isdecimal() else float(text)


# Starting a process takes about as long as fitting the default estimator on this many small groups.
_GROUPS_PER_PROCESS, _ROWS_LIKE_A_GROUP = 25, 500


@click.command()
@click.argument("data")
@names_option("--group-by", required=True, help="The key columns.")
@names_option("--target", help="The column, or columns, to predict, if the estimator needs any.")
@names_option("--features", help="The input columns.  [default: all the others; none for a forecaster]")
@click.option(
    "--estimator",
    multiple=True,
    default=[DEFAULT],
    help="A name from scikit-learn, statsforecast or Prophet, or an import path, with any parameters. "
    "Repeat it to keep each group's best.",
)
@names_option("--order-by", help="The order of a group's rows. For a forecaster, the time column.")
@click.option(
    "--freq", metavar="STEP", help="For a forecaster: the step, such as D or MS.  [default: inferred]"
)
@click.option("--weight", metavar="COLUMN", help="Sample weights.")
@click.option(
    "--test-size",
    type=share_or_rows,
    metavar="SIZE",
    help="Hold out this share of each group, or this many rows.",
)
@click.option(
    "--cv", type=int, metavar="FOLDS", help="Measure on this many folds or, with --order-by, windows."
)
@names_option("--metrics", help="More metrics, such as wape,bias or log_loss,roc_auc.")
@click.option(
    "--select", metavar="METRIC", help="Choose and pool by this metric.  [default: rmse, accuracy or mase]"
)
@flag("refit", "After measuring, fit on all rows.")
@click.option("--gate", help="Reject groups that miss a condition, such as 'r2 > 0.75'.")
@flag("fallback", "Also fit each prefix of the key, for keys that have no model.")
@flag("pool", "Blend each group's prediction with its parent's. Needs --test-size or --cv.")
@click.option("--interval", type=float, metavar="COVERAGE", help="Add prediction intervals, such as 0.9.")
@click.option("--base", metavar="MODEL", help="Refit only what differs from this earlier pack.")
@click.option("--allow-fewer-rows", is_flag=True, help="With --base: groups are meant to have shrunk.")
@click.option("--max-failed", type=float, default=0.1, help="Share that may fail.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Fail a group whose fit takes longer.")
@click.option("--checkpoint", metavar="FOLDER", help="Keep finished groups here, so that a rerun skips them.")
@click.option(
    "--n-jobs", type=int, help="Processes, without --spark.  [default: every core, unless DATA is small]"
)
@click.option("--max-rows", type=int, help="Fit a larger group on a sample of this size.")
@click.option("--seed", type=int, default=0)
@click.option("--scoring-only", is_flag=True, help="Store compiled arrays and no pickles.")
@flag("spark", "Train on Spark, which then reads Parquet itself.")
@logging_options
@csv_options
@json_option
def train(
    data: str,
    estimator: tuple[str, ...],
    spark: bool,
    experiment: str | None,
    csv_format: CsvFormat,
    as_json: bool,
    **options: Any,
) -> None:
    """Fit a model per group of DATA, and log them as one MLflow model.

    DATA is a CSV or Parquet file or a folder of Parquet files, here or at a URI.

    \b
    Examples:
      mlflow-spark-groups train sales.csv --group-by store --target sales --estimator 'Ridge(alpha=2)'
      mlflow-spark-groups train gs://bucket/sales/ --spark --group-by state,store --target sales \\
          --order-by day --test-size 0.2 --gate 'r2 > 0.75' --fallback --register sales
    """
    from mlflow_spark_groups.cli import files
    from mlflow_spark_groups.cli.spark import read_parquet, spark_session, to_spark

    candidates = {text: build_estimator(text) for text in estimator}
    spark_reads = spark and files.is_parquet(data)
    table = None if spark_reads else _read(data, estimator[0], candidates[estimator[0]], csv_format, options)
    if table is not None and not spark:
        options["n_jobs"] = _start_workers(table, options["group_by"], options["n_jobs"])
    with spark_session() if spark else nullcontext() as session, logging_run(experiment):
        if session is None:
            rows = files.to_pandas(table)
        elif table is None:
            order_by = [name for name in options["order_by"] or [] if name not in options["group_by"]]
            rows = read_parquet(session, data, order_by)
        else:
            rows = to_spark(session, table)
        if DEFAULT in candidates:
            candidates[DEFAULT] = with_encoder(candidates[DEFAULT], rows, _features(rows.columns, options))
        info = sg.train(rows, candidates if len(candidates) > 1 else candidates[estimator[0]], **options)
    show_logged(info, as_json)


def _start_workers(table: pa.Table, keys: list[str], n_jobs: int | None) -> int:
    """Let the workers import their libraries while this process imports MLflow. Gives ``n_jobs``."""
    import pyarrow as pa

    from mlflow_spark_groups.training import isolation

    try:
        groups = len(table.group_by(keys).aggregate([]))
    except pa.ArrowException:  # these cannot be keys, and `train` will say why
        return 1
    if n_jobs is None:
        worthwhile = (groups + len(table) // _ROWS_LIKE_A_GROUP) // _GROUPS_PER_PROCESS
        n_jobs = max(1, min(isolation.process_count(-1, groups), groups, worthwhile))
    isolation.start_early(isolation.process_count(n_jobs, groups))
    return n_jobs


def _named(options: dict[str, Any]) -> list[str]:
    """The columns that have another role than a feature's."""
    named = [name for role in ("group_by", "target", "order_by") for name in options[role] or []]
    return [*named, options["weight"]] if options["weight"] else named


def _features(columns: Iterable[str], options: dict[str, Any]) -> list[str]:
    named = _named(options)
    return options["features"] or [name for name in columns if name not in named]


def _read(
    data: str, spelling: str, estimator: object, csv_format: CsvFormat, options: dict[str, Any]
) -> pa.Table:
    """The columns that training uses, each typed as its role demands."""
    from mlflow_spark_groups.api.model import pack_of
    from mlflow_spark_groups.cli.cells import Parser
    from mlflow_spark_groups.cli.files import read_sheet
    from mlflow_spark_groups.training.estimators import category_reader, classifies
    from mlflow_spark_groups.training.forecasting import are_forecasters

    keys, targets, order = (options[role] or [] for role in ("group_by", "target", "order_by"))
    weight = [options["weight"]] if options["weight"] else []
    sheet = read_sheet(data, _named(options) + (options["features"] or []), csv_format)
    features = _features([] if are_forecasters(estimator) else sheet.table.column_names, options)

    sheet.refuse_totals()
    if any(name.endswith("steps") for name in getattr(estimator, "get_params", dict)()):
        feature = sheet.number_or_text  # a pipeline can have a step that encodes text
    elif spelling == DEFAULT or category_reader(estimator) is not None:
        feature = sheet.number_or_category
    else:
        feature = sheet.number
    if (is_classifier := classifies(estimator)) is None:
        is_classifier = hasattr(estimator, "predict_proba") and not are_forecasters(estimator)
    parsers: dict[str, Parser] = (
        dict.fromkeys(order, sheet.order)
        | dict.fromkeys(features, feature)
        | dict.fromkeys(weight, sheet.number)
        | dict.fromkeys(targets, sheet.label if is_classifier else sheet.number)
        | dict.fromkeys(keys, sheet.key)
    )
    if options["base"]:
        base = pack_of(options["base"]).spec
        text = [column for column in base.features if column.type == "string" and column.name in features]
        for column in [key for key in base.keys if key.name in keys] + text:
            parsers[column.name] = partial(sheet.as_type, kind=column.arrow)
    return sheet.typed(parsers).select([name for name in sheet.table.column_names if name in parsers])

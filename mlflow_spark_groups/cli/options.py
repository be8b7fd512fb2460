"""Options that several commands share."""

import csv
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial, reduce

import click

Command = Callable[..., None]
ON_UNKNOWN = click.Choice(["error", "null"])


@dataclass
class CsvFormat:
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"


def names(text: str) -> list[str] | None:
    """Column names with commas between them. An empty value, which MLproject passes, means none."""
    return next(csv.reader([text], skipinitialspace=True)) or None


def _set_csv_format(context: click.Context, option: click.Parameter, value: str | None) -> None:
    setattr(context.params.setdefault("csv_format", CsvFormat()), str(option.name), value)


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


def flag(name: str, text: str) -> Callable[[Command], Command]:
    # MLproject cannot pass a flag conditionally, so it sets an environment variable instead.
    return click.option(f"--{name}", is_flag=True, envvar=f"MLFLOW_SPARK_GROUPS_{name.upper()}", help=text)


names_option = partial(click.option, type=names, metavar="A,B")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
# A command gets these three as one argument, csv_format.
_csv_option = partial(click.option, callback=_set_csv_format, expose_value=False)
csv_options = together(
    _csv_option("--delimiter", help="CSV: the separator, if it is not a comma, semicolon, tab or |."),
    _csv_option(
        "--decimal", type=click.Choice(".,"), help="CSV: the decimal mark. Allows thousands separators."
    ),
    _csv_option("--encoding", default="utf-8", help="CSV: such as cp1252 or utf-16."),
)
experiment_option = click.option(
    "--experiment", metavar="NAME", help="Log to this experiment, creating it if need be."
)
logging_options = together(
    click.option("--name", default="model", help="Name of the logged model."),
    click.option("--register", "registered_model_name", metavar="NAME", help="Also register it as NAME."),
    experiment_option,
    click.option("--on-unknown", type=ON_UNKNOWN, default="error", help="What a key with no model gets."),
)


@contextmanager
def logging_run(experiment: str | None) -> Iterator[str]:
    """The id of an active MLflow run: the one that ``mlflow run`` started, or a new one."""
    import mlflow

    with redirect_stdout(sys.stderr):  # MLflow prints links, and stdout is for the result
        if experiment:
            mlflow.set_experiment(experiment)
        with mlflow.start_run() as run:
            yield run.info.run_id

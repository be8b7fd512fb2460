"""Options and output that several commands share."""

import csv
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import click

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class Names(click.ParamType):
    """Column names with commas between them. An empty value, which MLproject passes, means none."""

    name = "a,b"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[str] | None:
        return next(csv.reader([value], skipinitialspace=True)) or None


def together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
csv_options = together(
    click.option("--delimiter", help="CSV: the separator, if it is not found by itself."),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="CSV: the decimal mark. Allows thousands separators."
    ),
)
logging_options = together(
    click.option("--name", default="model", show_default=True, help="Name of the logged model."),
    click.option("--register", "registered_model_name", metavar="NAME", help="Also register it as NAME."),
    click.option("--experiment", metavar="NAME", help="Log to this experiment, creating it if need be."),
    click.option(
        "--on-unknown",
        type=click.Choice(["error", "null"]),
        default="error",
        show_default=True,
        help="What a key with no model gets.",
    ),
)


@contextmanager
def logging_run(experiment: str | None) -> Iterator[None]:
    """An active MLflow run: the one that ``mlflow run`` started, or a new one."""
    import mlflow

    with redirect_stdout(sys.stderr):  # MLflow prints links, and stdout is for the result
        if experiment:
            mlflow.set_experiment(experiment)
        with mlflow.start_run():
            yield


def show(result: dict[str, Any], lines: list[str], as_json: bool) -> None:
    """Print a result for a program or for a person."""
    if as_json:
        click.echo(json.dumps(result, indent=2, default=str, allow_nan=False))
    else:
        for line in lines:  # a key must not be able to steer the terminal
            click.echo("".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line))

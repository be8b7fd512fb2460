"""The ``mlflow-spark-groups`` command. Commands import what they use when they run, so help is quick."""

import warnings

import click

from mlflow_spark_groups.cli import (
    compare,
    evaluate,
    export,
    forecast,
    inspect,
    mleap,
    pack,
    predict,
    train,
    verify,
)
from mlflow_spark_groups.errors import GroupsError, GroupsWarning


class _Commands(click.Group):
    """Prints each warning and error as one message."""

    def invoke(self, ctx: click.Context) -> object:
        with warnings.catch_warnings():
            warnings.simplefilter("always", GroupsWarning)
            warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
            try:
                return super().invoke(ctx)
            except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
                raise
            except Exception as error:
                if ctx.params["traceback"]:
                    raise
                from mlflow_spark_groups.storage.redaction import describe

                # Cut the Java stack trace from Spark's errors.
                other = describe(error).split("\n\tat ")[0].split("\nJVM stacktrace")[0]
                raise click.ClickException(str(error) if isinstance(error, GroupsError) else other) from error


@click.group(
    cls=_Commands,
    commands=[
        train.train,
        predict.predict,
        forecast.forecast,
        evaluate.evaluate,
        compare.compare,
        inspect.inspect,
        verify.verify,
        pack.pack,
        export.export,
        mleap.mleap,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True},
)
@click.option("--traceback", is_flag=True, help="Show where an error arose.")
@click.version_option(package_name="mlflow-spark-groups")
def main(traceback: bool) -> None:
    """Train a model per group, keep them all as one MLflow model, and score with them.

    MLFLOW_TRACKING_URI says where models are logged, as it does for MLflow's own commands.

    \b
    Example:
      mlflow-spark-groups train sales.csv --group-by store --target sales --register sales
      mlflow-spark-groups inspect models:/sales/1
      mlflow-spark-groups predict models:/sales/1 next_week.csv --output scored.csv
    """

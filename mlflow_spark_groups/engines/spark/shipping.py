"""Functions that run on executors which may have neither this package nor the user's modules."""

from __future__ import annotations

import inspect
import json
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mlflow_spark_groups import bootstrap, errors
from mlflow_spark_groups.engines.spark.threads import task_threads
from mlflow_spark_groups.pack.code import archives, pickling, restoring
from mlflow_spark_groups.storage import environment

Task = Callable[[Iterator[Any]], Iterator[Any]]
# Spark passes on only an exception's text, so a task's error travels in it as JSON between these marks.
_BEGIN, _END = "<task-error>", "</task-error>"


def ship(task: Task, reports_errors: bool = True) -> Task:
    """Wrap a task so that unpickling the wrapper imports nothing of ours. `plain_errors` reads what it reports."""
    seen: pickling.Needs = set()
    pickled = pickling.dumps(task, seen)
    needs = pickling.definitions_in(seen), pickling.archives_in(seen)
    arguments = (pickled, *needs, environment.forwarded_settings(), reports_errors)
    loader = inspect.getsource(bootstrap)
    archive = archives.package_archive()

    def shipped(batches):  # type: ignore[no-untyped-def]  # annotations would be pickled too
        import importlib
        import socket
        import sys

        try:
            if "mlflow_spark_groups" not in sys.modules:
                names = {}
                exec(loader, names)
                names["provide_package"](lambda: archive)
            yield from importlib.import_module("mlflow_spark_groups.engines.spark.shipping").run(
                *arguments, batches
            )
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"The executor on {socket.gethostname()} has no module {error.name!r} for {sys.executable}. "
                "Install it on every executor, or name your own code in code_paths."
            ) from error

    return shipped


def run(
    task: bytes,
    definitions: dict[str, bytes],
    zips: dict[str, bytes],
    settings: dict[str, str],
    reports_errors: bool,
    batches: Iterator[Any],
) -> Iterator[Any]:
    with environment.applied(settings), task_threads():
        environment.prepare_home()
        archives.packages_folder()  # child processes that this task starts may serve a later job's code_paths
        try:
            with restoring.Scope(definitions, zips.get).entered():
                function = pickle.loads(task)
            yield from function(batches)
        except Exception as error:
            if reports_errors and not isinstance(error, ModuleNotFoundError):  # which the wrapper explains
                error.add_note(_BEGIN + json.dumps(_describe(error)) + _END)
            raise


def _describe(error: Exception) -> tuple[str, str]:
    """The name of the class in `errors` to raise on the driver, and its message."""
    kind = next((kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__), None)
    return (
        (kind, str(error))
        if kind
        else ("SparkJobError", f"The Spark job failed: {type(error).__name__}: {error}")
    )


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise the cause of a failed Spark job, without the Java stack around it."""
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException

    try:
        yield
    except (PySparkException, Py4JError) as error:
        text = str(error)
        if _END in (reported := text.rpartition(_BEGIN)[2]):
            kind, message = json.loads(reported.partition(_END)[0])
            raise getattr(errors, kind)(message) from None
        for stack in ("\n\tat ", "\nDriver stacktrace", "\nJVM stacktrace"):
            text = text.partition(stack)[0]
        cause = (
            text.strip().splitlines()[-1]
            if "Traceback" in text
            else text.rpartition("most recent failure: ")[2]
        )
        raise errors.SparkJobError(f"The Spark job failed: {cause.strip()}") from None

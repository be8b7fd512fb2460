"""Functions that run on executors which may have neither this package nor the user's modules."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlflow_spark_groups import bootstrap, errors
from mlflow_spark_groups.engines.spark.threads import task_threads
from mlflow_spark_groups.pack.code import archives, pickling, restoring
from mlflow_spark_groups.storage import environment

Task = Callable[[Iterator[Any]], Iterator[Any]]
_OUR_ERROR = re.compile(r"mlflow_spark_groups\.[\w.]*?(\w+Error): (.*)")
_PYTHON_ERROR = re.compile(r"^[\w.]*(?:Error|Exception): .*", re.MULTILINE)


def ship(task: Task, user_code: bytes | None = None) -> Task:
    """Wrap a task so that unpickling the wrapper imports nothing of ours."""
    seen: set[Any] = set()
    with archives.named(user_code):
        pickled = pickling.dumps(task, seen)
    needs = pickling.definitions_in(seen), pickling.archives_in(seen)
    arguments = (pickled, *needs, environment.forwarded_settings())
    loader = Path(bootstrap.__file__).read_text(encoding="utf-8")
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
    batches: Iterator[Any],
) -> Iterator[Any]:
    with environment.applied(settings), task_threads():
        environment.prepare_home()
        archives.packages_folder()  # child processes that this task starts may serve a later job's code_paths
        with restoring.Scope(definitions, zips.get).entered():
            function = pickle.loads(task)
        yield from function(batches)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise the cause of a failed Spark job, without the Java stack around it."""
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException

    try:
        yield
    except (PySparkException, Py4JError) as error:
        text = str(error)
        if ours := _OUR_ERROR.findall(text):
            raise getattr(errors, ours[-1][0], errors.DamagedPackError)(ours[-1][1]) from None
        causes = _PYTHON_ERROR.findall(text) if "Traceback" in text else []
        cause = causes[-1] if causes else re.split(r"\n\s+at |\nDriver stacktrace|\nJVM stacktrace", text)[0]
        cause = cause.rpartition("most recent failure: ")[2].strip()
        raise errors.SparkJobError(f"The Spark job failed: {cause}") from None

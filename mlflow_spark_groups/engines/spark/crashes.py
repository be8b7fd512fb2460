"""Noticing that a Python worker died, so that the next attempt can fit where a crash does no harm.

Nothing is set apart until then, so a job without crashes pays nothing.
"""

from __future__ import annotations

import fcntl
import logging
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from mlflow_spark_groups import bootstrap
from mlflow_spark_groups.engines.spark.shipping import plain_errors
from mlflow_spark_groups.errors import SparkJobError
from mlflow_spark_groups.internals import workers

RETRIES = 2
_DEAD_WORKER = re.compile("worker exited unexpectedly|EOFException|Connection reset|Broken pipe")
T = TypeVar("T")
logger = logging.getLogger(__name__)


def retried(action: Callable[[], T]) -> T:
    """Run a Spark action again if a worker died. In local mode Spark itself tries each task only once."""
    for _ in range(RETRIES):
        try:
            with plain_errors():
                return action()
        except SparkJobError as error:
            if not _DEAD_WORKER.search(str(error)):
                raise
            logger.warning(
                "A Python worker died. The tasks that are left run again, with their fits set apart."
            )
    return action()


@contextmanager
def watched(job: str) -> Iterator[bool]:
    """Run a task of this job. Gives whether this task has failed before, or another has died on this machine.

    A task holds a lock on a file, which it removes when it ends. So a file without a lock tells of a death.
    """
    folder = bootstrap.private_folder()
    follows_crash = workers.task_context().attemptNumber() > 0 or any(
        map(_is_left, folder.glob(f"{job}-*.task"))
    )
    draft = folder / f"{job}-{uuid.uuid4().hex}"
    with draft.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        path = draft.rename(draft.with_suffix(".task"))
        try:
            yield follows_crash
        finally:
            path.unlink(missing_ok=True)


def _is_left(path: Path) -> bool:
    with suppress(BlockingIOError, FileNotFoundError), path.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return path.exists()
    return False

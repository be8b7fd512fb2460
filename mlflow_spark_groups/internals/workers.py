"""What a Python worker of Spark knows about its task but does not publish."""

import inspect
import os
import sys
from typing import Any


def in_spark_worker() -> bool:
    """True in a worker and in its children, such as the scoring server of ``spark_udf``."""
    return task_context() is not None or {"SPARK_BUFFER_SIZE", "SPARK_LOCAL_DIRS"} <= os.environ.keys()


def task_context() -> Any:
    """The running Spark task, or None. Outside a worker, pyspark is not imported."""
    module = sys.modules.get("pyspark.taskcontext")
    return module.TaskContext.get() if module else None


def task_setting(name: str) -> str:
    """A setting of the task's Spark session in lower case, or "" if the user has not set it."""
    return (((task := task_context()) and task.getLocalProperty(name)) or "").lower()


def session_time_zone() -> str | None:
    """The zone in which Spark wrote the zoneless timestamps of the batch at hand, if that can be told."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        if frame.f_globals.get("__name__", "").startswith("pyspark."):
            names = frame.f_locals
            zone = getattr(names.get("runner_conf"), "timezone", None) or getattr(
                names.get("self"), "_timezone", None
            )
            if isinstance(zone, str):
                return zone
    return None

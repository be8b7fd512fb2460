"""What a Python worker of Spark knows about its task but does not publish."""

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
    """A setting of the task's Spark session, or "" if the user has not set it."""
    return ((task := task_context()) and task.getLocalProperty(name)) or ""

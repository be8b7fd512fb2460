"""What a Python worker of Spark knows about its task but does not publish."""

import inspect
import os
import sys
from typing import Any


def in_spark_worker() -> bool:
    """True in a worker and in its children, such as the scoring server of ``spark_udf``."""
    return "SPARK_BUFFER_SIZE" in os.environ and "PYTHON_WORKER_FACTORY_SECRET" in os.environ


def task_context() -> Any:
    """The running Spark task, or None. Outside a worker, pyspark is not imported."""
    module = sys.modules.get("pyspark.taskcontext")
    return module.TaskContext.get() if module else None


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

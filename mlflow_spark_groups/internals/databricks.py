"""What Databricks tells its Python processes under undocumented names. MLflow relies on the same ones."""

import os
from pathlib import Path

from mlflow_spark_groups.internals.workers import task_context

SESSION_ARTIFACTS = Path("/local_disk0/.ephemeral_nfs/artifacts")


def is_serverless() -> bool:
    runtime = os.environ.get("DATABRICKS_RUNTIME_VERSION", "")
    return bool(os.environ.get("DATABRICKS_ENV_VERSION")) or runtime.startswith("client.")


def archive_folders() -> list[Path]:
    """Where a UDF's sandbox may see the archives of its session. Dedicated clusters have no sandbox."""
    if not (session := os.environ.get("DB_SESSION_UUID")):
        return []
    task = task_context()
    roots = [Path(task.artifactDir())] if hasattr(task, "artifactDir") else []  # only on newer runtimes
    return [root / "archives" for root in (*roots, SESSION_ARTIFACTS / session)]

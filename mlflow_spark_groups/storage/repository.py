"""MLflow's artifact repository contract, on top of `Store`."""

import os
import posixpath
from pathlib import Path

from mlflow.entities import FileInfo
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED, RESOURCE_DOES_NOT_EXIST
from mlflow.store.artifact.artifact_repo import ArtifactRepository

from mlflow_spark_groups.errors import AccessError, MissingFileError
from mlflow_spark_groups.internals.workers import task_context
from mlflow_spark_groups.storage.backend import TRANSFERS
from mlflow_spark_groups.storage.environment import prepare_home
from mlflow_spark_groups.storage.store import Store

_CONTAINER_VARIABLES = ("CONTAINER_ID", "SPARK_EXECUTOR_POD_IP")  # set by YARN, and by Spark on Kubernetes


class SparkArtifactRepository(ArtifactRepository):
    """Artifacts in a folder or bucket: parallel, verified, and safe to use on Spark executors."""

    @property
    def max_workers(self) -> int:
        return TRANSFERS

    def log_artifact(self, local_file: str, artifact_path: str | None = None) -> None:
        file = Path(local_file)
        if not file.is_file():
            raise MissingFileError(f"Cannot log {local_file}: there is no such file on this machine.")
        self._store(writing=True).put(posixpath.join(_name(artifact_path), file.name), file)

    def log_artifacts(self, local_dir: str, artifact_path: str | None = None) -> None:
        self._store(writing=True).put_folder(Path(local_dir), _name(artifact_path))

    def list_artifacts(self, path: str | None = None) -> list[FileInfo]:
        found = self._store().children(_name(path))
        return [FileInfo(name, size is None, size) for name, size in found.items()]

    def _download_file(self, remote_file_path: str, local_path: str) -> None:
        # The tracking server turns these codes into 404 and 403. Any other error is a 500, which is retried.
        try:
            self._store().download(_name(remote_file_path), Path(local_path))
        except MissingFileError as error:
            raise MlflowException(str(error), RESOURCE_DOES_NOT_EXIST) from error
        except AccessError as error:
            raise MlflowException(str(error), PERMISSION_DENIED) from error

    def delete_artifacts(self, artifact_path: str | None = None) -> None:
        store, name = self._store(), _name(artifact_path)
        if name:
            store.delete([name])
        store.delete_folder(name)

    def _store(self, writing: bool = False) -> Store:
        """A new one for each call: MLflow keeps repositories for long, and settings change."""
        store = Store(self.artifact_uri)
        if task_context():
            prepare_home()
            if writing and store.local_path and any(name in os.environ for name in _CONTAINER_VARIABLES):
                _require_shared(store.local_path)
        return store


def _name(artifact_path: str | None) -> str:
    name = posixpath.normpath(artifact_path or ".")
    return "" if name == "." else name


def _require_shared(root: Path) -> None:
    """Refuse to put artifacts on a container's own disk, where nobody would find them."""
    # MLflow's layout: <experiment>/<run>/artifacts and <experiment>/models/<model>/artifacts.
    experiment = root.parent.parent
    if experiment.name == "models":
        experiment = experiment.parent
    if not experiment.is_dir():
        raise AccessError(
            f"This executor has no folder {experiment}, so what it logged there would be lost with it. "
            "Create the folder on a file system that every machine mounts, or use spark-s3:// or spark-gs://."
        )

"""A folder behind one of MLflow's own repositories: the tracking server's proxy, or any other scheme."""

import mmap
import os
import posixpath
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import mlflow
import requests
from cachetools import LRUCache
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from urllib3.exceptions import ConnectTimeoutError

from mlflow_spark_groups.bootstrap import private_folder
from mlflow_spark_groups.internals.mlflow_repositories import download_file, open_repository, ping_server
from mlflow_spark_groups.storage.backend import Fault, source_size
from mlflow_spark_groups.storage.environment import applied

COPY_BYTES = 2**30  # scratch space, per process, for the files that ranges are read from

# MLflow reads these from the environment at each call. None of them is a login.
_SETTINGS = (
    "AWS_DEFAULT_REGION",
    "MLFLOW_BOTO_CLIENT_ADDRESSING_STYLE",
    "MLFLOW_ENABLE_PROXY_MULTIPART_",
    "MLFLOW_HTTP_REQUEST_",
    "MLFLOW_S3_",
    "MLFLOW_TRACKING_INSECURE_TLS",
    "MLFLOW_WORKSPACE",
)

# Each copy keeps a file descriptor open. Counting it as at least 4 MiB limits how many there are.
_copies: LRUCache = LRUCache(COPY_BYTES, getsizeof=lambda copy: min(max(len(copy), 2**22), COPY_BYTES))
_copies_lock = threading.Lock()
_download_locks = [threading.Lock() for _ in range(64)]
_environment_lock = threading.RLock()


class _SizeMismatchError(OSError):
    """A transfer ended without an error, and without all the bytes."""


class DelegatedFolder:
    def __init__(self, uri: str) -> None:
        self._uri = uri
        tracking_uri = mlflow.get_tracking_uri()
        # No repository needs the URI of a database, and it may hold the password.
        self._tracking_uri = tracking_uri if tracking_uri.startswith(("http", "databricks")) else None
        self._settings = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_SETTINGS) and name != "MLFLOW_WORKSPACE_STORE_URI"
        }
        # Keys the cached copies: one job's tasks share them, and a later job never sees a stale one.
        self._identity = uuid.uuid4()
        self._is_unpickled = False

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_is_unpickled": True}

    @contextmanager
    def _repository(self) -> Iterator[ArtifactRepository]:
        with ExitStack() as stack:
            if self._is_unpickled and self._settings:
                stack.enter_context(_environment_lock)
                stack.enter_context(applied(self._settings))
            yield _connect(self._uri, self._tracking_uri, self._identity, os.getpid())

    def upload(self, name: str, source: bytes | Path) -> None:
        folder, base = posixpath.split(name)
        with tempfile.TemporaryDirectory(dir=private_folder()) as scratch, self._repository() as repository:
            file = Path(scratch, base)
            if isinstance(source, Path):
                shutil.copyfile(source, file)
            else:
                file.write_bytes(source)
            repository.log_artifact(str(file), folder or None)
        self._forget(name)
        _check_size(self._sibling_sizes(name).get(name), source_size(source))

    def download(self, name: str, target: Path) -> None:
        # Asked for a missing file, some servers answer 500, which MLflow retries for minutes.
        sizes = self._sibling_sizes(name)
        if name not in sizes:
            raise FileNotFoundError("its folder does not list it")
        with self._repository() as repository:
            download_file(repository, name, target)
        _check_size(target.stat().st_size, sizes[name])

    def read(self, name: str, start: int, length: int | None) -> bytes:
        if length is None:
            return self._copy(name)[:]
        # The proxy fetches a whole object to serve any range of it, and other repositories have no ranges.
        key = (self._identity, name)
        with _download_locks[hash(key) % len(_download_locks)]:
            with _copies_lock:
                copy = _copies.get(key)
            if copy is None:
                copy = self._copy(name)
                with _copies_lock:
                    _copies[key] = copy
        return copy[start : start + length]

    def _copy(self, name: str) -> mmap.mmap | bytes:
        """The file, on disk but without a name, so that not even a killed process leaves it behind."""
        with tempfile.TemporaryDirectory(dir=private_folder()) as scratch:
            target = Path(scratch, "copy")
            self.download(name, target)
            with target.open("rb") as file:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if target.stat().st_size else b""

    def _forget(self, name: str) -> None:
        with _copies_lock:
            _copies.pop((self._identity, name), None)

    def _sibling_sizes(self, name: str) -> dict[str, int]:
        listed = self.entries(name[: name.rfind("/") + 1], recursive=False)
        return {other: size for other, size in listed if size is not None}

    def entries(self, prefix: str, recursive: bool) -> Iterator[tuple[str, int | None]]:
        try:
            with self._repository() as repository:
                found = repository.list_artifacts(prefix.rstrip("/") or None)
        except Exception as error:
            # Azure Data Lake has real folders, and answers 404 for one that nothing was written to yet.
            if getattr(error, "error_code", None) == "PathNotFound":
                return
            raise
        for entry in found:
            name = entry.path.rstrip("/")
            if not name.startswith(prefix) or name == ".":  # some repositories list the folder itself
                continue
            if entry.is_dir and recursive:
                yield from self.entries(f"{name}/", recursive)
            else:
                yield name, None if entry.is_dir else entry.file_size or 0

    def delete(self, name: str) -> None:
        self._forget(name)
        if name in self._sibling_sizes(name):  # given a folder's name, MLflow would delete all of it
            with self._repository() as repository:
                repository.delete_artifacts(name)

    def diagnose(self, error: Exception) -> Fault:
        cause: BaseException | None = error
        while cause is not None:  # MLflow wraps the errors of the libraries beneath it
            status = getattr(getattr(cause, "response", None), "status_code", None)
            code = getattr(cause, "error_code", None)
            if status in (401, 403) or code in ("PERMISSION_DENIED", "UNAUTHENTICATED"):
                return Fault.DENIED
            if isinstance(cause, PermissionError):
                return Fault.DENIED
            if status == 404 or code == "RESOURCE_DOES_NOT_EXIST" or isinstance(cause, FileNotFoundError):
                return Fault.NO_FILE
            if isinstance(cause, (requests.exceptions.ChunkedEncodingError, _SizeMismatchError)):
                return Fault.CUT
            # urllib3's error for a refused connection is a subclass of ConnectTimeoutError.
            if isinstance(cause, (ConnectTimeoutError, requests.exceptions.SSLError)):
                return Fault.UNREACHABLE
            cause = cause.__cause__ or cause.__context__
        return Fault.OTHER


def _check_size(arrived: int | None, expected: int) -> None:
    if arrived != expected:
        raise _SizeMismatchError(f"{arrived or 'none'} of {expected} bytes arrived")


@lru_cache(maxsize=16)
def _connect(uri: str, tracking_uri: str | None, identity: uuid.UUID, pid: int) -> ArtifactRepository:
    repository = open_repository(uri, tracking_uri)
    ping_server(repository)
    return repository

"""A folder in a Google Cloud Storage bucket, with the settings of MLflow's own GCS repository."""

import os
import threading
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from mlflow_spark_groups.errors import import_extra
from mlflow_spark_groups.storage import backend
from mlflow_spark_groups.storage.backend import TRANSFERS, Fault

_CHUNK = 32 * 2**20  # the SDK holds a whole chunk in memory, and its default is 100 MiB

_lock = threading.Lock()


class GcsFolder:
    def __init__(self, uri: str) -> None:
        self._bucket_name, self._root = backend.split_bucket(uri)
        self._emulator = os.environ.get("STORAGE_EMULATOR_HOST")
        self._endpoint = os.environ.get("API_ENDPOINT_OVERRIDE")
        self._chunk = int(os.environ.get("MLFLOW_GCS_UPLOAD_CHUNK_SIZE") or _CHUNK)
        timeout = int(os.environ.get("MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT") or 60)
        self._timeout = None if timeout == -1 else timeout

    @property
    def _bucket(self) -> Any:
        key_file = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
        with _lock:
            return _connect(self._emulator, self._endpoint, key_file, os.getpid()).bucket(self._bucket_name)

    @property
    def _retry_options(self) -> dict[str, Any]:
        from google.cloud.storage.retry import DEFAULT_RETRY

        return {"timeout": self._timeout, "retry": DEFAULT_RETRY.with_timeout(self._timeout or 120)}

    def upload(self, name: str, source: bytes | Path) -> None:
        blob = self._bucket.blob(self._root + name, chunk_size=self._chunk)
        size, kind = backend.source_size(source), backend.content_type(name)
        with backend.open_source(source) as data:
            blob.upload_from_file(
                data, size=size, content_type=kind, checksum="crc32c", **self._retry_options
            )

    def download(self, name: str, target: Path) -> None:
        self._bucket.blob(self._root + name).download_to_filename(str(target), **self._retry_options)

    def read(self, name: str, start: int, length: int | None) -> bytes:
        blob = self._bucket.blob(self._root + name)
        from google.api_core.exceptions import RequestRangeNotSatisfiable

        span = {} if length is None else {"start": start, "end": start + length - 1, "checksum": None}
        try:
            return blob.download_as_bytes(**span, **self._retry_options)
        except RequestRangeNotSatisfiable:  # starts past the end
            return b""

    def entries(self, prefix: str, recursive: bool) -> Iterator[tuple[str, int | None]]:
        delimiter = None if recursive else "/"
        blobs = self._bucket.list_blobs(
            prefix=self._root + prefix, delimiter=delimiter, **self._retry_options
        )
        for blob in blobs:
            if not blob.name.endswith("/"):  # an empty object that marks a folder
                yield blob.name[len(self._root) :], blob.size
        for folder in blobs.prefixes:
            yield folder[len(self._root) : -1], None

    def delete(self, name: str) -> None:
        self._bucket.blob(self._root + name).delete(**self._retry_options)

    def diagnose(self, error: Exception) -> Fault:
        import requests
        from google.api_core import exceptions as api
        from google.auth.exceptions import GoogleAuthError
        from google.cloud.storage.exceptions import DataCorruption

        if isinstance(error, api.RetryError):
            error = error.cause
        if isinstance(error, api.NotFound):
            return Fault.NO_BUCKET if "bucket does not exist" in str(error) else Fault.NO_FILE
        if isinstance(error, (api.Unauthorized, api.Forbidden, GoogleAuthError)):
            return Fault.DENIED
        if isinstance(error, requests.ConnectionError):
            return Fault.UNREACHABLE
        return Fault.CUT if isinstance(error, DataCorruption) else Fault.OTHER


@lru_cache(maxsize=8)
def _connect(emulator: str | None, endpoint: str | None, key_file: str | None, pid: int) -> Any:
    """One client per process, made again when its credentials or settings change."""
    storage = import_extra("google.cloud.storage", "gcs")
    import google.auth
    from google.auth.credentials import AnonymousCredentials
    from google.auth.exceptions import DefaultCredentialsError
    from google.auth.transport.requests import AuthorizedSession
    from requests.adapters import HTTPAdapter

    # As in MLflow, a process without credentials can still read a public bucket.
    credentials: Any = AnonymousCredentials()
    if not emulator:
        try:
            credentials, _ = google.auth.default(scopes=storage.Client.SCOPE)
        except DefaultCredentialsError:
            if key_file:
                raise
    # After a 401, refreshing anonymous credentials raises an error that would hide the server's message.
    anonymous = isinstance(credentials, AnonymousCredentials)
    session = AuthorizedSession(credentials, max_refresh_attempts=0 if anonymous else 2)
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=2 * TRANSFERS))
    options = {"api_endpoint": emulator or endpoint}
    return storage.Client(project=None, credentials=credentials, _http=session, client_options=options)

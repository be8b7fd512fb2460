"""One folder at an artifact URI, usable from the driver and from executors."""

import errno
import logging
import os
import posixpath
import re
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from mlflow_spark_groups.errors import AccessError, GroupsError, MissingFileError, StorageError
from mlflow_spark_groups.storage.backend import TRANSFERS, Backend, Fault
from mlflow_spark_groups.storage.gcs import GcsFolder
from mlflow_spark_groups.storage.local import LocalFolder
from mlflow_spark_groups.storage.redaction import describe, redact
from mlflow_spark_groups.storage.s3 import S3Folder

_Result = TypeVar("_Result")
_logger = logging.getLogger(__name__)

_ATTEMPTS = 5  # for a transfer that broke off; the storage libraries retry other failures themselves
_SCHEME = re.compile(r"file(?=:)|[a-z][a-z0-9+.-]+(?=:/)", re.IGNORECASE)
_ADVICE: dict[Fault, tuple[type[StorageError], str]] = {
    Fault.NO_FILE: (MissingFileError, "There is no such file: check the URI, and that it was not deleted."),
    Fault.NO_BUCKET: (StorageError, "Create the bucket or folder, or correct the URI."),
    Fault.DENIED: (AccessError, "Give this process credentials that are allowed to do that."),
    Fault.UNREACHABLE: (AccessError, "Check the endpoint, and that this machine can connect to it."),
    Fault.FULL: (StorageError, "Free some space there and in the temporary folder, or use another place."),
    Fault.CUT: (StorageError, "The transfer broke off repeatedly: check the network, then try again."),
    Fault.OTHER: (StorageError, "Check the URI, the store's settings and its health, then try again."),
}


class Store:
    """A picklable, thread-safe handle on one folder.

    It records endpoint, region, encryption and tracking settings where it is made, and uses them wherever
    it is unpickled. Credentials stay behind: each process finds its own.

    Parameters
    ----------
    uri : str or Path
        A path, or an artifact URI of any scheme that MLflow knows, other than ``models:`` and ``runs:``.

    Attributes
    ----------
    uri : str
        As given, so it may hold a password. ``str(store)`` is safe to show.
    local_path : Path or None
        The folder, if it is on a file system.
    """

    def __init__(self, uri: str | os.PathLike[str]) -> None:
        self.uri = os.fspath(uri)
        self._backend = _open_backend(self.uri)
        self.local_path = self._backend.root if isinstance(self._backend, LocalFolder) else None

    def __str__(self) -> str:
        return redact(self.uri) if _SCHEME.match(self.uri) else self.uri

    def __repr__(self) -> str:
        return f"Store({str(self)!r})"

    def put(self, name: str, data: bytes | Path) -> None:
        """Write bytes, or a local file's. On return they are stored and checked; on failure, none are."""
        source = data if isinstance(data, Path) else bytes(data)
        self._run("write", self._check(name), lambda: self._backend.upload(name, source))

    def put_folder(self, folder: Path, prefix: str = "") -> None:
        """Write every file under a local folder, several at a time."""
        base = self._as_prefix(prefix)
        files = self._run("write", prefix, lambda: _files_under(Path(folder)))
        _in_parallel(lambda name: self.put(base + name, Path(folder, name)), files)

    def get(self, name: str) -> bytes:
        """Read a whole file."""
        return self._run("read", self._check(name), lambda: self._backend.read(name, 0, None))

    def read(self, name: str, start: int, length: int) -> bytes:
        """Read a range, which is short where the file ends sooner."""
        self._check(name)
        if start < 0 or length < 0:
            raise StorageError(f"Cannot read {length} bytes at {start} of {name!r}: neither may be negative.")
        return self._run("read", name, lambda: self._backend.read(name, start, length)) if length else b""

    def download(self, name: str, target: Path) -> None:
        """Copy a file of any size to a local path."""
        self._run("read", self._check(name), lambda: self._backend.download(name, target))

    def list(self, prefix: str = "") -> dict[str, int]:
        """The size of each file at any depth under a subfolder, by its name in the store."""
        return {name: size or 0 for name, size in self._entries(prefix, recursive=True).items()}

    def children(self, prefix: str = "") -> dict[str, int | None]:
        """Like `list`, but one level deep, and with None for the size of a folder."""
        return self._entries(prefix, recursive=False)

    def delete(self, names: Iterable[str]) -> None:
        """Remove files. One that is already gone is no error."""

        def remove(name: str) -> None:
            with suppress(MissingFileError):
                self._run("delete", name, lambda: self._backend.delete(name))

        _in_parallel(remove, [self._check(name) for name in names])

    def delete_folder(self, prefix: str = "") -> None:
        """Remove a subfolder, or the whole folder, with all that it holds."""
        if self.local_path is None:
            self.delete(self.list(prefix))
        elif (folder := self.local_path / self._as_prefix(prefix)).is_dir():
            self._run("delete", prefix, lambda: shutil.rmtree(folder))

    def discard(self, names: Iterable[str] | None = None) -> set[str]:
        """Try to remove these files, or with None the whole folder. Never raises; gives the files that remain.

        Many stores refuse to delete, and Databricks says nothing and keeps the file, so the answer comes from
        a new listing. If that fails too, it is every name that was given, or ``{"."}`` for the whole folder.
        """
        files = None if names is None else set(names)
        if files == set():
            return set()
        try:
            # The first failure ends the attempt: a store that is down would hold up every further file.
            if files is None:
                self.delete_folder()
            else:
                self.delete(files)
        except Exception as error:
            _logger.info("Leaving files behind. %s", error)
        try:
            if files is None:
                return set(self.list())
            return files & self.list(posixpath.commonpath([posixpath.dirname(name) for name in files])).keys()
        except Exception:
            return files or {"."}

    def _entries(self, prefix: str, recursive: bool) -> dict[str, int | None]:
        base = self._as_prefix(prefix)
        sizes = self._run("list", prefix, lambda: dict(self._backend.entries(base, recursive)))
        return dict(sorted(sizes.items()))

    def _as_prefix(self, prefix: str) -> str:
        return prefix and self._check(prefix.removesuffix("/")) + "/"

    def _check(self, name: str) -> str:
        # Servers decode names, and some take a backslash for a slash.
        if "\0" in name or {"", ".", ".."} & set(re.split(r"[/\\]", unquote(name))):
            raise StorageError(
                f"{name!r} does not name a file inside {self}. Use a relative path without '.' or '..'."
            )
        return name

    def _run(self, action: str, name: str, call: Callable[[], _Result]) -> _Result:
        for _ in range(_ATTEMPTS):
            try:
                return call()
            except GroupsError:
                raise
            except Exception as error:
                full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
                fault = Fault.FULL if full else self._backend.diagnose(error)
                cause = describe(error)
            if fault is not Fault.CUT:
                break
        if fault is Fault.NO_FILE and action in ("write", "list"):
            fault = Fault.NO_BUCKET
        kind, remedy = _ADVICE[fault]
        # Raised outside the handler: a traceback would print the original error, secrets and all.
        raise kind(f"Could not {action} {f'{name!r} in ' if name else ''}{self}: {cause}. {remedy}")


def _open_backend(uri: str) -> Backend:
    match = _SCHEME.match(uri)
    if match is None:
        return LocalFolder(Path(uri).absolute())
    scheme = match[0].lower()
    if scheme in ("file", "spark-file"):
        parts = urlsplit(uri)
        if parts.netloc not in ("", "localhost"):
            raise StorageError(f"{redact(uri)} names a host. Write an absolute path: {scheme}:///folder.")
        return LocalFolder(Path(unquote(parts.path)).absolute())
    if scheme in ("s3", "spark-s3", "gs", "spark-gs"):
        if not re.fullmatch(r"[\w.-]+", urlsplit(uri).netloc):
            raise StorageError(
                f"This {scheme}: URI does not begin with a bucket's name. Write {scheme}://bucket/folder, "
                "and keep credentials in the environment."
            )
        return S3Folder(uri) if scheme.endswith("s3") else GcsFolder(uri)
    if scheme in ("models", "runs"):
        raise StorageError(f"{redact(uri)} is not a place in a store. Resolve it to its artifact URI first.")
    from mlflow_spark_groups.storage.delegated import DelegatedFolder  # imports MLflow

    return DelegatedFolder(uri)


def _files_under(folder: Path) -> list[str]:
    def fail(error: OSError) -> None:
        raise StorageError(f"Could not read the local folder {error.filename}: {error.strerror}.") from error

    walk = os.walk(folder, onerror=fail, followlinks=True)
    return [Path(at, name).relative_to(folder).as_posix() for at, _, names in walk for name in names]


def _in_parallel(call: Callable[[str], None], names: list[str]) -> None:
    """After a failure no further call starts, and none is still running when this returns."""
    with ThreadPoolExecutor(TRANSFERS, thread_name_prefix="store") as pool:
        list(pool.map(call, names))

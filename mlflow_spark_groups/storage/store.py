"""One folder at an artifact URI, usable from the driver and from executors."""

import io
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mlflow_spark_groups.errors import MissingFileError, StorageError
from mlflow_spark_groups.storage.local import LocalFolder


class Store:
    """A picklable handle on one folder."""

    def __init__(self, uri: str | Path) -> None:
        self.uri = str(uri)
        parts = urlsplit(self.uri)
        if parts.scheme not in ("", "file", "spark-file"):
            raise StorageError(f"Cannot open a {parts.scheme}: folder.")
        self._folder = LocalFolder(Path(unquote(parts.path) if parts.scheme else self.uri).absolute())
        self.local_path: Path | None = self._folder.root

    def __str__(self) -> str:
        return self.uri

    def put(self, name: str, data: bytes) -> None:
        self._folder.upload(name, io.BytesIO(data), len(data))

    def put_folder(self, folder: Path) -> None:
        for name in LocalFolder(folder).list(""):
            self.put(name, (folder / name).read_bytes())

    def get(self, name: str) -> bytes:
        return self.read(name, 0, -1)

    def read(self, name: str, start: int, length: int) -> bytes:
        try:
            return self._folder.read(name, start, length)
        except FileNotFoundError as error:
            raise MissingFileError(f"{self} has no file {name!r}.") from error

    def list(self, prefix: str = "") -> dict[str, int]:
        return self._folder.list(prefix)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self._folder.root / name).unlink(missing_ok=True)

"""A pack's file, read in parts. No byte leaves here before its chunk has matched the manifest."""

from __future__ import annotations

import io

from mlflow_spark_groups.errors import DamagedPackError, MissingFileError
from mlflow_spark_groups.pack import cache
from mlflow_spark_groups.pack.manifest import CHUNK, DIGEST, File, digest
from mlflow_spark_groups.storage.store import Store


class DamagedFileError(DamagedPackError):
    def __init__(self, name: str, where: str, reason: str) -> None:
        super().__init__(name, where, reason)
        self.reason = reason

    def __str__(self) -> str:
        name, where, reason = self.args
        return f"{name} of the pack at {where} {reason}. Restore the file, or log the model again."


def size_fault(file: File, size: int | None) -> str | None:
    if size == file.size:
        return None
    return "is missing" if size is None else f"has {size:,} bytes where the manifest says {file.size:,}"


class VerifiedFile(io.RawIOBase):
    """Holds the chunks that it has read, so make one for each block."""

    def __init__(self, store: Store, file: File, use_cache: bool = True) -> None:
        self._store, self._file, self._position = store, file, 0
        self._use_cache = use_cache and store.local_path is None
        self._chunks: dict[int, bytes] = {}

    def fetch(self, start: int, end: int) -> None:
        """Bring in a range, with at most one request."""
        wanted = [i for i in range(start // CHUNK, -(-end // CHUNK)) if i not in self._chunks]
        if self._use_cache:
            self._chunks |= {i: data for i in wanted if (data := cache.disk.get(self._checksum(i)))}
            wanted = [i for i in wanted if i not in self._chunks]
        if not wanted:
            return
        first = wanted[0] * CHUNK
        try:
            data = self._store.read(
                self._file.name, first, min((wanted[-1] + 1) * CHUNK, self._file.size) - first
            )
        except MissingFileError as error:
            raise DamagedFileError(self._file.name, str(self._store), "is missing") from error
        for i in wanted:
            chunk = self._chunks[i] = data[i * CHUNK - first : (i + 1) * CHUNK - first]
            if digest(chunk) != self._checksum(i):
                del self._chunks[i]
                reason = f"is damaged: the bytes from {i * CHUNK:,} on do not match their checksum"
                raise DamagedFileError(self._file.name, str(self._store), reason)
            if self._use_cache:
                cache.disk.put(self._checksum(i), chunk)

    def _checksum(self, chunk: int) -> str:
        return self._file.digests[chunk * DIGEST : (chunk + 1) * DIGEST]

    def read(self, size: int = -1) -> bytes:
        start = self._position
        end = self._position = self._file.size if size < 0 else min(start + size, self._file.size)
        self.fetch(start, end)
        chunks = range(start // CHUNK, -(-end // CHUNK))
        return b"".join(
            memoryview(self._chunks[i])[max(start - i * CHUNK, 0) : end - i * CHUNK] for i in chunks
        )

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

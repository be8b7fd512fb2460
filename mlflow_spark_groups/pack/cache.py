"""Two bounded caches: decoded objects per process, and verified chunks of remote files per machine."""

from __future__ import annotations

import os
import threading
import uuid
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from cachetools import LRUCache

from mlflow_spark_groups.bootstrap import private_folder
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack import process_memory
from mlflow_spark_groups.pack.manifest import digest

T = TypeVar("T")
# By default each of these takes at most a quarter of what the process may use. The rest is for the libraries, and
# for the copies that fitting and scoring make.
_HELD_IN_MEMORY = ("MEMORY", "GROUP")


def megabytes(setting: str, default: int) -> int:
    """The bytes that the variable ``MLFLOW_SPARK_GROUPS_<setting>_MB`` allows."""
    name = f"MLFLOW_SPARK_GROUPS_{setting}_MB"
    if setting in _HELD_IN_MEMORY and (allowed := process_memory.limit()):
        default = max(1, min(default, allowed // 4 >> 20))
    text = os.environ.get(name, str(default))
    if not text.isdecimal() or not int(text):
        raise InputError(f"{name} is {text!r}. Set it to a whole number of megabytes, such as {default}.")
    return int(text) << 20


def memory_limit() -> int:
    return megabytes("MEMORY", 1024)


class _Memory:
    """Lives as long as the process, and so outlives a Spark task."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._items: LRUCache[Hashable, tuple[Any, int]] = LRUCache(0)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._items

    def get(self, key: Hashable, make: Callable[[], tuple[T, int]]) -> T:
        """The cached value, or else the one that ``make`` gives along with its size in bytes."""
        with self._lock:
            if key in self._items:
                return self._items[key][0]
        (value, size), limit = make(), memory_limit()
        with self._lock:
            if self._items.maxsize != limit:
                self._items = LRUCache(limit, getsizeof=lambda item: item[1])
            self._items[key] = value, min(size, limit)  # one outsized model is kept, alone
        return value


class _Disk:
    """Chunks in files named by their checksums, so that workers can share them without locks."""

    def __init__(self) -> None:
        self._until_trim = 0

    @staticmethod
    def _folder() -> Path:
        return Path(os.environ.get("MLFLOW_SPARK_GROUPS_CACHE_DIR") or private_folder()) / "pack-chunks"

    def get(self, checksum: str) -> bytes | None:
        with suppress(OSError):
            path = self._folder() / checksum
            if checksum.isalnum() and digest(data := path.read_bytes()) == checksum:
                os.utime(path)
                return data
        return None

    def put(self, checksum: str, data: bytes) -> None:
        with suppress(OSError):  # a full or read-only disk only costs another download
            folder = self._folder()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._until_trim -= len(data)
            if self._until_trim < 0:
                limit = megabytes("CACHE", 4096)
                self._until_trim = limit // 64
                self._trim(folder, limit * 3 // 4)  # the rest is room for other workers' writes
            draft = folder / f"{uuid.uuid4().hex}.draft"
            draft.write_bytes(data)
            draft.replace(folder / checksum)

    @staticmethod
    def _trim(folder: Path, room: int) -> None:
        files = []
        for entry in os.scandir(folder):
            with suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        for _, size, path in sorted(files, reverse=True):
            if (room := room - size) < 0:
                Path(path).unlink(missing_ok=True)


memory, disk = _Memory(), _Disk()
